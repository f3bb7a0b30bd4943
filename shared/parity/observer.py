"""What the check needs from a live model. Each side implements it in `inspect/observer.py`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.model.recipe import Recipe
from twinrun.shared.parity.trace import EVALUATION_LOSS, Update
from twinrun.shared.train.divisor import Divisor
from twinrun.shared.train.plan import HostBatch


@dataclass(frozen=True, kw_only=True)
class Observation:
    """One worker's forward and backward pass over its batch, with no allreduce and no update."""

    values: Tensors
    """`LAYER/input` and `LAYER/output` of each layer, before any fused activation; flattened."""
    outputs: Tensors
    """The model's outputs, with a row for each sample."""
    loss: float
    penalty: float
    terms: list[tuple[float, float]] = field(default_factory=list)
    """The weight and the value of each term of a compiled Keras loss."""
    gradients: Tensors
    overflows: list[str] = field(default_factory=list)
    """The functions that would have given an infinity in float32. Only PyTorch reports them."""

    @property
    def tensors(self) -> Tensors:
        return self.values | self.outputs


@dataclass(frozen=True)
class Prediction:
    """A pass in evaluation mode."""

    outputs: Tensors
    loss: float
    """With the penalty."""

    @property
    def tensors(self) -> Tensors:
        renamed = {
            name.replace("output", "evaluation"): each for name, each in self.outputs.items()
        }
        return renamed | {EVALUATION_LOSS: np.array([[self.loss]])}


class Observer(Protocol):
    """Reads and probes a live model, its loss and its optimizer. It takes no training step.

    All tensors are in the neutral form: named as in `description`, laid out as in Keras.
    """

    @property
    def description(self) -> Description: ...

    def weights(self) -> Tensors: ...

    def set_weights(self, weights: Tensors) -> None: ...

    def optimizer_state(self) -> Tensors:
        """`TENSOR/SLOT` in Keras's scale. Empty for an optimizer that twinrun does not know."""

    def optimizer_settings(self) -> dict[str, OptimizerSettings]:
        """What the optimizer declares now, for each tensor that it trains."""

    def predict(self, batch: HostBatch) -> Prediction: ...

    def observe(self, batch: HostBatch, *, gradients: bool) -> Observation:
        """Runs the batch in training mode and records each layer's input and output."""

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        """Changes a normalization layer's epsilon, to test whether that explains a difference."""

    def loss_of(self, outputs: Tensors, batch: HostBatch) -> float:
        """The loss of given outputs. NaN if it needs more of the model, such as a mask."""

    def with_all_dropout(self, batch: HostBatch) -> Tensors:
        """The outputs in training mode, with the dropout inside fused kernels switched on."""


@runtime_checkable
class HasAlternatives(Protocol):
    """An observer that can tell what other ways of updating would give. Keras's can."""

    def alternatives(self, gradients: StepGradients, rate: float) -> Iterator[Update]:
        """To be called before each update, since each keeps an optimizer state of its own."""


@runtime_checkable
class HasConstraints(Protocol):
    """An observer of a model that declares its weights' constraints. Keras's is one."""

    def constrained(self, weights: Tensors) -> Tensors:
        """What the constraints make of these weights, for the trained tensors that have one."""


@runtime_checkable
class CanFollowReference(Protocol):
    """An observer that can put other values in the place of its layers' outputs. PyTorch's can."""

    def observe_from(self, batch: HostBatch, reference: Mapping[str, np.ndarray]) -> Observation:
        """Records each layer's output, and goes on from the reference's in its place."""


@runtime_checkable
class HasGradientHooks(Protocol):
    """An observer of a model whose parameters may have gradient hooks. PyTorch's is one."""

    def hooked(self, gradients: Tensors) -> Tensors:
        """What the hooks make of these gradients, for the tensors that have any.

        A check takes the hooks out of the backward pass, since they may stand for Keras's clipping.
        """


@runtime_checkable
class Restartable(Protocol):
    """A replica whose optimizer can be made anew, and stepped without a pass. PyTorch's is one."""

    @property
    def observer(self) -> Observer: ...

    def restart_optimizer(self) -> None: ...

    def set_gradients(self, gradients: StepGradients) -> None: ...

    def before_backward(self, step: int) -> None:
        """Runs any hook that comes between a step's forward and backward pass."""

    def update(self, step: int, planned_rate: float) -> float: ...

    def update_at(self, rate: float, step: int, gradients: StepGradients | None) -> bool:
        """Updates at this rate, by default with zeros. False if the optimizer sets another."""


@runtime_checkable
class HasTrainerHooks(Protocol):
    """A replica that does what Lightning's `Trainer` does around an update. PyTorch's is one."""

    @property
    def runs_hooks(self) -> bool: ...

    def clipped(self, gradients: Tensors) -> Tensors:
        """What its hooks make of one step's gradients. Unchanged if they act on several steps'."""

    def defer_clipping(self) -> None:
        """Takes those hooks out of the update, for the check to apply them with `clipped`."""


class Checkable(Protocol):
    """A replica as the check sees it."""

    @property
    def observer(self) -> Observer: ...

    @property
    def recipe(self) -> Recipe: ...

    @property
    def divisor(self) -> Divisor | None: ...

    def info(self, *, with_spec: bool = False) -> ModelInfo: ...

    def planned_rates(self, steps: int) -> np.ndarray:
        """Learning rates: a row for each parameter group. A user's schedule may go past `steps`."""
