"""Reads gradients, and moves sparse ones between passes and workers with a row for each token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_impl.compat import sparse_indices, sparse_values
from twinrun.shared.model.gradients import SparseRows


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def gradients_by_backward(total: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradients of `total.backward()`, and puts each `.grad` back as it was."""
    held = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    total.backward()
    gradients = [gradient_of(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, held, strict=True):
        parameter.grad = gradient
    return gradients


def to_rows(gradient: Tensor) -> SparseRows:
    indices = sparse_indices(gradient)[0].cpu().numpy()
    return SparseRows(indices, sparse_values(gradient).cpu().numpy())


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


def defer_sparse_gradient(parameter: Tensor) -> None:
    """Puts a sparse gradient in front of the next pass's. Autograd's own sum would merge rows."""
    held = to_rows(gradient_of(parameter))
    parameter.grad = None

    def joined(gradient: Tensor) -> Tensor:
        handle.remove()
        return from_rows([held, to_rows(gradient)], parameter)

    handle = parameter.register_hook(joined)
