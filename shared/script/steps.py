"""The check of single steps, on the model, loss and optimizer that a script was seen to train."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from twinrun.shared.config.schema import DataConfig, side_of
from twinrun.shared.data.arrays import members, packed_like
from twinrun.shared.data.dataset import Dataset, Examples
from twinrun.shared.data.loaded.fit_arguments import as_dataset
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import Tensors
from twinrun.shared.parity.observer import Observer
from twinrun.shared.parity.trace import Trace
from twinrun.shared.parity.tracing.batches import samples_of_steps
from twinrun.shared.parity.tracing.recording import Recording
from twinrun.shared.parity.tracing.replay import Replay
from twinrun.shared.parity.tracing.tracer import DEFAULT_STEPS, Tracer
from twinrun.shared.script.log import PARTS, Samples, ScriptLog, of_part
from twinrun.shared.script.mapping import Mapping, with_scaling
from twinrun.shared.train.plan import HostBatch
from twinrun.shared.train.replica import ReplicaSpec

DATA = "data"
RESPONSES = "responses.safetensors"
"""This and `DATA` are in the folder that the two sides share."""
_MODEL = "the script's model"
_SAME_SCALING = 1e-12


def dataset_of(log: ScriptLog, structure: Examples) -> Dataset:
    """A Keras script's samples, nested as `structure` is, in an order that no shuffle changes."""

    def nested(samples: Samples, parts: int) -> list[Any]:
        order = np.argsort(samples.tensors["kept"])
        arrays = samples.arrays
        return [
            packed_like(like, (each[order] for each in of_part(arrays, part).values()))
            for like, part in zip(structure[:parts], PARTS, strict=False)
        ]

    assert log.train
    needed = [name for name in log.train.names if not name.startswith("weight")]
    evaluation = log.evaluation
    if not (evaluation and all(name in evaluation.names for name in needed)):
        evaluation = log.train
    x, y, weights = nested(log.train, 3)
    arguments = {"x": x, "y": y, "sample_weight": weights, "validation_data": nested(evaluation, 2)}
    return replace(as_dataset(arguments, DataConfig()), notes=[])


def step_job(job: Job, keras: ScriptLog) -> Job:
    """The job of one worker that takes steps of the Keras script's batch size."""
    config = job.config
    batches = keras.pass_ends[0] if keras.pass_ends else None
    train = replace(
        config.train,
        batch_size=keras.batch_size,
        steps_per_epoch=batches and math.ceil(batches / keras.accumulation),
        schedule_workers=config.layout.workers,
    )
    model = replace(config.model, channels="stored", tf=_MODEL, torch=_MODEL)
    config = replace(config.on(side_of(config.framework), workers=1), train=train, model=model)
    job = replace(job, places=job.places[:1])
    if config.framework == "tf":
        return replace(job, task="record", config=config.with_recipe("own"))
    # A LightningModule's methods are left alone: what they did has been observed.
    return replace(job, task="replay", config=config.with_recipe("config"))


def step_sizes(keras: ScriptLog) -> list[int]:
    """The size of a full batch, and of any short one. A script's loss is known only for its own."""
    short = (size for sizes in keras.update_sizes for size in sizes if size < keras.batch_size)
    return [keras.batch_size, *dict.fromkeys(short)][:2]


class _ScriptSteps(Tracer):
    """Takes batches of the script's own sizes, and reports the rates that it was seen to use."""

    def __init__(self, keras: ScriptLog, rates: np.ndarray, *arguments: Any) -> None:
        self._sizes = step_sizes(keras)
        self._rates = rates
        self._run_length = keras.updates
        super().__init__(*arguments)

    @property
    def evaluation_rows(self) -> np.ndarray:
        return np.arange(self._sizes[0]) % len(self.spec.data.eval)

    def choose_steps(self, count: int | None = None) -> None:
        size, *short = self._sizes
        least = (self.spec.config.train.max_steps or DEFAULT_STEPS) - len(short)
        batches = samples_of_steps(self.plan, self.spec.data, max(least, 1))
        every = np.concatenate(batches)
        self._samples = [np.resize(np.concatenate([each, every]), size) for each in batches]
        self._samples += [np.resize(every, each) for each in short]
        self.steps = range(1, len(self._samples) + 1)

    def planned_rates(self) -> tuple[np.ndarray, int]:
        return self._rates, self._run_length


