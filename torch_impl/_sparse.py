"""Arithmetic on gradients that may be sparse, done as Keras does it on `IndexedSlices`.

A sparse gradient has a row for each occurrence of a token. Adding it to a dense tensor sums the
rows of a token. Everything else here keeps them apart, where PyTorch's own operations coalesce.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def sparse_apart(
    parameters: list[Tensor], gradients: list[Tensor], *slots: list[Tensor]
) -> Iterator[tuple[list[Tensor], ...]]:
    """The same lists in up to two parts: where the gradients are dense, and where sparse."""
    lists = parameters, gradients, *slots
    sparse = [gradient.is_sparse for gradient in gradients]
    if not any(sparse):
        yield lists
        return
    for wanted in set(sparse):
        yield tuple([t for t, s in zip(each, sparse, strict=True) if s == wanted] for each in lists)


def summed(gradient: Tensor, parameter: Tensor) -> Tensor:
    """The gradient as a dense tensor. One that is made here is laid out as the parameter is."""
    return torch.zeros_like(parameter).add_(gradient) if gradient.is_sparse else gradient


def values_to_clip(gradient: Tensor) -> Tensor:
    """The gradient's values, row by row if it is sparse, to be changed in place."""
    if not gradient.is_sparse:
        return gradient
    # Tables whose outputs are added share their values, which would then be clipped twice.
    gradient.data = gradient.clone()
    return gradient._values()


def average_squares(averages: list[Tensor], gradients: list[Tensor], rho: float) -> None:
    """Updates moving averages of squares. The gradients are all dense or all sparse."""
    torch._foreach_mul_(averages, rho)
    if gradients[0].is_sparse:
        squares = [_with_values(each, each._values().square()) for each in gradients]
        torch._foreach_add_(averages, squares, alpha=1 - rho)
    else:
        torch._foreach_addcmul_(averages, gradients, gradients, 1 - rho)


def products(factors: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
    """Dense factors times gradients, all dense or all sparse. It may overwrite the factors."""
    if gradients[0].is_sparse:
        return [
            _with_values(gradient, factor[tuple(gradient._indices())] * gradient._values())
            for factor, gradient in zip(factors, gradients, strict=True)
        ]
    torch._foreach_mul_(factors, gradients)
    return factors


def _with_values(gradient: Tensor, values: Tensor) -> Tensor:
    indices = gradient._indices()
    return torch.sparse_coo_tensor(indices, values, gradient.shape, check_invariants=False)
