"""The names under which both frameworks record activations and poolings."""

import math
from typing import Any

import torch
from torch import Tensor

from twinrun.shared.model.description import COUNTS_PADDING, cap, pooling, pooling_padding

_ACTIVATIONS = {
    *("relu", "relu6", "elu", "selu", "silu", "mish", "softplus"),
    *("tanh", "sigmoid", "softmax", "log_softmax"),
}


def constant_in(arguments: Any) -> float | None:
    value = torch.as_tensor(arguments[0] if arguments else [])
    return float(value) if value.numel() == 1 and not value.requires_grad else None


def operations_of(name: str, args: Any, kwargs: dict[str, Any]) -> list[str]:
    """What a call of the function `name` adds to a `Flow`."""
    if name.startswith(("max_pool", "avg_pool")):
        return _pooling(name, args, kwargs)
    return [found] if (found := _operation(name, args, kwargs)) else []


def _operation(name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    def given(*names: str) -> dict[str, Any]:
        return dict(zip(names, args[1:], strict=False)) | kwargs

    if name in _ACTIVATIONS:
        return name
    if name == "scaled_dot_product_attention":
        return "softmax"
    if name == "gelu":
        return "gelu(tanh)" if kwargs.get("approximate") == "tanh" else "gelu"
    if name == "leaky_relu":
        return f"leaky_relu({given('negative_slope').get('negative_slope', 0.01):.6g})"
    if name in ("hardtanh", "clamp", "clip"):
        limits = given("min", "max")
        low, high = (limits.get(end, limits.get(f"{end}_val")) for end in ("min", "max"))
        if isinstance(low, Tensor) or isinstance(high, Tensor):
            return None
        if low and (low > 0 or name == "hardtanh"):  # A clamped sigmoid is still a probability.
            return None
        return cap(high, rectified=low == 0) or ("relu" if low == 0 else None)
    if name in ("clamp_min", "maximum") and constant_in(args[1:]) == 0:
        return "relu"
    if name in ("clamp_max", "minimum"):
        return cap(constant_in(args[1:]))
    if name == "mean" and given("dim", "keepdim") == {"dim": -1, "keepdim": True}:
        return None  # It is a part of a normalization, and no pooling.
    if name == "mean" or name.startswith("adaptive_avg_pool"):
        return "mean"
    if name in ("max", "amax") or name.startswith("adaptive_max_pool"):
        return "max"
    return None


def _pooling(name: str, args: Any, kwargs: dict[str, Any]) -> list[str]:
    last = (
        ("dilation", "ceil_mode") if name.startswith("max") else ("ceil_mode", "count_include_pad")
    )
    settings = (
        dict(zip(("kernel_size", "stride", "padding", *last), args[1:], strict=False)) | kwargs
    )

    def per_axis(value: Any) -> tuple[int, ...]:
        return (value,) * int(name[8]) if isinstance(value, int) else tuple(value)

    size = per_axis(settings["kernel_size"])
    stride = per_axis(settings.get("stride") or size)
    padding = per_axis(settings.get("padding", 0))
    sides = []
    for length, span, step, before in zip(
        args[0].shape[-len(size) :], size, stride, padding, strict=False
    ):
        rounded = math.ceil if settings.get("ceil_mode") else math.floor
        windows = rounded((length + 2 * before - span) / step)
        sides.append((before, max(windows * step + span - length - before, 0)))
    counted = name.startswith("avg") and any(padding) and settings.get("count_include_pad", True)
    kind = "max" if name.startswith("max") else "average"
    found = pooling_padding(sides), pooling(kind, size, stride, COUNTS_PADDING if counted else "")
    return [each for each in found if each]
