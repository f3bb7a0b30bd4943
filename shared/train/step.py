"""The contract between a strategy, which takes the steps, and the loop around them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.train.plan import Batch

Intercept = Callable[[StepGradients], StepGradients]
"""Sees a step's combined gradients, and gives those that the optimizer is to apply."""


@dataclass(frozen=True)
class StepMetrics:
    """The loss, correct predictions and votes of a step's global batch, and its learning rate."""

    loss: float
    penalty: float
    """Regularization, which `loss` leaves out."""
    correct: float
    stop_votes: float
    checkpoint_votes: float
    rate: float
    communication_seconds: float = 0.0
    """Measured on this worker only, as is `input_seconds`."""
    input_seconds: float = 0.0


PendingMetrics = Callable[[], StepMetrics]
"""Returns a step's metrics. On a GPU, the call blocks until the step has finished."""
Step = Callable[[Batch, Intercept | None], PendingMetrics]


class StepLoop(Protocol):
    """What happens around the steps. A strategy calls `begin`, takes the step, then calls `end`."""

    steps: range
    intercept: Intercept | None

    def batch(self, step: int) -> Batch:
        """The batch that `begin` will return, for an input pipeline that prefetches."""

    def begin(self, step: int) -> Batch: ...

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        """Returns whether to take another step. Every worker gets the same answer."""

    def finish(self) -> object:
        """Returns the worker's reply to the command."""


def take_steps(loop: StepLoop, step: Step) -> None:
    for number in loop.steps:
        batch = loop.begin(number)
        if not loop.end(batch, step(batch, loop.intercept)):
            break