class ScriptRecording(_ScriptSteps, Recording):
    """The reference's `StepLoop`."""


class ScriptReplay(_ScriptSteps, Replay):
    """The candidate's `StepLoop`. It compares the rates as far as its own are given."""

    def load_reference(self) -> Trace:
        reference = super().load_reference()
        rates = reference.schedule["rates"][:, : self._rates.shape[1]]
        return replace(reference, schedule={"rates": rates})


def responses(observer: Observer, spec: ReplicaSpec, inputs: Collection[str]) -> Tensors:
    """What the first layers get for two constant values of each of these inputs.

    They show any scaling that a model does itself, as a `Rescaling` layer does. Each has four
    rows: the two results, then the two constants. Neither is 0, which may stand for padding.
    """
    rows = np.arange(spec.config.train.batch_size) % len(spec.data.train)
    examples = spec.data.take(spec.data.train, rows, spec.config.dtype)
    arrays = members(examples.inputs)
    description = observer.description
    first = [f"{layer.name}/input" for layer in description.layers if not layer.input.sources]
    no_dropout = [
        np.empty((len(rows), 0), bool) if site.draws == "mask" else np.zeros((len(rows), site.size))
        for site in description.dropouts
    ]
    weights = observer.weights()

    def values_at(index: int, constant: np.ndarray) -> Tensors:
        given = [*arrays[:index], constant, *arrays[index + 1 :]]
        batch = examples._replace(inputs=packed_like(examples.inputs, given))
        values = observer.observe(HostBatch(batch, no_dropout), gradients=False).values
        return {n: values[n][: len(values[n]) // len(rows)] for n in first if n in values}

    found = {}
    for index, array in enumerate(arrays):
        if f"input {index}" not in inputs:
            continue
        ends = [np.full_like(array, np.abs(array).max() * share) for share in (0.5, 1)]
        low, high = (values_at(index, each) for each in ends)
        for name in low:
            if (changed := low[name] != high[name]).any():
                constants = (np.full(changed.sum(), each.max()) for each in ends)
                response = low[name][changed], high[name][changed], *constants
                found[f"input {index}:{name}"] = np.array(response, np.float64)
    observer.set_weights(weights)
    return found


def compensated(mapping: Mapping, keras: Tensors, torch: Tensors, data: Dataset) -> Mapping:
    """Scales PyTorch's inputs so that its first layers get Keras's values, by the `responses`."""
    for index, array in enumerate(members(data.train.inputs)):
        name = f"input {index}"
        keys = [key for key in keras if key.startswith(f"{name}:") and key in torch]
        if not keys:
            continue
        (slope, start), (torch_slope, torch_start) = (
            _lines(each[keys[0]], array.shape[1:]) for each in (keras, torch)
        )
        with np.errstate(all="ignore"):
            scale = slope / torch_slope
            offset = (start - torch_start) / torch_slope
        moved = np.abs(scale - 1) + np.abs(offset / keras[keys[0]][-1, 0])
        if np.isfinite(moved).all() and moved.max() > _SAME_SCALING:
            mapping = with_scaling(mapping, name, scale, offset)
    return mapping


def _lines(response: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A slope and an offset for each value of a sample. After pooling, they are its channel's."""
    size = math.prod(shape)
    if response.shape[1] != size:
        channels = shape[-1] if shape and response.shape[1] % shape[-1] == 0 else 1
        by_channel = np.median(response.reshape(len(response), -1, channels), axis=1)
        response = np.tile(by_channel, size // channels)
    low, high, at_low, at_high = response
    slope = (high - low) / (at_high - at_low)
    return slope, low - slope * at_low


def folder_of(job: Job) -> Path:
    assert job.reference
    return job.reference
