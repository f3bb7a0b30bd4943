"""A replica is one worker's model, loss and optimizer. This is its interface to shared code."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from twinrun.shared.config.schema import Config
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.prepare import prepare
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import PROBE_SAMPLES, Description, Tensors
from twinrun.shared.model.factories import Factories
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.recipe import LossSpec, Recipe
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.plan import Plan

_MAX_BYTES_ON_DEVICE = 4 * 2**30


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec:
    """The config, data and options from which a framework builds a model and its optimizer."""

    config: Config
    data: Dataset
    on_gpu: bool = False
    disable_fused_dropout: bool = False
    """Switch off or unfuse the dropout inside fused kernels, whose masks cannot be shared."""
    defer_gradient_hooks: bool = False
    """Take gradient hooks out of the backward pass, for the check to apply them itself."""
    keras_recipe: Recipe | None = None
    """The Keras model's optimizer and loss, for a PyTorch model that declares none."""
    factories: Factories = field(default_factory=Factories)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.config, len(self.data.train))

    @property
    def data_on_device(self) -> bool:
        return self.on_gpu and self.data.train.inputs.nbytes <= _MAX_BYTES_ON_DEVICE

    def probe(self) -> tuple[np.ndarray, np.ndarray]:
        """A small batch of inputs and targets, for tracing the model."""
        rows = np.arange(PROBE_SAMPLES) % len(self.data.train)
        return self.data.take(self.data.train, rows, self.config.dtype)[:2]

    def loss_spec(self, output_shape: tuple[int, ...]) -> LossSpec:
        """The config's loss, once it is known that the model's outputs fit the data."""
        name: str = self.config.loss.name
        classes = self.data.classes
        outputs = int(np.prod(output_shape))
        if classes is None:
            wanted = int(np.prod(self.data.train.targets.shape[1:]))
            fits = outputs == wanted
            kind = f"{wanted} target value(s) a sample"
        else:
            fits = len(output_shape) <= 1 and (outputs >= classes or (outputs, classes) == (1, 2))
            kind = f"labels 0 to {classes - 1}"
        if not fits:
            problem = f"The model gives {output_shape} for a sample, but the data has {kind}."
            try:
                if classes and len(output_shape) == 1:  # Its error names the first label too large.
                    prepare(replace(self.config.data, classes=max(outputs, 2)))
            except InputError as error:
                raise InputError(f"{problem}\n{error}") from None
            raise InputError(f"{problem}\nCheck the last layer and data.task.")
        if name != "auto" and (name == "cross_entropy") != bool(classes):
            raise InputError(f"loss.name={name} does not suit data with {kind}. Set data.task.")
        if classes:
            name = "cross_entropy" if outputs > 1 else "binary_cross_entropy"
        name = "squared_error" if name == "auto" else name
        return LossSpec(name=name, label_smoothing=self.config.loss.label_smoothing)


class EvalMetrics(NamedTuple):
    """The metrics of one batch in evaluation mode."""

    loss: float
    penalty: float
    correct: float
    squared_error: float
    """A regression's mean squared error, whatever its loss; 0 for a classifier."""


class Trainable(Protocol):
    """A replica as the training loop sees it."""

    @property
    def description(self) -> Description: ...

    @property
    def data_on_device(self) -> bool:
        """Whether it holds the training set on its device, and cuts batches and masks there."""

    def info(self, *, with_spec: bool = False) -> ModelInfo:
        """Describes the model. `with_spec` adds `Recipe.optimizer_spec`, which is slow to make."""

    def weights(self) -> Tensors: ...

    def set_weights(self, weights: Tensors) -> None: ...

    def state(self, step: int) -> TrainingState: ...

    def restore(self, state: TrainingState) -> None: ...

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> EvalMetrics: ...

    def profiled(self, trace: Path) -> AbstractContextManager[None]:
        """Runs the block under the framework's profiler, and writes a Chrome trace."""

    def peak_device_bytes(self) -> int | None: ...


class Exportable(Protocol):
    """A replica as `twinrun export` sees it."""

    def set_unnamed(self, native: Tensors) -> list[str]:
        """Sets the model's tensors that have no neutral name. Returns those left unset."""

    def export(self, folder: Path) -> None:
        """Saves the model as the plain framework loads it."""
