"""A PyTorch optimizer's settings and state, in the neutral form."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from torch_impl.inspect.catalog import Selector, Weight
from torch_impl.optimizers import KerasOptimizer
from torch_impl.updater import OPTIMIZERS, Updater
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.optimizer import OptimizerSettings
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
"""Limits weights times steps, in case a step without gradients still touches every weight."""
_KERAS_NAMES = {"eps": "epsilon", "alpha": "rho"}


def kind_of(optimizer: Optimizer) -> str | None:
    kinds = (name for name, classes in OPTIMIZERS.items() if isinstance(optimizer, classes))
    return next((name.replace("adamw", "adam") for name in kinds), None)


def slots(
    updater: Updater, weights: dict[str, Weight]
) -> Iterator[tuple[str, Weight, Selector, float]]:
    """Yields each slot's neutral name, its weight, its selector and its factor to Keras's scale."""
    optimizer = updater.optimizer
    if not (kind := kind_of(optimizer)):
        return

    def selector(key: str) -> Selector:
        return lambda parameter: optimizer.state[parameter][key]

    groups = zip(optimizer.param_groups, updater.last_rates, strict=True)
    rates = {parameter: rate for group, rate in groups for parameter in group["params"]}
    for name, weight in weights.items():
        if not weight.trained or not all(tensor in rates for tensor in weight.trained):
            continue
        state = optimizer.state.get(weight.trained[0], {})
        # Keras's momentum includes the last step's rate, and for SGD the sign too.
        scales = {"momentum_buffer": rates[weight.trained[0]] * (-1 if kind == "sgd" else 1)}
        exact = isinstance(optimizer, KerasOptimizer)
        for key, slot in ({key: key for key in state} if exact else _SLOTS[kind]).items():
            if torch.is_tensor(state.get(key)):
                yield f"{name}/{slot}", weight, selector(key), 1 if exact else scales.get(key, 1)


def neutral_state(updater: Updater, weights: dict[str, Weight]) -> Tensors:
    return {
        name: weight.read(select) if scale == 1 else weight.read(select) * scale
        for name, weight, select, scale in slots(updater, weights)
    }


def settings(optimizer: Optimizer, group: dict[str, Any]) -> OptimizerSettings:
    options: dict[str, bool | int | float | None] = {
        _KERAS_NAMES.get(name, name): value
        for name, value in group.items()
        if isinstance(value, bool | int | float)
        and name not in ("kind", "style", "lr", "decoupled")
    }
    if "betas" in group:
        options["beta_1"], options["beta_2"] = map(float, group["betas"][:2])
    exact = isinstance(optimizer, KerasOptimizer)
    if exact and group["l2"]:
        options["weight_decay"] = 2 * group["l2"]
    return OptimizerSettings(
        kind=kind_of(optimizer) or type(optimizer).__name__.lower(),
        style="keras" if exact else "torch" if kind_of(optimizer) else None,
        lr=float(group["lr"]),
        decoupled=not group["l2"] if exact else bool(group.get("decoupled_weight_decay")),
        options=options,
    )


def planned_rates(fresh: Updater, steps: int) -> np.ndarray:
    """Steps an unused optimizer's schedule. Returns the rates, a row for each parameter group."""
    with warnings.catch_warnings(action="ignore"):  # A scheduler warns if it steps first.
        user_steps = _steps_to_take(fresh.optimizer)
        if not (fresh.scheduler or user_steps):
            return np.array([fresh.rates()] * (steps + 1)).T
        declared: Any = getattr(fresh.scheduler, "state_dict", dict)()
        rates = []
        sets_its_rate = False
        for step in range(1, max(steps, horizon(declared, fresh.scheduler_every)) + 1):
            planned = fresh.rates()
            if step <= user_steps:
                try:
                    fresh.optimizer.step()
                except (TypeError, AttributeError):  # It cannot do without gradients.
                    user_steps = 0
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
    """How often to call `step` without gradients: a user's `step` may set the rate itself."""
    if type(optimizer).step.__module__.startswith(("torch.", "torch_impl.")):
        return 0
    optimizer.zero_grad()
    values = sum(each.numel() for group in optimizer.param_groups for each in group["params"])
    return _MOST_VALUES // values
