"""Keras's update formulas, one class each."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_impl.compat import foreach, fused_adam_
from torch_impl.optimizers.base import Group, KerasOptimizer, Slots, Tensors, as_keras_rounds
from torch_impl.sparse import add_squares, average_squares, magnitudes, products, split_by_sparsity

_NADAM_DECAY = 0.96
_NADAM_PRODUCTS = np.cumprod(1 - 0.5 * _NADAM_DECAY ** np.arange(1, 1001))
"""The products of Nadam's warm-up factors, from the first update on. Later factors round to 1."""
_CHUNK_VALUES = 2**16
"""The values that each thread updates at a time, few enough to stay in its core's cache."""


def flat_view(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor, in the order of its memory. Channels-last has one too."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _in_chunks(*lists: Tensors) -> Iterator[tuple[Tensors, ...]]:
    """Splits large CPU tensors, on which a formula of many operations is limited by memory."""
    size = _CHUNK_VALUES * torch.get_num_threads()
    small = []
    for tensors in zip(*lists, strict=True):
        first = tensors[0]
        large = first.is_cpu and first.numel() > size
        if large and all(not t.is_sparse and t.stride() == first.stride() for t in tensors):
            for chunks in zip(*(flat_view(tensor).split(size) for tensor in tensors), strict=True):
                yield tuple([chunk] for chunk in chunks)
        else:
            small.append(tensors)
    if small:
        yield from split_by_sparsity(*map(list, zip(*small, strict=True)))


def _average(averages: Tensors, gradients: Tensors, rho: float) -> None:
    foreach.mul_(averages, rho)
    foreach.add_(averages, gradients, alpha=1 - rho)


def _subtract(targets: Tensors, changes: Tensors, rate: float | Tensor) -> None:
    """Subtracts `rate` times the changes. In a CUDA graph the rate is a tensor."""
    if isinstance(rate, Tensor):
        foreach.sub_(targets, foreach.mul(changes, rate.to(targets[0].dtype)))
    else:
        foreach.sub_(targets, changes, alpha=rate)


def _subtract_quotients(
    targets: Tensors, numerators: Tensors, denominators: Tensors, rate: float | Tensor
) -> None:
    if isinstance(rate, Tensor):
        numerators = foreach.mul(numerators, rate.to(targets[0].dtype))
        rate = 1.0
    foreach.addcdiv_(targets, numerators, denominators, -rate)


class SGD(KerasOptimizer):
    """Keras's SGD. The rate is inside the velocity, so a new rate affects new gradients only."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "nesterov": nesterov}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"momentum": 0.0} if group["momentum"] else {}

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        rate = group["lr"]
        momentum = as_keras_rounds(group["momentum"])
        if momentum:
            velocities = slots["momentum"]
            foreach.mul_(velocities, momentum)
            _subtract(velocities, gradients, rate)
            foreach.add_(parameters, velocities, alpha=momentum if group["nesterov"] else 1)
        if group["nesterov"] or not momentum:
            _subtract(parameters, gradients, rate)


class Adam(KerasOptimizer):
    """Keras's Adam. Epsilon is added before the bias correction."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(params, settings | {"amsgrad": amsgrad}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        names = ["momentum", "velocity"]
        if group.get("amsgrad"):  # An older state_dict lacks the key.
            names.append("max_velocity")
        return dict.fromkeys(names, 0.0)

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        step = self.count_update(parameters)
        unbiased: Any = 1 - as_keras_rounds(group["beta_2"]) ** step
        correction = unbiased.sqrt() if isinstance(unbiased, Tensor) else math.sqrt(unbiased)
        correction /= 1 - as_keras_rounds(group["beta_1"]) ** step
        for lists in split_by_sparsity(parameters, gradients, *slots.values()):
            _adam(group, group["lr"] * correction, *lists)


def _adam(group: Group, rate: float | Tensor, *lists: Tensors) -> None:
    weights, gradients, momenta, velocities, *amsgrad = lists
    max_velocities = amsgrad[0] if amsgrad else []
    # The fused kernel could only square a token's summed gradient, and reads a tensor as float32.
    if gradients[0].is_sparse or (isinstance(rate, Tensor) and weights[0].dtype == torch.float64):
        _average(momenta, gradients, group["beta_1"])
        average_squares(velocities, gradients, group["beta_2"])
        if amsgrad:
            foreach.maximum_(max_velocities, velocities)
        roots = foreach.sqrt(max_velocities or velocities)
        foreach.add_(roots, group["epsilon"])
        _subtract_quotients(weights, momenta, roots, rate)
        return
    # At a huge step count the kernel's bias correction is 1. Keras's is in `rate` already.
    steps = [torch.full((), 1e30, dtype=torch.float32, device=weights[0].device)] * len(weights)
    fused_adam_(
        *(weights, gradients, momenta, velocities, max_velocities, steps),
        lr=rate.float() if isinstance(rate, Tensor) else rate,
        beta1=group["beta_1"],
        beta2=group["beta_2"],
        weight_decay=0.0,
        eps=group["epsilon"],
        amsgrad=bool(amsgrad),
        maximize=False,
    )


class AdamW(Adam):
    """Keras's AdamW: `Adam` with a weight decay by default."""

    def __init__(
        self, params: ParamsT, lr: float = 0.001, weight_decay: float = 0.004, **settings: Any
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, **settings)


class Adamax(KerasOptimizer):
    """Keras's Adamax. Epsilon is added to the norm, and is no part of it."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(params, settings, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"momentum": 0.0, "norm": 0.0}

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        step = self.count_update(parameters)
        rate = group["lr"] / (1 - as_keras_rounds(group["beta_1"]) ** step)
        for weights, grads, momenta, norms in _in_chunks(parameters, gradients, *slots.values()):
            _average(momenta, grads, group["beta_1"])
            foreach.mul_(norms, group["beta_2"])
            foreach.maximum_(norms, magnitudes(grads, weights))
            _subtract_quotients(weights, momenta, foreach.add(norms, group["epsilon"]), rate)


class Nadam(KerasOptimizer):
    """Keras's Nadam. Its momentum warms up as PyTorch's does with `momentum_decay=1`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(params, settings, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"momentum": 0.0, "velocity": 0.0}

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        step = self.count_update(parameters)
        beta_1 = as_keras_rounds(group["beta_1"])
        beta_2 = as_keras_rounds(group["beta_2"])
        decay = as_keras_rounds(_NADAM_DECAY)
        current, following = (beta_1 * (1 - 0.5 * decay**each) for each in (step, step + 1))
        # The product of all momenta so far is the one place where Keras rounds neither constant.
        product = group["beta_1"] ** step * float(_NADAM_PRODUCTS[:step][-1])
        for weights, grads, momenta, squares in _in_chunks(parameters, gradients, *slots.values()):
            _average(momenta, grads, beta_1)
            average_squares(squares, grads, beta_2)
            ahead = foreach.mul(momenta, following / (1 - product * following))
            foreach.add_(ahead, grads, alpha=(1 - current) / (1 - product))
            roots = foreach.mul(squares, 1 / (1 - beta_2**step))
            foreach.sqrt_(roots)
            foreach.add_(roots, group["epsilon"])
            foreach.addcdiv_(weights, ahead, roots, -group["lr"])


class Adagrad(KerasOptimizer):
    """Keras's Adagrad. The sum of squares starts above zero, and epsilon is inside its root."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, settings | {"epsilon": epsilon}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"accumulator": as_keras_rounds(group["initial_accumulator_value"])}

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        for weights, grads, squares in _in_chunks(parameters, gradients, *slots.values()):
            add_squares(squares, grads)
            factors = list(foreach.add(squares, group["epsilon"]))
            foreach.rsqrt_(factors)
            _subtract(weights, products(factors, grads), group["lr"])


class Adadelta(KerasOptimizer):
    """Keras's Adadelta."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        **common: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "epsilon": epsilon}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"accumulated_grad": 0.0, "accumulated_delta": 0.0}

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        rho = group["rho"]
        epsilon = group["epsilon"]
        for weights, grads, squares, deltas in _in_chunks(parameters, gradients, *slots.values()):
            average_squares(squares, grads, rho)
            factors = list(foreach.add(deltas, epsilon))
            foreach.div_(factors, foreach.add(squares, epsilon))
            foreach.sqrt_(factors)
            changes = products(factors, grads)
            average_squares(deltas, changes, rho)
            _subtract(weights, changes, group["lr"])


class RMSprop(KerasOptimizer):
    """Keras's RMSprop. Epsilon is inside the root, and the rate inside the momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "rho": rho, "momentum": momentum, "epsilon": epsilon}
        super().__init__(params, settings | {"centered": centered}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        names = ["velocity", "momentum"] if group["momentum"] else ["velocity"]
        if group.get("centered"):  # An older state_dict lacks the key.
            names.append("average_gradient")
        return dict.fromkeys(names, 0.0)

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        for weights, grads, *chunks in _in_chunks(parameters, gradients, *slots.values()):
            held = dict(zip(slots, chunks, strict=True))
            squares = held["velocity"]
            average_squares(squares, grads, group["rho"])
            if means := held.get("average_gradient"):
                _average(means, grads, group["rho"])
                squares = list(foreach.addcmul(squares, means, means, -1))
            factors = list(foreach.add(squares, group["epsilon"]))
            foreach.rsqrt_(factors)
            changes = products(factors, grads)
            foreach.mul_(changes, group["lr"])
            if momenta := held.get("momentum"):
                foreach.mul_(momenta, group["momentum"])
                foreach.add_(momenta, changes)
            foreach.sub_(weights, momenta or changes)
