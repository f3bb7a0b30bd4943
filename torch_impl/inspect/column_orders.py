"""The orders that a layer's features may have in Keras, judged by what the port does with them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_impl.inspect.choices import reorderings

_RESHAPES = ("view", "reshape", "unflatten", "view_as", "reshape_as")
_CUTS = ("chunk", "split", "tensor_split")
_MAX_BLOCKS = 4


def column_orders(
    operation: str, source: Sequence[int], results: Sequence[Sequence[int]], features: int
) -> list[tuple[int, ...]]:
    """For an operation on a layer's output, given by its shapes. Each order holds the index in
    PyTorch of each of Keras's features."""
    columns = torch.arange(features)
    first = results[0]
    orders: list[Tensor] = []
    if operation in _RESHAPES and len(source) == 2 < len(first):
        if math.prod(first[1:]) == features:  # Keras reshapes to H, W, C.
            orders = [columns.reshape(first[1], -1).T]
    elif operation == "pixel_shuffle" and source[1] == features:
        orders = [columns.reshape(first[1], -1).T]  # `depth_to_space` has the channels innermost.
    elif operation in _CUTS and len(set(results)) == 1 and 1 < len(results) <= _MAX_BLOCKS:
        cut = [whole for whole, part in zip(source, first, strict=True) if whole != part]
        blocks = columns.chunk(len(results))  # Such as a cell's gates.
        orders = list(map(torch.cat, reorderings(blocks))) if cut == [features] else []
    return [tuple(each.flatten().tolist()) for each in orders if not each.flatten().equal(columns)]
