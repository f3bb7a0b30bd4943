"""Optimizers with Keras's formulas, arguments and defaults. Public: use them in a port.

Each also takes Keras's common arguments: `weight_decay`, which is decoupled, and one of
`clipnorm` (each tensor by itself), `global_clipnorm` and `clipvalue`. `l2` stands for a Keras
L2 regularizer on a group's tensors.

With `nn.Embedding(sparse=True)` they treat a table as Keras's `fit` does: each occurrence of a
token is squared and clipped by itself. Look a table up once in a step, on all its tokens joined.
When autograd adds the gradients of two lookups, it merges some occurrences for good.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torch_impl._sparse import average_squares, products, sparse_apart, summed, values_to_clip

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "RMSprop"]

Group = dict[str, Any]
Tensors = list[Tensor]
_CHUNK_VALUES = 2**16
"""For each thread. The few tensors of an update then stay in its core's cache."""


def as_it_lies(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor, in the order of its memory. Channels-last has one too."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _as_keras_rounds(constant: float) -> float:
    """Keras passes some constants through float32, even in a float64 model."""
    return float(np.float32(constant))


class KerasOptimizer(Optimizer):
    # PyTorch wraps this to hide it from its compiler, whose import takes as long as PyTorch's own.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)

    def __init__(
        self,
        params: ParamsT,
        settings: Group,
        weight_decay: float = 0.0,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        clipvalue: float | None = None,
        l2: float = 0.0,
    ) -> None:
        clips = {"clipnorm": clipnorm, "global_clipnorm": global_clipnorm, "clipvalue": clipvalue}
        if sum(value is not None for value in clips.values()) > 1:
            raise ValueError("Set only one of clipnorm, global_clipnorm and clipvalue.")
        super().__init__(params, {**settings, "weight_decay": weight_decay, "l2": l2, **clips})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            groups = [
                (group, parameters)
                for group in self.param_groups
                if (parameters := [each for each in group["params"] if each.grad is not None])
            ]
            for group, parameters in groups:
                if group["l2"]:
                    for parameter in parameters:  # The penalty's gradient is dense, so the sum is.
                        parameter.grad = summed(parameter.grad, parameter)
                    torch._foreach_add_(_gradients(parameters), parameters, alpha=2 * group["l2"])
            if (limit := self.defaults["global_clipnorm"]) and groups:
                _limit_norm([each.grad for _, parameters in groups for each in parameters], limit)
            for group, parameters in groups:
                self._step_group(group, parameters)
        return loss

    def _clipped_together(self, parameters: Tensors) -> Iterator[Tensors]:
        """The gradients that `clipnorm` takes for one tensor."""
        return ([gradient] for gradient in _gradients(parameters))

    def _step_group(self, group: Group, parameters: Tensors) -> None:
        gradients = _gradients(parameters)
        for together in self._clipped_together(parameters) if group["clipnorm"] else ():
            _limit_norm(together, group["clipnorm"])
        for gradient in gradients if group["clipvalue"] else ():
            values_to_clip(gradient).clamp_(-group["clipvalue"], group["clipvalue"])
        if self.defaults["global_clipnorm"]:
            # Of Keras's three clips this one makes a sparse gradient dense, even within the limit.
            gradients = list(map(summed, gradients, parameters))
        if decay := group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * _as_keras_rounds(decay))
        self._update(group, parameters, gradients)

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        raise NotImplementedError

    def _slots(self, parameters: Tensors, name: str) -> Tensors:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


def _gradients(parameters: Tensors) -> Tensors:
    """Dense ones are laid out as their parameters are, since updates walk memory as it lies."""
    found = []
    for parameter in parameters:
        gradient: Any = parameter.grad
        if not gradient.is_sparse and gradient.stride() != parameter.stride():
            gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
        found.append(gradient)
    return found


def _in_chunks(*lists: Tensors) -> Iterator[tuple[Tensors, ...]]:
    """On the CPU a formula of many operations is limited by memory, so it goes chunk by chunk."""
    size, small = _CHUNK_VALUES * torch.get_num_threads(), []
    for tensors in zip(*lists, strict=True):
        first = tensors[0]
        if first.is_cpu and first.numel() > size and _lie_alike(tensors):
            for chunks in zip(*(as_it_lies(tensor).split(size) for tensor in tensors), strict=True):
                yield tuple([chunk] for chunk in chunks)
        else:
            small.append(tensors)
    if small:
        yield from sparse_apart(*map(list, zip(*small, strict=True)))


def _lie_alike(tensors: tuple[Tensor, ...]) -> bool:
    return all(not each.is_sparse and each.stride() == tensors[0].stride() for each in tensors)


def _average(averages: Tensors, gradients: Tensors, rho: float) -> None:
    torch._foreach_mul_(averages, rho)
    torch._foreach_add_(averages, gradients, alpha=1 - rho)


def _limit_norm(gradients: list[Tensor], limit: float) -> None:
    values = [values_to_clip(gradient) for gradient in gradients]
    norm = torch.nn.utils.get_total_norm(values)
    for each in values:
        each.mul_(limit / norm.clamp(min=limit))


