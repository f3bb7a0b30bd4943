"""What a framework gives the shared code, and what the shared code gives it in return."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shared.config.schema import Config
from shared.data.dataset import Dataset
from shared.data.prepare import prepare
from shared.description import PROBE_SAMPLES, Description, Tensors
from shared.errors import InputError
from shared.factories import Factories
from shared.plan import Batch, Plan

Intercept = Callable[[Tensors], Tensors]
"""Sees a step's combined gradients, and gives those that the optimizer is to apply."""
_MOST_BYTES_ON_DEVICE = 4 * 2**30


@dataclass(frozen=True)
class Setup:
    """What a framework builds its replica from."""

    config: Config
    data: Dataset
    checking: bool
    """Dropout inside fused kernels is switched off."""
    on_gpu: bool = False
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

    def loss_name(self, output_shape: tuple[int, ...]) -> str:
        """The config's loss, once it is known that the model's outputs fit the data."""
        name, classes = self.config.loss.name, self.data.classes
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
            return "cross_entropy" if outputs > 1 else "binary_cross_entropy"
        return "squared_error" if name == "auto" else name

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


class Replica(Protocol):
    """One worker's model, loss and optimizer."""

    description: Description
    feeds_itself: bool
    """It holds the data on its device, and cuts batches and masks there."""

    def weights(self) -> Tensors: ...

    def set_weights(self, weights: Tensors) -> None: ...

    def state(self, step: int) -> State: ...

    def restore(self, state: State) -> None: ...

    def optimizer_state(self) -> Tensors:
        """As in `State`."""

    def optimizer_settings(self, step: int) -> dict[str, dict[str, Any]]:
        """What the optimizer declares for each trained tensor, in Keras's words."""

    def planned_rates(self, steps: int) -> np.ndarray:
        """The rates of a whole run, a row for each group of parameters."""

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """In evaluation mode."""

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
        """The mean loss with its penalty, and the number of correct answers."""

    def observe(self, batch: Batch, *, gradients: bool) -> Observation: ...

    def set_epsilon(self, layer: str, epsilon: float) -> None: ...

    def uses_tf32(self) -> dict[str, bool]:
        """Whether the model's own code leaves TF32 on for `matrix products`, `convolutions`."""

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
