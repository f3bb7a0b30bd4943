"""A PyTorch optimizer's settings and state, in the neutral form."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_impl.optimizers import KerasOptimizer
from torch_impl.updater import OPTIMIZERS, Updater
from twinrun.shared.model.recipe import PAST_THE_END, horizon

_SLOTS = {
    "adam": {"exp_avg": "momentum", "exp_avg_sq": "velocity", "max_exp_avg_sq": "max_velocity"},
    "adadelta": {"square_avg": "accumulated_grad", "acc_delta": "accumulated_delta"},
    "rmsprop": {
        "square_avg": "velocity",
        "momentum_buffer": "momentum",
        "grad_avg": "average_gradient",
    },
    "sgd": {"momentum_buffer": "momentum"},
}
_MOST_VALUES = 2 * 10**10
"""Weights times steps: what can be afforded if a step without gradients touches them all."""
_KERAS_NAMES = {"eps": "epsilon", "alpha": "rho"}


def kind_of(optimizer: Optimizer) -> str | None:
    kinds = (name for name, classes in OPTIMIZERS.items() if isinstance(optimizer, classes))
    return next((name.replace("adamw", "adam") for name in kinds), None)


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    groups = optimizer.param_groups
    return next((g for g in groups if any(each is parameter for each in g["params"])), None)


def slots(optimizer: Optimizer, parameter: Tensor, rate: float) -> list[tuple[str, str, float]]:
    """Each slot's neutral name, its own, and the factor from its own scale to Keras's.

    `rate` is the last step's. Keras's momentum includes it, and for SGD the sign too.
    """
    kind, state = kind_of(optimizer), optimizer.state.get(parameter, {})
    held = [name for name, value in state.items() if torch.is_tensor(value)]
    if not kind:
        return []
    if isinstance(optimizer, KerasOptimizer):
        return [(name, name, 1) for name in held]
    scales = {"momentum_buffer": -rate if kind == "sgd" else rate}
    return [(name, own, scales.get(own, 1)) for own, name in _SLOTS[kind].items() if own in held]


def settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    plain = {k: v for k, v in group.items() if isinstance(v, bool | int | float)}
    declared = {_KERAS_NAMES.get(name, name): value for name, value in plain.items()}
    if "betas" in group:
        declared["beta_1"], declared["beta_2"] = map(float, group["betas"][:2])
    exact = isinstance(optimizer, KerasOptimizer)
    if exact and group["l2"]:
        declared["weight_decay"] = 2 * group["l2"]
    return declared | {
        "kind": kind_of(optimizer) or type(optimizer).__name__.lower(),
        "style": "keras" if exact else "torch" if kind_of(optimizer) else None,
        "lr": float(group["lr"]),
        "decoupled": not group["l2"] if exact else bool(group.get("decoupled_weight_decay")),
    }


def planned_rates(fresh: Updater, steps: int) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # That the optimizer has taken no step.
        own_steps = _steps_to_take(fresh.optimizer)
        if not (fresh.scheduler or own_steps):
            return np.array([fresh.rates()] * (steps + 1)).T
        declared: Any = getattr(fresh.scheduler, "state_dict", dict)()
        rates, sets_its_rate = [], False
        for step in range(1, max(steps, horizon(declared, fresh.scheduler_every)) + 1):
            planned = fresh.rates()
            if step <= own_steps:
                try:
                    fresh.optimizer.step()
                except (TypeError, AttributeError):  # It cannot do without gradients.
                    own_steps = 0
            elif sets_its_rate:
                break
            rates.append(fresh.rates())
            sets_its_rate |= rates[-1] != planned
            try:
                fresh.advance_schedule(step)
            except PAST_THE_END:
                break
    return np.array(rates).T


def _steps_to_take(optimizer: Optimizer) -> int:
    """A `step` of the user's own may set the rate, so it is called, with no gradients."""
    if type(optimizer).step.__module__.startswith(("torch.", "torch_impl.")):
        return 0
    optimizer.zero_grad()
    values = sum(each.numel() for group in optimizer.param_groups for each in group["params"])
    return _MOST_VALUES // values
