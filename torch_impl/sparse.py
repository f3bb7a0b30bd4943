"""Arithmetic on gradients that may be sparse, done as Keras does it on `IndexedSlices`.

A sparse gradient has a row for each occurrence of a token. Adding it to a dense tensor sums the
rows of a token. Everything else here keeps them apart, where PyTorch's own operations coalesce.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_impl.compat import foreach, sparse_indices, sparse_values


def split_by_sparsity(
    parameters: list[Tensor], gradients: list[Tensor], *slots: list[Tensor]
) -> Iterator[tuple[list[Tensor], ...]]:
    """Yields the lists in up to two parts: those with dense gradients, and those with sparse."""
    lists = parameters, gradients, *slots
    sparse = [gradient.is_sparse for gradient in gradients]
    for wanted in set(sparse):
        yield tuple([t for t, s in zip(each, sparse, strict=True) if s == wanted] for each in lists)


def to_dense(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Sums a sparse gradient's rows into a dense tensor with the parameter's strides."""
    return torch.zeros_like(parameter).add_(gradient) if gradient.is_sparse else gradient


def values_to_clip(gradient: Tensor) -> Tensor:
    """The gradient's values, row by row if it is sparse, to be changed in place."""
    if not gradient.is_sparse:
        return gradient
    # Tables whose outputs are added share their values, which would then be clipped twice.
    gradient.data = gradient.clone()
    return sparse_values(gradient)


def average_squares(averages: list[Tensor], gradients: list[Tensor], rho: float) -> None:
    """Updates moving averages of squares. The gradients are all dense or all sparse."""
    foreach.mul_(averages, rho)
    add_squares(averages, gradients, 1 - rho)


def add_squares(sums: list[Tensor], gradients: list[Tensor], factor: float = 1.0) -> None:
    """Adds the squares of gradients that are all dense or all sparse."""
    if gradients[0].is_sparse:
        squares = [_with_values(each, sparse_values(each).square()) for each in gradients]
        foreach.add_(sums, squares, alpha=factor)
    else:
        foreach.addcmul_(sums, gradients, gradients, factor)


def magnitudes(gradients: list[Tensor], parameters: list[Tensor]) -> list[Tensor]:
    """Dense absolute values of gradients that are all dense or all sparse."""
    if not gradients[0].is_sparse:
        return list(foreach.abs(gradients))
    rows = (_with_values(each, sparse_values(each).abs()) for each in gradients)
    return list(map(to_dense, rows, parameters))


def products(factors: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
    """Dense factors times gradients, all dense or all sparse. It may overwrite the factors."""
    if gradients[0].is_sparse:
        return [
            _with_values(
                gradient, factor[tuple(sparse_indices(gradient))] * sparse_values(gradient)
            )
            for factor, gradient in zip(factors, gradients, strict=True)
        ]
    foreach.mul_(factors, gradients)
    return factors


def _with_values(gradient: Tensor, values: Tensor) -> Tensor:
    indices = sparse_indices(gradient)
    return torch.sparse_coo_tensor(indices, values, gradient.shape, check_invariants=False)