class SGD(KerasOptimizer):
    """The rate is inside the velocity, so a new rate leaves past gradients' weight as it was."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "nesterov": nesterov}, **common)

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        rate, momentum = group["lr"], _as_keras_rounds(group["momentum"])
        if momentum:
            velocities = self._slots(parameters, "momentum")
            torch._foreach_mul_(velocities, momentum)
            torch._foreach_sub_(velocities, gradients, alpha=rate)
            torch._foreach_add_(parameters, velocities, alpha=momentum if group["nesterov"] else 1)
        if group["nesterov"] or not momentum:
            torch._foreach_sub_(parameters, gradients, alpha=rate)


class Adam(KerasOptimizer):
    """Epsilon is added before the bias correction."""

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

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        step = 1 + max(self.state[parameter].get("step", 0) for parameter in parameters)
        for parameter in parameters:
            self.state[parameter]["step"] = step
        correction = math.sqrt(1 - _as_keras_rounds(group["beta_2"]) ** step)
        correction /= 1 - _as_keras_rounds(group["beta_1"]) ** step
        names = ["momentum", "velocity"]
        if group.get("amsgrad"):  # An older state_dict lacks the key.
            names.append("max_velocity")
        slots = (self._slots(parameters, name) for name in names)
        for weights, grads, *held in sparse_apart(parameters, gradients, *slots):
            update = _sparse_adam if grads[0].is_sparse else _fused_adam
            update(group, group["lr"] * correction, weights, grads, *held)


def _fused_adam(
    group: Group,
    rate: float,
    weights: Tensors,
    gradients: Tensors,
    momenta: Tensors,
    velocities: Tensors,
    max_velocities: Tensors | None = None,
) -> None:
    # At an endless step count PyTorch's own bias correction is 1, which leaves room for ours.
    endless = torch.full((), 1e30, dtype=torch.float32, device=weights[0].device)
    torch._fused_adam_(
        weights,
        gradients,
        momenta,
        velocities,
        max_velocities or [],
        [endless] * len(weights),
        lr=rate,
        beta1=group["beta_1"],
        beta2=group["beta_2"],
        weight_decay=0.0,
        eps=group["epsilon"],
        amsgrad=bool(max_velocities),
        maximize=False,
    )


def _sparse_adam(
    group: Group,
    rate: float,
    weights: Tensors,
    gradients: Tensors,
    momenta: Tensors,
    velocities: Tensors,
    max_velocities: Tensors | None = None,
) -> None:
    """The fused kernel's formula. That kernel could only square a token's summed gradient."""
    _average(momenta, gradients, group["beta_1"])
    average_squares(velocities, gradients, group["beta_2"])
    if max_velocities:
        torch._foreach_maximum_(max_velocities, velocities)
    roots = torch._foreach_sqrt(max_velocities or velocities)
    torch._foreach_add_(roots, group["epsilon"])
    torch._foreach_addcdiv_(weights, momenta, roots, -rate)


class AdamW(Adam):
    def __init__(
        self, params: ParamsT, lr: float = 0.001, weight_decay: float = 0.004, **settings: Any
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, **settings)


class Adadelta(KerasOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        **common: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "epsilon": epsilon}, **common)

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        rho, epsilon = group["rho"], group["epsilon"]
        slots = (self._slots(parameters, f"accumulated_{name}") for name in ("grad", "delta"))
        for weights, grads, squares, deltas in _in_chunks(parameters, gradients, *slots):
            average_squares(squares, grads, rho)
            factors = list(torch._foreach_add(deltas, epsilon))
            torch._foreach_div_(factors, torch._foreach_add(squares, epsilon))
            torch._foreach_sqrt_(factors)
            changes = products(factors, grads)
            average_squares(deltas, changes, rho)
            torch._foreach_sub_(weights, changes, alpha=group["lr"])


class RMSprop(KerasOptimizer):
    """Epsilon is inside the root, and the rate inside the momentum."""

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

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        names = ["velocity", "momentum"] if group["momentum"] else ["velocity"]
        if group.get("centered"):  # An older state_dict lacks the key.
            names.append("average_gradient")
        slots = (self._slots(parameters, name) for name in names)
        for weights, grads, *chunks in _in_chunks(parameters, gradients, *slots):
            held = dict(zip(names, chunks, strict=True))
            squares = held["velocity"]
            average_squares(squares, grads, group["rho"])
            if means := held.get("average_gradient"):
                _average(means, grads, group["rho"])
                squares = list(torch._foreach_addcmul(squares, means, means, -1))
            factors = list(torch._foreach_add(squares, group["epsilon"]))
            torch._foreach_rsqrt_(factors)
            changes = products(factors, grads)
            torch._foreach_mul_(changes, group["lr"])
            if momenta := held.get("momentum"):
                torch._foreach_mul_(momenta, group["momentum"])
                torch._foreach_add_(momenta, changes)
            torch._foreach_sub_(weights, momenta or changes)
