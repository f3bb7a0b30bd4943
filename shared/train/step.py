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


PendingMetrics = Callable[[], StepMetrics]
"""Asking for them makes a GPU finish the step."""


class StepLoop(Protocol):
    """What happens around the steps. A strategy calls `begin`, takes the step, then calls `end`."""

    steps: range
    intercept: Intercept | None

    def batch(self, step: int) -> Batch:
        """What `begin` will give, for an input pipeline that runs ahead."""

    def begin(self, step: int) -> Batch: ...

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        """Whether to go on. Every worker gets the same answer."""

    def finish(self) -> object:
        """What the worker hands back to the command."""


def take_steps(loop: StepLoop, step: Callable[[Batch, Intercept | None], PendingMetrics]) -> None:
    for number in loop.steps:
        batch = loop.begin(number)
        if not loop.end(batch, step(batch, loop.intercept)):
            break
