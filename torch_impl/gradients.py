"""Sparse gradients, and gradient hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_impl.compat import gradient_hooks, sparse_indices, sparse_values
from twinrun.shared.model.gradients import SparseRows


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def to_rows(gradient: Tensor) -> SparseRows:
    indices, values = sparse_indices(gradient)[0], sparse_values(gradient)
    return SparseRows(indices.cpu().numpy(), values.cpu().numpy())


def from_rows(rows: list[SparseRows], like: Tensor) -> Tensor:
    """Joins rows into one uncoalesced gradient, as `nn.Embedding(sparse=True)` leaves it."""
    indices = torch.cat([torch.tensor(each.indices) for each in rows])
    values = torch.cat([torch.tensor(each.values) for each in rows]).reshape(-1, *like.shape[1:])
    return torch.sparse_coo_tensor(
        indices[None], values, like.shape, device=like.device, check_invariants=False
    )


def gathered(gradient: Tensor, gather: Callable[[Any], list[Any]]) -> Tensor:
    """Sums a sparse gradient over the workers, without merging repeated rows."""
    return from_rows(gather(to_rows(gradient)), gradient)


def carry_over(parameter: Tensor) -> None:
    """Puts a sparse gradient in front of the next pass's. Autograd's own sum would merge rows."""
    held = to_rows(gradient_of(parameter))
    parameter.grad = None

    def joined(gradient: Tensor) -> Tensor:
        handle.remove()
        return from_rows([held, to_rows(gradient)], parameter)

    handle = parameter.register_hook(joined)


class GradientHooks:
    """Finds the parameters' gradient hooks. With `defer` it removes them, for `apply` to call."""

    def __init__(self, parameters: list[Tensor], *, defer: bool) -> None:
        hooked = [parameter for parameter in parameters if any(gradient_hooks(parameter))]
        self.found = bool(hooked)
        self.deferred = {
            parameter: [[each.pop(key) for key in list(each)] for each in gradient_hooks(parameter)]
            for parameter in (hooked if defer else ())
        }

    def apply(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        before, after = self.deferred.get(parameter, ([], []))
        for hook in before:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        original = parameter.grad
        parameter.grad = gradient
        for hook in after:
            hook(parameter)
        gradient = gradient_of(parameter)
        parameter.grad = original
        return gradient
