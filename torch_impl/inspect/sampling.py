"""Replaces a PyTorch model's dropout masks and noise with those that both sides share."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_impl.inspect.layout import Permutation
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Draws

_BY_VALUE = (functional.dropout, torch.dropout, torch.dropout_, functional.alpha_dropout)
_BY_CHANNEL = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
_SELU_FLOOR = -1.7580993408473766
_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
"""The positional arguments of `scaled_dot_product_attention`."""
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)
_DRAWS: dict[Any, tuple[Draws, tuple[str, ...]]] = {
    **dict.fromkeys((torch.randn, torch.randn_like), ("normal", ())),
    **dict.fromkeys((torch.rand, torch.rand_like), ("uniform", ())),
    **dict.fromkeys(
        (torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_), ("mask", ("input", "p"))
    ),
    torch.randint: ("uniform", ("low", "high", "size")),
    torch.normal: ("normal", ("mean", "std")),
    Tensor.normal_: ("normal", ("input", "mean", "std")),
    Tensor.uniform_: ("uniform", ("input", "from", "to")),
}
"""What each random function draws, and its positional arguments."""


@dataclass(frozen=True)
class DropoutCall:
    """The arguments of a call of one of PyTorch's dropout functions."""

    inputs: Tensor
    rate: float
    drawn_axes: int
    """The mask varies along this many leading axes, and is broadcast along the rest."""
    in_place: bool
    is_alpha: bool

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
        return cls(
            given["input"], float(given["p"]), axes, in_place, function is functional.alpha_dropout
        )

    @property
    def mask_shape(self) -> tuple[int, ...]:
        shape = tuple(self.inputs.shape)
        return shape[: self.drawn_axes] + (1,) * (len(shape) - self.drawn_axes)

    def result(self, keep: Tensor) -> Tensor:
        inputs = self.inputs
        if self.is_alpha:
            scale = ((1 - self.rate) * (1 + self.rate * _SELU_FLOOR**2)) ** -0.5
            dropped = scale * (torch.where(keep, inputs, _SELU_FLOOR) - self.rate * _SELU_FLOOR)
            return inputs.copy_(dropped) if self.in_place else dropped
        factor = keep.to(inputs.dtype).mul_(1 / (1 - self.rate))
        return inputs.mul_(factor) if self.in_place else inputs * factor


def _drawn_axes(function: Callable[..., Any], rank: int) -> int:
    """Given too few axes, `dropout1d` and `dropout3d` drop whole samples, not channels."""
    if function in _BY_VALUE:
        return rank
    unbatched = {functional.dropout1d: rank < 3, functional.dropout3d: rank < 5}
    return 1 if unbatched.get(function) else min(rank, 2)


@dataclass(frozen=True)
class DrawCall:
    """The arguments of a call that draws random numbers. A Bernoulli draw is a dropout mask."""

    draws: Draws
    given: dict[str, Any]

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> "DrawCall | None":
        if function not in _DRAWS:
            return None
        draws, names = _DRAWS[function]
        given = dict(zip(names, arguments, strict=False)) | keywords
        if function is torch.randint:  # With one bound, that is the upper.
            bounds = [each for each in arguments if isinstance(each, int)]
            bounds += [keywords[name] for name in ("low", "high") if name in keywords]
            given = dict(zip(("from", "to"), [0, *bounds][-2:], strict=True)) | {"whole": True}
        if draws == "mask":
            given.setdefault("p", 0.5 if function is Tensor.bernoulli_ else given["input"])
            if isinstance(chance := given["p"], Tensor):
                constant = not chance.requires_grad and chance.min() == chance.max()
                given["p"] = float(chance.max()) if constant else chance
                draws = "mask" if constant else "uniform"
            if draws == "mask" and given["p"] == 1:
                return None
        return cls(draws, given)

    @property
    def rate(self) -> float:
        return float(1 - self.given["p"]) if self.draws == "mask" else 0.0

    @property
    def is_unit_uniform(self) -> bool:
        bounds = self.given.get("from", 0), self.given.get("to", 1)
        return self.draws == "uniform" and bounds == (0, 1) and "p" not in self.given

    def result(self, standard: Tensor) -> Tensor:
        """What the call gives, from a keep mask or standard normal or uniform values."""
        given = self.given
        if self.draws == "mask":
            return standard
        if "p" in given:
            return torch.lt(standard, given["p"])
        if self.draws == "normal":
            return torch.as_tensor(given.get("mean", 0) + given.get("std", 1) * standard)
        low = given.get("from", 0)
        value = torch.as_tensor(low + (given.get("to", 1) - low) * standard)
        return value.floor() if "whole" in given else value


