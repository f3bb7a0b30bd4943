"""A PyTorch optimizer's settings and state, in the neutral form."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_impl import optimizers
from torch_impl.optimizers import KerasOptimizer
from twinrun.shared.model.optimizer import AVERAGING, OptimizerSettings

OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "adamw": (optimizers.AdamW, torch.optim.AdamW),
    "adam": (optimizers.Adam, torch.optim.Adam),
    "adamax": (optimizers.Adamax, torch.optim.Adamax),
    "nadam": (optimizers.Nadam, torch.optim.NAdam),
    "adagrad": (optimizers.Adagrad, torch.optim.Adagrad),
    "adadelta": (optimizers.Adadelta, torch.optim.Adadelta),
    "rmsprop": (optimizers.RMSprop, torch.optim.RMSprop),
    "sgd": (optimizers.SGD, torch.optim.SGD),
}
"""For each name, the class that follows Keras and PyTorch's native one."""
_SLOTS = {
    "adam": {"exp_avg": "momentum", "exp_avg_sq": "velocity", "max_exp_avg_sq": "max_velocity"},
    "adamax": {"exp_avg": "momentum", "exp_inf": "norm"},
    "nadam": {"exp_avg": "momentum", "exp_avg_sq": "velocity"},
    "adagrad": {"sum": "accumulator"},
    "adadelta": {"square_avg": "accumulated_grad", "acc_delta": "accumulated_delta"},
    "rmsprop": {"square_avg": "velocity", "grad_avg": "average_gradient"},
}
_KERAS_NAMES = {"eps": "epsilon", "alpha": "rho"}


def follows_keras(optimizer: Optimizer) -> TypeGuard[KerasOptimizer]:
    """Whether it is one of `torch_impl.optimizers`, or the copy of one in a written port."""
    return hasattr(optimizer, "has_keras_formulas")


def kind_of(optimizer: Optimizer) -> str | None:
    names = {x.__name__ for x in type(optimizer).__mro__} if follows_keras(optimizer) else ()
    kinds = (
        name
        for name, (keras, native) in OPTIMIZERS.items()
        if keras.__name__ in names or isinstance(optimizer, native)
    )
    return next((name.replace("adamw", "adam") for name in kinds), None)


def slots(optimizer: Optimizer, parameter: Tensor, rate: float) -> Iterator[tuple[str, str, float]]:
    """Yields each slot's name in Keras, its key in PyTorch, and the factor to Keras's scale."""
    kind = kind_of(optimizer) or ""
    for key, value in optimizer.state.get(parameter, {}).items():
        if not torch.is_tensor(value):
            continue
        if follows_keras(optimizer):
            yield key, key, 1
        elif key == "momentum_buffer":  # Keras's includes the last step's rate, and SGD's sign.
            yield "momentum", key, -rate if kind == "sgd" else rate
        elif slot := _SLOTS.get(kind, {}).get(key):
            yield slot, key, 1


def settings(optimizer: Optimizer, group: dict[str, Any]) -> OptimizerSettings:
    as_keras = follows_keras(optimizer)
    # Another class's average could not be compared, whatever its settings are called.
    averages = as_keras and group.get("use_ema")
    left_out = "kind", "lr", "decoupled", "iterations", *(() if averages else AVERAGING)
    options: dict[str, bool | int | float | None] = {
        _KERAS_NAMES.get(name, name): value
        for name, value in group.items()
        if isinstance(value, bool | int | float) and name not in left_out
    }
    if "betas" in group:
        options["beta_1"], options["beta_2"] = map(float, group["betas"][:2])
    if as_keras and group["l2"]:
        options["weight_decay"] = 2 * group["l2"]
    return OptimizerSettings(
        kind=kind_of(optimizer) or type(optimizer).__name__.lower(),
        follows="keras" if as_keras else "torch" if kind_of(optimizer) else None,
        lr=float(group["lr"]),
        decoupled=not group["l2"] if as_keras else bool(group.get("decoupled_weight_decay")),
        options=options,
    )
