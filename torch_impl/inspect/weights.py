"""Tensors of the neutral form, as views of a PyTorch model's parameters and buffers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Selector = Callable[[Tensor], Tensor]
"""Maps a parameter to a tensor of its shape, such as its gradient or an optimizer's slot."""


@dataclass(frozen=True)
class Weight:
    """Maps one tensor of the neutral form to the parameters or buffers that hold it."""

    tensors: tuple[Tensor, ...]
    view: Callable[[Tensor], Tensor] = torch.detach
    """A writable view with Keras's axes."""
    orders: dict[int, Tensor | None] = field(default_factory=dict)
    """For an axis of the view, the index in PyTorch of each position in Keras."""
    join: Literal["stack", "sum", "columns"] = "sum"
    """How several tensors make one: Keras stacks a GRU's two biases, and has an LSTM's sum."""
    shape: tuple[int, ...] | None = None
    """The view's values in this shape, if it has another."""

    @property
    def trained(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    @property
    def neutral_shape(self) -> tuple[int, ...]:
        """The shape of what `read` gives. Most weights need not be copied to learn it."""
        if self.join != "sum" or self.shape:
            return self.read().shape
        shape = list(self.view(self.tensors[0].detach()).shape)
        for axis, order in self.orders.items():
            shape[axis] = shape[axis] if order is None else len(order)
        return tuple(shape)

    def read(self, select: Selector | None = None) -> np.ndarray:
        """Copies the weight, or what `select` maps it to. A sum's terms share one gradient."""
        if self.join == "stack":
            value = torch.stack([select(t) if select else t for t in self.tensors]).detach()
        elif select:
            value = self.view(select(self.trained[0]).detach())
        else:
            first, *others = (self.view(tensor.detach()) for tensor in self.tensors)
            value = sum(others, first)
        value = value.reshape(self.shape) if self.shape else value
        for axis, order in self.orders.items():
            value = value if order is None else value.cpu().index_select(axis, order)
        return value.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()

    def write(self, array: np.ndarray, select: Selector | None = None) -> None:
        value = torch.from_numpy(np.require(array, requirements="W"))
        for axis, order in self.orders.items():
            value = value if order is None else value.index_select(axis, order.argsort())
        if self.join == "stack":
            shares = list(zip(self.tensors, value, strict=True))
        elif select:
            shares = [(tensor, value) for tensor in self.trained]
        else:
            first = (self.trained or self.tensors)[0]
            shares = [(t, value if t is first else torch.zeros_like(value)) for t in self.tensors]
        for tensor, share in shares:
            target = self.view((select(tensor) if select else tensor).detach())
            target.copy_(share.reshape(target.shape))

    def gradient_views(self) -> Iterator[list[Tensor]]:
        """The gradients in the groups that are one tensor in Keras, to be changed in place."""
        found: list[Any] = [each.grad for each in self.tensors if each.grad is not None]
        if found and self.join == "stack":
            yield found
        else:
            yield from ([each if each.is_sparse else self.view(each)] for each in found)

    def columns(self, blocks: int, start: int, width: int) -> "Weight":
        """The same `width` columns of each of `blocks` equal parts, such as heads."""
        end = start + width
        return replace(
            self,
            view=lambda tensor: self.view(tensor).unflatten(-1, (blocks, -1))[..., start:end],
            shape=(*self.read().shape[:-1], blocks * width),
        )

    def rows(self, inputs: slice) -> "Weight":
        """The part of a convolution's kernel that reads these input channels."""
        return replace(self, view=lambda tensor: self.view(tensor)[..., inputs, :])

    def reshaped(self, shape: tuple[int, ...]) -> "Weight":
        """For a kernel, with its axes but the last regrouped."""
        return replace(self, shape=shape, orders={-2: self.orders.get(0), -1: self.orders.get(-1)})

    def permuted(self, axes: Sequence[int]) -> "Weight":
        """For a weight whose view is in its shape."""
        orders = {axes.index(axis % len(axes)): order for axis, order in self.orders.items()}
        return replace(self, view=lambda tensor: self.view(tensor).permute(*axes), orders=orders)


@dataclass(frozen=True)
class JoinedWeight(Weight):
    """Weights side by side along their last axis."""

    parts: tuple[Weight, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Weight]) -> Weight:
        tensors = tuple(dict.fromkeys(tensor for part in parts for tensor in part.tensors))
        return cls(tensors, join="columns", parts=tuple(parts)) if len(parts) > 1 else parts[0]

    def read(self, select: Selector | None = None) -> np.ndarray:
        return np.concatenate([part.read(select) for part in self.parts], axis=-1)

    def write(self, array: np.ndarray, select: Selector | None = None) -> None:
        ends = np.cumsum([part.read().shape[-1] for part in self.parts])
        for part, columns in zip(self.parts, np.split(array, ends[:-1], axis=-1), strict=True):
            part.write(np.ascontiguousarray(columns), select)

    def gradient_views(self) -> Iterator[list[Tensor]]:
        views = [view for part in self.parts for group in part.gradient_views() for view in group]
        yield from [views] if views else []


Weights = dict[str, Weight]
