"""Gives a model the dropout masks that both frameworks share, at each functional call."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_impl.inspect.layout import Permutation
from twinrun.shared.errors import InputError

_BY_VALUE = (functional.dropout, torch.dropout, torch.dropout_)
_BY_CHANNEL = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
"""The positional arguments of `scaled_dot_product_attention`."""


@dataclass(frozen=True)
class DropoutCall:
    """The arguments of a call of one of PyTorch's dropout functions."""

    inputs: Tensor
    rate: float
    drawn_axes: int
    """How many of the leading axes have a draw for each position."""
    in_place: bool

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> "DropoutCall | None":
        """Parses a call. Returns None unless it drops something."""
        if function not in _BY_VALUE + _BY_CHANNEL:
            return None
        given = dict(zip(("input", "p", "train"), arguments, strict=False)) | keywords
        if not given["p"] or not given.get("training", given.get("train")):
            return None
        in_place = given.get("inplace", function is torch.dropout_)
        axes = _drawn_axes(function, given["input"].ndim)
        return cls(given["input"], float(given["p"]), axes, in_place)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        shape = tuple(self.inputs.shape)
        return shape[: self.drawn_axes] + (1,) * (len(shape) - self.drawn_axes)


def _drawn_axes(function: Callable[..., Any], rank: int) -> int:
    """Counts the axes drawn. Given too few, `dropout1d` and `dropout3d` drop whole samples."""
    if function in _BY_VALUE:
        return rank
    unbatched = {functional.dropout1d: rank < 3, functional.dropout3d: rank < 5}
    return 1 if unbatched.get(function) else min(rank, 2)


def attention_rate(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> float:
    if function is not functional.scaled_dot_product_attention:
        return 0.0
    return float((dict(zip(_ATTENTION, arguments, strict=False)) | keywords).get("dropout_p", 0))


class UnfusedAttention(TorchFunctionMode):
    """Takes the dropout out of `scaled_dot_product_attention`, so that it can get a shared mask."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (rate := attention_rate(func, args, kwargs)):
            return func(*args, **kwargs)
        given = dict(zip(_ATTENTION, args, strict=False)) | kwargs | {"dropout_p": 0.0}
        value = given["value"]
        identity = torch.eye(value.shape[-2], dtype=value.dtype, device=value.device)
        # A product's axes are in their plain order, whatever the order of the query's.
        weights = func(**given | {"value": identity.expand(*value.shape[:-2], -1, -1)}) @ identity
        if given.get("enable_gqa"):
            value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
        return func(**given) + (functional.dropout(weights, rate) - weights) @ value


class SharedDropout(TorchFunctionMode):
    """Replaces each call of dropout with the next of the given masks."""

    def __init__(self, masks: Iterable[tuple[Tensor, Permutation]]) -> None:
        super().__init__()
        self._pending = list(masks)

    def remaining(self) -> "SharedDropout":
        return SharedDropout(self._pending)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (call := DropoutCall.of(func, args, kwargs)):
            return func(*args, **kwargs)
        if not self._pending:
            raise InputError(
                "The PyTorch model calls dropout more often for some batches than for others, "
                "so its masks cannot be shared. Train it with dropout=native."
            )
        mask, permutation = self._pending.pop(0)
        if not mask.numel():
            return call.inputs
        keep = permutation.from_keras(mask, call.mask_shape)
        factor = keep.to(call.inputs.dtype).mul_(1 / (1 - call.rate))
        return call.inputs.mul_(factor) if call.in_place else call.inputs * factor
