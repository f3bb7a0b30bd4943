"""The optimizer's update as a CUDA graph, with the step number and the rates on the device."""

from unittest.mock import patch

import torch

from torch_impl import optimizers
from torch_impl.capture.graphed import Graphed
from torch_impl.replica import TorchReplica

_CAPTURABLE = {getattr(optimizers, name) for name in optimizers.__all__} - {optimizers.Nadam}
_BY_STEP = ("gradient_accumulation_steps", "ema_overwrite_frequency")


def obstacle_to_update(replica: TorchReplica) -> str | None:
    optimizer = replica.updater.optimizer
    if replica.recipe.sources["optimizer"] not in ("config", "keras"):
        return "the optimizer is your own, and may do anything at a later step"
    if type(optimizer) not in _CAPTURABLE:
        return f"{type(optimizer).__name__} keeps its step number on the host"
    by_step = [key for key in _BY_STEP if optimizer.defaults[key]]
    if replica.spec.config.trainer.accumulate_grad_batches > 1:
        by_step.append("trainer.accumulate_grad_batches")
    return f"with {by_step[0]}, its steps are not all alike" if by_step else None


class CapturedUpdate:
    """Stands in for `Updater.apply`. The gradients must be the same tensors in every call."""

    def __init__(self, replica: TorchReplica) -> None:
        self._updater = replica.updater
        self.graphed = Graphed(self._apply, {}, replica.device)
        size = 1 + len(self._updater.rates())
        self._scalars = torch.zeros(size, dtype=torch.float64, device=replica.device)

    def __call__(self, step: int) -> None:
        scalars = torch.tensor([step, *self._updater.rates()], dtype=torch.float64)
        self._scalars.copy_(scalars, non_blocking=True)
        self.graphed()
        optimizer = self._updater.optimizer
        assert isinstance(optimizer, optimizers.KerasOptimizer)
        optimizer.set_iterations(step)

    def _apply(self) -> None:
        optimizer = self._updater.optimizer
        rates = self._updater.rates()
        step, *rates_on_device = self._scalars
        try:
            self._updater.set_rates(rates_on_device)
            with patch.object(optimizer, "count_update", return_value=step):
                self._updater.apply()
        finally:
            self._updater.set_rates(rates)
