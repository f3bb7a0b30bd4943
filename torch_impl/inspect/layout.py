"""Where each value of a PyTorch tensor would stand in Keras.

While a model is traced, every tensor has a second one of its shape that holds sort keys: sorted
by key, the values are in Keras's order. Whatever only moves values moves the keys too. That is how
a flatten in C, H, W order, or a sequence-first LSTM, is matched with its Keras original.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


def keys_for(shape: Sequence[int], axes: Sequence[int] | None = None) -> Tensor:
    """The sort keys of a tensor whose `axes`, outermost first, are in Keras's order."""
    axes = list(range(len(shape)) if axes is None else axes)
    counted = torch.arange(math.prod(shape)).reshape([shape[axis] for axis in axes])
    return counted.permute(_inverse(axes))


def channels_first(shape: Sequence[int]) -> Tensor:
    return keys_for(shape, [0, *range(2, len(shape)), 1])


def axes_of(keys: Tensor) -> list[int]:
    """The axes in Keras's order, outermost first. An axis of length 1 counts as innermost."""

    def stride(axis: int) -> int:
        line = keys.movedim(axis, -1).reshape(-1, keys.shape[axis])[0]
        return abs(int(line[-1] - line[0])) // max(len(line) - 1, 1)

    return sorted(range(keys.ndim), key=stride, reverse=True)


def reshapes_by_axes(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one shape is the other with some neighbouring axes merged, or outer ones left out."""
    ends, other_ends = ({1, *accumulate(each[::-1], operator.mul)} for each in (shape, other))
    return ends <= other_ends or other_ends <= ends


def ranks(keys: Tensor) -> Tensor:
    return keys.flatten().argsort(stable=True).argsort().reshape(keys.shape)


def with_features(keys: Tensor, features: int) -> Tensor:
    """The keys after a new last axis is added."""
    return ranks(keys)[..., None] * features + torch.arange(features)


def stacked(part: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The keys of tensors like `part`, stacked. Keras has time steps right behind the samples."""
    axis %= len(shape)
    if axis and torch.equal(ranks(part), keys_for(part.shape)):
        return keys_for(shape)
    axes = [each + (each >= axis) for each in axes_of(part)]
    axes.insert(part.ndim if axis == part.ndim else 1, axis)
    return keys_for(shape, axes)


def patches(shape: Sequence[int], channels: int) -> Tensor:
    """The keys of what `F.unfold` gives. A patch of Keras's has its channels last."""
    samples, values, count = shape
    return keys_for((samples, channels, values // channels, count), (0, 3, 2, 1)).reshape(*shape)


def feature_order(keys: Tensor, features: int) -> Tensor | None:
    """For each of Keras's features, which of the last `features` values it is; None if in order."""
    order = keys.reshape(-1, features)[0].argsort(stable=True)
    return None if torch.equal(order, torch.arange(features)) else order


@dataclass(frozen=True)
class Permutation:
    """Reorders a tensor to Keras's layout and back, for any batch size."""

    axes: list[int]
    order: Tensor | None = None
    """The order of a sample's values, where permuting the axes is not enough."""

    @classmethod
    def of(cls, keys: Tensor, samples: int) -> "Permutation":
        axes = axes_of(keys)
        in_order = ranks(keys).permute(axes).flatten()
        if torch.equal(in_order, torch.arange(keys.numel())) or keys.numel() % samples:
            return cls(axes)
        return cls(axes, in_order.reshape(samples, -1)[0].argsort())

    @property
    def is_identity(self) -> bool:
        return self.order is None and self.axes == sorted(self.axes)

    def equals(self, other: "Permutation") -> bool:
        orders = [None if each.order is None else each.order.tolist() for each in (self, other)]
        return self.axes == other.axes and orders[0] == orders[1]

    def on(self, device: torch.device) -> "Permutation":
        return self if self.order is None else Permutation(self.axes, self.order.to(device))

    def permuted(self, tensor: Tensor) -> Tensor:
        """The values in Keras's order, in some shape. Gradients flow through it."""
        moved = tensor.permute(self.axes)
        return moved if self.order is None else moved.reshape(-1, len(self.order))[:, self.order]

    def to_keras(self, tensor: Tensor) -> Tensor:
        """Returns a flat copy in Keras's order, on the CPU."""
        moved = self.permuted(tensor.detach().cpu())
        return moved.clone(memory_format=torch.contiguous_format).flatten()

    def from_keras(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Turns a row for each sample, in Keras's order, into a tensor of PyTorch's `shape`."""
        if self.order is not None:
            rows = rows.reshape(-1, len(self.order))
            rows = torch.empty_like(rows).index_copy_(1, self.order.to(rows.device), rows)
        return rows.reshape([shape[axis] for axis in self.axes]).permute(_inverse(self.axes))


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)