def can_unfuse(module: nn.MultiheadAttention) -> bool:
    return module.bias_k is None and not module.add_zero_attn


class UnfusedAttention(TorchFunctionMode):
    """Takes the dropout out of PyTorch's attention functions, so that it can get a shared mask.

    Each is computed without dropout, and then gets what dropping its weights would change.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_unfused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            given = dict(zip(_ATTENTION, args, strict=False)) | kwargs
            if rate := given.pop("dropout_p", 0):
                self.has_unfused = True
                return _dot_product_attention(given, rate)
        elif func is functional.multi_head_attention_forward:
            bound = _MULTI_HEAD.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            plain = given["bias_k"] is None and not given["add_zero_attn"]
            if given["dropout_p"] and given["training"] and plain:
                self.has_unfused = True
                return _multi_head_attention(given)
        return func(*args, **kwargs)


def _dot_product_attention(given: dict[str, Any], rate: float) -> Tensor:
    attend: Callable[..., Tensor] = functional.scaled_dot_product_attention
    value: Tensor = given["value"]
    identity = torch.eye(value.shape[-2], dtype=value.dtype, device=value.device)
    # `@ identity` changes no value. It makes the tracker forget the query's order of axes.
    weights = attend(**given | {"value": identity.expand(*value.shape[:-2], -1, -1)}) @ identity
    if given.get("enable_gqa"):
        value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
    return attend(**given) + (functional.dropout(weights, rate) - weights) @ value


def _multi_head_attention(given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    undropped: dict[str, Any] = {
        "dropout_p": 0.0,
        "need_weights": True,
        "average_attn_weights": False,
    }
    output, weights = functional.multi_head_attention_forward(**given | undropped)
    assert weights is not None
    dropped = functional.dropout(weights, given["dropout_p"])
    joined, bias = given["in_proj_weight"], given["in_proj_bias"]
    kernel = given["v_proj_weight"] if joined is None else joined.chunk(3)[2]
    values = functional.linear(given["value"], kernel, None if bias is None else bias.chunk(3)[2])
    heads = values.unflatten(-1, (given["num_heads"], -1))
    change = torch.einsum("nhts,snhd->tnhd", dropped - weights, heads).flatten(-2)
    output = output + functional.linear(change, given["out_proj_weight"])
    returned = dropped.mean(1) if given["average_attn_weights"] else dropped
    return output, returned if given["need_weights"] else None


class SharedSampler(TorchFunctionMode):
    """Replaces each call of dropout, and each other draw, with the next of the given masks."""

    def __init__(self, masks: Iterable[tuple[Tensor, Permutation]], training: bool) -> None:
        super().__init__()
        self._pending = list(masks)
        self._training = training

    def remaining(self) -> "SharedSampler":
        return SharedSampler(self._pending, self._training)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._training and (call := DropoutCall.of(func, args, kwargs)):
            keep = self._next(call.mask_shape, call.rate)
            return call.inputs if keep is None else call.result(keep)
        draw = DrawCall.of(func, args, kwargs)
        result = func(*args, **kwargs)
        shared = draw and (self._training or draw.draws != "mask")
        if draw and shared and (standard := self._next(result.shape, draw.rate)) is not None:
            dtype = result.dtype if result.is_floating_point() else torch.float64
            result.detach().copy_(draw.result(standard.to(result.device, dtype)).detach())
        return result

    def _next(self, shape: Sequence[int], rate: float) -> Tensor | None:
        """The next site's values. Where Keras draws uniform ones, a `rate` makes them a mask."""
        if not self._pending:
            raise InputError(
                "The PyTorch model draws random numbers more often for some batches than for "
                "others, so they cannot be shared. Train it with dropout=native."
            )
        mask, permutation = self._pending.pop(0)
        if rate and mask.is_floating_point():
            mask = mask >= rate
        return permutation.from_keras(mask, shape) if mask.numel() else None
