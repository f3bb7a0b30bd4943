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

from torch_impl.compat import foreach, fused_adam_
from torch_impl.sparse import average_squares, products, split_by_sparsity, to_dense, values_to_clip

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "RMSprop"]

Group = dict[str, Any]
Tensors = list[Tensor]
_CHUNK_VALUES = 2**16
"""The values that each thread updates at a time, few enough to stay in its core's cache."""


def flat_view(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor, in the order of its memory. Channels-last has one too."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _as_keras_rounds(constant: float) -> float:
    """Keras passes some constants through float32, even in a float64 model."""
    return float(np.float32(constant))


class KerasOptimizer(Optimizer):
    """Applies Keras's common arguments, then the formula in a subclass's `_update`."""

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
                        parameter.grad = to_dense(parameter.grad, parameter)
                    foreach.add_(_gradients(parameters), parameters, alpha=2 * group["l2"])
            if (limit := self.defaults["global_clipnorm"]) and groups:
                _limit_norm([each.grad for _, parameters in groups for each in parameters], limit)
            for group, parameters in groups:
                self._step_group(group, parameters)
        return loss

    def clipped_together(self, parameters: Tensors) -> Iterator[Tensors]:
        """Yields the groups of gradients that `clipnorm` treats as one tensor."""
        return ([gradient] for gradient in _gradients(parameters))

    def _step_group(self, group: Group, parameters: Tensors) -> None:
        gradients = _gradients(parameters)
        for together in self.clipped_together(parameters) if group["clipnorm"] else ():
            _limit_norm(together, group["clipnorm"])
        for gradient in gradients if group["clipvalue"] else ():
            values_to_clip(gradient).clamp_(-group["clipvalue"], group["clipvalue"])
        if self.defaults["global_clipnorm"]:
            # Of Keras's three clips this one makes a sparse gradient dense, even within the limit.
            gradients = list(map(to_dense, gradients, parameters))
        if decay := group["weight_decay"]:
            foreach.mul_(parameters, 1 - group["lr"] * _as_keras_rounds(decay))
        self._update(group, parameters, gradients)

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        raise NotImplementedError

    def _slots(self, parameters: Tensors, name: str) -> Tensors:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


def _gradients(parameters: Tensors) -> Tensors:
    """Returns the gradients, dense ones with their parameters' strides, as the kernels need."""
    found = []
    for parameter in parameters:
        gradient: Any = parameter.grad
        if not gradient.is_sparse and gradient.stride() != parameter.stride():
            gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
        found.append(gradient)
    return found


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


def _limit_norm(gradients: list[Tensor], limit: float) -> None:
    values = [values_to_clip(gradient) for gradient in gradients]
    norm = torch.nn.utils.get_total_norm(values)
    for each in values:
        each.mul_(limit / norm.clamp(min=limit))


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

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        rate = group["lr"]
        momentum = _as_keras_rounds(group["momentum"])
        if momentum:
            velocities = self._slots(parameters, "momentum")
            foreach.mul_(velocities, momentum)
            foreach.sub_(velocities, gradients, alpha=rate)
            foreach.add_(parameters, velocities, alpha=momentum if group["nesterov"] else 1)
        if group["nesterov"] or not momentum:
            foreach.sub_(parameters, gradients, alpha=rate)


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
        for lists in split_by_sparsity(parameters, gradients, *slots):
            _adam(group, group["lr"] * correction, *lists)


def _adam(group: Group, rate: float, *lists: Tensors) -> None:
    weights, gradients, momenta, velocities, *amsgrad = lists
    max_velocities = amsgrad[0] if amsgrad else []
    if gradients[0].is_sparse:  # The fused kernel could only square a token's summed gradient.
        _average(momenta, gradients, group["beta_1"])
        average_squares(velocities, gradients, group["beta_2"])
        if amsgrad:
            foreach.maximum_(max_velocities, velocities)
        roots = foreach.sqrt(max_velocities or velocities)
        foreach.add_(roots, group["epsilon"])
        foreach.addcdiv_(weights, momenta, roots, -rate)
        return
    # At a huge step count the kernel's bias correction is 1. Keras's is in `rate` already.
    steps = [torch.full((), 1e30, dtype=torch.float32, device=weights[0].device)] * len(weights)
    fused_adam_(
        *(weights, gradients, momenta, velocities, max_velocities, steps),
        lr=rate,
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

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors) -> None:
        rho = group["rho"]
        epsilon = group["epsilon"]
        slots = (self._slots(parameters, f"accumulated_{name}") for name in ("grad", "delta"))
        for weights, grads, squares, deltas in _in_chunks(parameters, gradients, *slots):
            average_squares(squares, grads, rho)
            factors = list(foreach.add(deltas, epsilon))
            foreach.div_(factors, foreach.add(squares, epsilon))
            foreach.sqrt_(factors)
            changes = products(factors, grads)
            average_squares(deltas, changes, rho)
            foreach.sub_(weights, changes, alpha=group["lr"])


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
                squares = list(foreach.addcmul(squares, means, means, -1))
            factors = list(foreach.add(squares, group["epsilon"]))
            foreach.rsqrt_(factors)
            changes = products(factors, grads)
            foreach.mul_(changes, group["lr"])
            if momenta := held.get("momentum"):
                foreach.mul_(momenta, group["momentum"])
                foreach.add_(momenta, changes)
            foreach.sub_(weights, momenta or changes)
