"""`Trainer(accumulate_grad_batches=N)`: which steps update, and the sums between them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Windows:
    """The runs of steps that make one update each. An epoch's end cuts the last one short."""

    size: int = 1
    steps_per_epoch: int = 1

    def batch_index(self, step: int) -> int:
        return (step - 1) % self.steps_per_epoch

    def starts_at(self, step: int) -> bool:
        return self.batch_index(step) % self.size == 0

    def ends_at(self, step: int) -> bool:
        return self.starts_at(step + 1)

    def updates_in(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * math.ceil(self.steps_per_epoch / self.size) + rest // self.size


class Accumulator:
    """Sums gradients that the workers have combined, so that any worker's sums resume a run."""

    def __init__(self, parameters: list[Tensor], windows: Windows) -> None:
        self._windows = windows
        trained = (each for each in parameters if each.requires_grad and windows.size > 1)
        self.sums = {parameter: torch.zeros_like(parameter) for parameter in trained}

    def add(self, step: int) -> bool:
        """Says whether an update is due. If so, each `.grad` is now what the update is to use."""
        due = self._windows.ends_at(step)
        for parameter, total in self.sums.items():
            gradient = parameter.grad
            if gradient is not None:
                total.add_(gradient)
            if due and (gradient is not None or total.any()):
                mean = total / self._windows.size  # As in Lightning, also for a short window.
                is_sparse = gradient is not None and gradient.is_sparse
                parameter.grad = mean.to_sparse(1) if is_sparse else mean
                total.zero_()
        return due
