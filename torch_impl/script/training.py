"""The model and optimizer that a PyTorch script trains, as they were before its first step."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_impl.build import pin_epsilons
from torch_impl.compat import flattened
from torch_impl.script.operations import to_numpy, widened
from twinrun.shared.model.advice import is_horovod_wrapper
from twinrun.shared.script.monitor import Monitor
from twinrun.shared.script.updates import UpdateProbe

_TRANSIENT = ("lr", "initial_lr", "iterations")
"""What changes in a parameter group without changing the formula."""


class Training:
    """Made at the first backward pass. `buffers` are the values from before its forward pass."""

    def __init__(
        self, monitor: Monitor, modules: list[nn.Module], buffers: dict[Tensor, Tensor]
    ) -> None:
        self.monitor = monitor
        self.modules = modules
        """The modules that the loop calls, each on the last one's output."""
        self.model = nn.Sequential(*modules) if modules[1:] else modules[0]
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.probe = UpdateProbe(monitor, lambda: list(map(to_numpy, self.parameters)), self._write)
        self.with_modes = {
            f"{name} ({type(module).__name__})".lstrip(): module
            for name, module in self.model.named_modules()
            if _depends_on_mode(module)
        }
        self.optimizer: Any = None
        self._modes = {module: module.training for module in self.model.modules()}
        self._initial = buffers | {each: each.detach().clone() for each in self.model.parameters()}
        self._trained = {each: each.requires_grad for each in self.model.parameters()}
        self._groups: list[dict[str, Any]] = []
        self._state: dict[Tensor, Any] = {}
        if self.with_modes and not any(each.training for each in modules):
            monitor.fault("starts_in_eval_mode", list(self.with_modes))
        if any("SyncBatchNorm" in type(each).__name__ for each in self._modes):
            monitor.give_up("its BatchNorm is synchronized over the workers")

    def left_in_eval(self, in_training_mode: set[nn.Module]) -> list[str]:
        """The modules that were in training mode in the first step, and no longer are."""
        modules = self.with_modes.items()
        return [
            name for name, each in modules if self._modes[each] and each not in in_training_mode
        ]

    def use(self, optimizer: Optimizer, state: dict[Tensor, Any]) -> None:
        """`state` is from before the optimizer's first step."""
        optimized = {each for group in optimizer.param_groups for each in group["params"]}
        if any(each.requires_grad and each not in self._trained for each in optimized):
            self.monitor.give_up("its optimizer has weights that are not those of one model")
        if isinstance(optimizer, torch.optim.LBFGS):
            self.monitor.give_up("LBFGS makes several passes over a batch for one step")
        self.optimizer = optimizer
        self.monitor.log.horovod_optimizer = is_horovod_wrapper(type(optimizer))
        self._groups = _copied(optimizer.param_groups)
        self._state = state

    def review(self) -> None:
        """Notices what the script has changed since its first step."""
        groups = self.optimizer.param_groups
        frozen = any(each.requires_grad != was for each, was in self._trained.items())
        if frozen or len(groups) != len(self._groups):
            self.monitor.trains_again("which weights it trains")
        if any(each.training and not self._modes[each] for each in self.with_modes.values()):
            self.monitor.changed("which modules are in training mode")
        for group, first in zip(groups, self._groups, strict=True):
            for name, value in first.items():
                is_setting = isinstance(value, float | tuple) and name not in _TRANSIENT
                if is_setting and value != group[name]:
                    self.monitor.changed(f"its optimizer's {name}")

    def rewound(self) -> nn.Module:
        """The model in the default dtype, without the hooks of Horovod or DDP."""
        for tensor, value in self._initial.items():
            # A change of dtype drops the gradient accumulator, which is what those hook.
            if tensor.is_floating_point():
                tensor.data = tensor.new_empty(0, dtype=torch.float16)
                tensor.data = tensor.new_empty(0, dtype=torch.float32)
            tensor.data = value.clone()
        for parameter, was in self._trained.items():
            parameter.grad = None
            parameter.requires_grad_(was)
        for module, was in self._modes.items():
            module.training = was
        pin_epsilons(self.model)
        return self.model

    def new_optimizer(self) -> Optimizer:
        """One like the script's, with its hooks, and without Horovod's wrapper."""
        kinds: Any = type(self.optimizer).__mro__
        fresh: Optimizer = object.__new__(kinds[is_horovod_wrapper(kinds[0])])
        for name, value in vars(self.optimizer).items():
            if name != "step":
                vars(fresh)[name] = copy.copy(value) if isinstance(value, dict | list) else value
        fresh.param_groups = _copied(self._groups)
        fresh.state.clear()
        for parameter, slots in self._state.items():
            leaves, nest = flattened(slots)
            like = parameter.device
            fresh.state[parameter] = nest(
                [
                    widened(x, like if x.ndim else x.device) if torch.is_tensor(x) else x
                    for x in leaves
                ]
            )
        return fresh

    def _write(self, values: Sequence[np.ndarray]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data.copy_(torch.as_tensor(value))


def _copied(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: copy.copy(value) for name, value in group.items()} for group in groups]


def _depends_on_mode(module: nn.Module) -> bool:
    kind = type(module)
    if not kind.__module__.startswith("torch.nn."):
        code = getattr(getattr(kind.forward, "__wrapped__", kind.forward), "__code__", None)
        if code and "training" in code.co_names:
            return True
    rate = getattr(module, "p" if "Dropout" in kind.__name__ else "dropout", 0)
    return bool(getattr(module, "track_running_stats", False) or (isinstance(rate, float) and rate))
