"""Gives a PyTorch model our dropout masks, at the functional call that every dropout makes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shared.errors import InputError
from torch_impl.arrangement import Arrangement

_BY_VALUE = (functional.dropout, torch.dropout, torch.dropout_)
_BY_CHANNEL = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
_ATTENTION_RATE = 4
"""The position of `dropout_p` among the arguments of `scaled_dot_product_attention`."""


@dataclass(frozen=True)
class DropoutCall:
    inputs: Tensor
    rate: float
    by_channel: bool
    in_place: bool

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> "DropoutCall | None":
        """None unless the call drops something."""
        if function not in _BY_VALUE + _BY_CHANNEL:
            return None
        given = dict(zip(("input", "p", "train"), arguments, strict=False)) | keywords
        if not given["p"] or not given.get("training", given.get("train")):
            return None
        in_place = given.get("inplace", function is torch.dropout_)
        return cls(given["input"], float(given["p"]), function in _BY_CHANNEL, in_place)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        shape = tuple(self.inputs.shape)
        return shape[:2] + (1,) * (len(shape) - 2) if self.by_channel else shape


def attention_rate(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> float:
    if function is not functional.scaled_dot_product_attention:
        return 0.0
    positional = arguments[_ATTENTION_RATE : _ATTENTION_RATE + 1]
    return float(keywords.get("dropout_p", sum(positional)))


class Masks(TorchFunctionMode):
    def __init__(
        self, masks: list[Tensor], arrangements: list[Arrangement], fused_off: bool
    ) -> None:
        super().__init__()
        self._masks, self._arrangements, self._fused_off = masks, arrangements, fused_off
        self._used = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._fused_off and attention_rate(func, args, kwargs):
            if "dropout_p" in kwargs:
                return func(*args, **kwargs | {"dropout_p": 0.0})
            return func(*args[:_ATTENTION_RATE], 0.0, *args[_ATTENTION_RATE + 1 :], **kwargs)
        if not self._masks or not (call := DropoutCall.of(func, args, kwargs)):
            return func(*args, **kwargs)
        if self._used == len(self._masks):
            raise InputError(
                "The PyTorch model calls dropout more often for some batches than for others, "
                "so its masks cannot be shared. Train it with dropout=native."
            )
        mask, arrangement = self._masks[self._used], self._arrangements[self._used]
        self._used += 1
        if not mask.numel():
            return call.inputs
        keep = arrangement.from_keras(mask, call.mask_shape)
        factor = keep.to(call.inputs.dtype).mul_(1 / (1 - call.rate))
        return call.inputs.mul_(factor) if call.in_place else call.inputs * factor
