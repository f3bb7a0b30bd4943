"""Gradients that are not plain tensors from `backward`: sparse ones, and those with hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from twinrun.shared.model.gradients import SparseRows


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def to_rows(gradient: Tensor) -> SparseRows:
    return SparseRows(gradient._indices()[0].cpu().numpy(), gradient._values().cpu().numpy())


def from_rows(rows: list[SparseRows], like: Tensor) -> Tensor:
    """All the rows in one uncoalesced gradient, as `nn.Embedding(sparse=True)` leaves it."""
    indices = torch.cat([torch.tensor(each.indices) for each in rows])
    values = torch.cat([torch.tensor(each.values) for each in rows]).reshape(-1, *like.shape[1:])
    return torch.sparse_coo_tensor(
        indices[None], values, like.shape, device=like.device, check_invariants=False
    )


def gathered(gradient: Tensor, gather: Callable[[Any], list[Any]]) -> Tensor:
    """The sum over the workers of a sparse gradient, with each occurrence kept apart."""
    return from_rows(gather(to_rows(gradient)), gradient)


def carry_over(parameter: Tensor) -> None:
    """Puts a sparse gradient in front of the next pass's. Autograd's own sum would merge rows."""
    held, parameter.grad = to_rows(gradient_of(parameter)), None

    def joined(gradient: Tensor) -> Tensor:
        handle.remove()
        return from_rows([held, to_rows(gradient)], parameter)

    handle = parameter.register_hook(joined)


class Hooks:
    """The parameters' gradient hooks. With `take`, they are taken off, and applied on request."""

    def __init__(self, parameters: list[Tensor], *, take: bool) -> None:
        self.found = False
        self._taken: dict[Tensor, tuple[list[Any], list[Any]]] = {}
        for parameter in parameters:
            before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
            self.found |= bool(before or after)
            if take and (before or after):
                self._taken[parameter] = _emptied(before), _emptied(after)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._taken

    def apply(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        before, after = self._taken.get(parameter, ([], []))
        for hook in before:
            gradient = gradient if (changed := hook(gradient)) is None else changed
        held, parameter.grad = parameter.grad, gradient
        for hook in after:
            hook(parameter)
        gradient, parameter.grad = gradient_of(parameter), held
        return gradient


def _emptied(hooks: dict[int, Any] | None) -> list[Any]:
    return [hooks.pop(key) for key in list(hooks)] if hooks else []
