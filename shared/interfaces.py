"""What a framework gives the shared code, and what the shared code gives it in return."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from shared.config.schema import Config
from shared.data.dataset import Dataset
from shared.data.prepare import prepare
from shared.description import PROBE_SAMPLES, Description, Tensors
from shared.errors import InputError
from shared.factories import Factories
from shared.gradients import StepGradients
from shared.plan import Batch, Plan
from shared.recipe import LossSpec, Recipe
from shared.survey import Survey

Intercept = Callable[[StepGradients], StepGradients]
"""Sees a step's combined gradients, and gives those that the optimizer is to apply."""
_MOST_BYTES_ON_DEVICE = 4 * 2**30


@dataclass(frozen=True)
class Setup:
    """What a framework builds its replica from."""

    config: Config
    data: Dataset
    checking: bool
    """For `check`: fused dropout is switched off or unfused, and gradient hooks are taken off."""
    on_gpu: bool = False
    keras_recipe: Recipe | None = None
    """For a PyTorch model that declares no optimizer or loss of its own."""
    factories: Factories = field(default_factory=Factories)

    @property
    def plan(self) -> Plan:
        return Plan(self.config, len(self.data.train))

    @property
    def data_on_device(self) -> bool:
        return self.on_gpu and self.data.train.inputs.nbytes <= _MOST_BYTES_ON_DEVICE

    def probe(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(PROBE_SAMPLES) % len(self.data.train)
        return self.data.take(self.data.train, rows, self.config.dtype)

    def loss_spec(self, output_shape: tuple[int, ...]) -> LossSpec:
        """The config's loss, once it is known that the model's outputs fit the data."""
        name: str = self.config.loss.name
        classes = self.data.classes
        outputs = int(np.prod(output_shape))
        if classes is None:
            wanted = int(np.prod(self.data.train.targets.shape[1:]))
            fits, kind = outputs == wanted, f"{wanted} target value(s) a sample"
        else:
            fits = len(output_shape) <= 1 and (outputs >= classes or (outputs, classes) == (1, 2))
            kind = f"labels 0 to {classes - 1}"
        if not fits:
            advice = "Check the last layer and data.task."
            if classes and len(output_shape) == 1:
                advice = self._first_label_beyond(max(outputs, 2)) or advice
            raise InputError(
                f"The model gives {output_shape} for a sample, but the data has {kind}.\n{advice}"
            )
        if name != "auto" and (name == "cross_entropy") != bool(classes):
            raise InputError(f"loss.name={name} does not suit data with {kind}. Set data.task.")
        if classes:
            name = "cross_entropy" if outputs > 1 else "binary_cross_entropy"
        name = "squared_error" if name == "auto" else name
        return LossSpec(name=name, label_smoothing=self.config.loss.label_smoothing)

    def _first_label_beyond(self, classes: int) -> str | None:
        try:
            prepare(replace(self.config.data, classes=classes))
        except InputError as error:
            return str(error)
        return None


@dataclass(frozen=True)
class Totals:
    """A step's figures for the global batch."""

    loss: float
    penalty: float
    """Regularization, which `loss` leaves out."""
    correct: float
    stop_votes: float
    checkpoint_votes: float
    rate: float
    communication_seconds: float = 0.0
    input_seconds: float = 0.0
    """These two are this worker's own."""


PendingTotals = Callable[[], Totals]
"""Asking for them makes a GPU finish the step."""


@dataclass(frozen=True)
class State:
    """All that training has changed by the end of `step`."""

    step: int
    weights: Tensors
    optimizer: Tensors = field(default_factory=dict)
    """`TENSOR/SLOT` in Keras's scale. Empty for an optimizer whose state we do not know."""
    optimizer_kind: str = ""
    own: Tensors = field(default_factory=dict)
    """What the neutral form cannot hold exactly, under names that start with the side's."""


@dataclass(frozen=True)
class Observation:
    """One worker's pass over its batch, with no communication and no update."""

    values: Tensors
    """`NAME/input` and `NAME/output` of each layer, before any fused activation; flat."""
    output: np.ndarray
    loss: float
    gradients: Tensors
    overflows: list[str] = field(default_factory=list)
    """The functions that would have given an infinity in float32. Only PyTorch tells."""


class Evaluated(NamedTuple):
    """The figures of one batch in evaluation mode."""

    loss: float
    penalty: float
    correct: float
    squared_error: float
    """The mean of a regression's, whatever its loss; 0 for a classifier."""


@dataclass(frozen=True)
class Alternative:
    """What an update would have left, had it been made as many a PyTorch port makes it."""

    dense: bool
    """A sparse gradient's rows were added up first."""
    unconstrained: bool
    weights: Mapping[str, np.ndarray]
    state: Mapping[str, np.ndarray]


class Replica(Protocol):
    """One worker's model, loss and optimizer."""

    description: Description
    recipe: Recipe
    feeds_itself: bool
    """It holds the data on its device, and cuts batches and masks there."""

    def survey(self, *, with_spec: bool = False) -> Survey:
        """`with_spec` adds `Recipe.optimizer_spec`, for which a whole schedule is computed."""

    def weights(self) -> Tensors: ...

    def set_weights(self, weights: Tensors) -> None: ...

    def state(self, step: int) -> State: ...

    def restore(self, state: State) -> None: ...

    def optimizer_state(self) -> Tensors:
        """As in `State`."""

    def optimizer_settings(self, step: int) -> dict[str, dict[str, Any]]:
        """What the optimizer declares for each trained tensor, in Keras's words."""

    def planned_rates(self, steps: int) -> np.ndarray:
        """A row for each group of parameters. A user's schedule is followed past `steps`."""

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """In evaluation mode."""

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> Evaluated: ...

    def observe(self, batch: Batch, *, gradients: bool) -> Observation: ...

    def set_epsilon(self, layer: str, epsilon: float) -> None: ...

    def loss_of(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        """The loss alone, of outputs in Keras's order. NaN if it needs the model's mask too."""

    def with_all_dropout(self, inputs: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        """The outputs in training mode, with the dropout inside fused kernels on."""

    def hooked(self, gradients: Tensors) -> Tensors:
        """What the parameters' gradient hooks make of these, for those that have any. A check
        takes the hooks out of the backward pass, since they may stand for Keras's clipping."""

    def alternatives(self, gradients: StepGradients, rate: float) -> Iterator[Alternative]:
        """To be called before each update. Each keeps an optimizer state of its own."""

    def set_unnamed(self, own: Tensors) -> list[str]:
        """The model's part of a `State`'s `own`. Gives the model's tensors that stay unset."""

    def export(self, folder: Path) -> None:
        """Saves the model as the plain framework loads it."""

    def profiled(self, trace: Path) -> AbstractContextManager[None]:
        """The framework's profiler, which leaves a trace in Chrome's format."""

    def peak_device_bytes(self) -> int | None: ...


class Program(Protocol):
    """What happens around the steps. A strategy calls `begin`, takes the step, then calls `end`."""

    steps: range
    intercept: Intercept | None

    def batch(self, step: int) -> Batch:
        """What `begin` will give, for an input pipeline that runs ahead."""

    def begin(self, step: int) -> Batch: ...

    def end(self, batch: Batch, totals: PendingTotals) -> bool:
        """Whether to go on. Every worker gets the same answer."""

    def finish(self) -> dict[str, Any]:
        """What the worker hands back to the command."""


def take_steps(program: Program, step: Callable[[Batch, Intercept | None], PendingTotals]) -> None:
    for number in program.steps:
        batch = program.begin(number)
        if not program.end(batch, step(batch, program.intercept)):
            break


class Group(Protocol):
    """The workers of a job, as the transport itself counts them."""

    rank: int
    size: int
    transport: str

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank, on every worker."""

    def sum(self, value: float) -> float:
        """By the allreduce that carries gradients."""

    def leave(self) -> None: ...


class Alone:
    """The group of a single worker."""

    rank, size, transport = 0, 1, "none"

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def sum(self, value: float) -> float:
        return value

    def leave(self) -> None:
        pass
