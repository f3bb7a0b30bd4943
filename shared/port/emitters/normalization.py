"""Normalization layers, and those that scale their inputs."""

import math
from typing import Any

import numpy as np

from twinrun.shared.port.code import Source, code
from twinrun.shared.port.emitters.registry import layer, require
from twinrun.shared.port.emitters.regularization import mode_of
from twinrun.shared.port.program import Parameter, construct
from twinrun.shared.port.writer import Tensor, Writer

_MAX_LISTED_FEATURES = 32


def _parameters(w: Writer, **roles: str) -> list[Parameter]:
    held = w.layer.variables
    return [Parameter(name, (held[role],)) for role, name in roles.items() if role in held]


def _axes(x: Tensor, axis: Any) -> list[int]:
    return sorted(each % x.rank for each in np.ravel(axis).tolist())


def _second(w: Writer, x: Tensor, axis: int) -> Tensor:
    if x.order[1] == axis:
        return x
    return w.arranged(x, (0, axis, *(each for each in x.order[1:] if each != axis)))


def _last(w: Writer, x: Tensor, axes: list[int]) -> tuple[Tensor, Any]:
    """`x` with these axes last, and their lengths."""
    x = w.arranged(x, (*(each for each in range(x.rank) if each not in axes), *axes))
    shape = tuple(x.shape[each] for each in axes)
    return x, shape if len(shape) > 1 else shape[0]


@layer("BatchNormalization")
def _batch_norm(
    w: Writer,
    x: Tensor,
    axis: Any,
    momentum: float,
    epsilon: float,
    center: bool,
    scale: bool,
    trainable: bool,
    mask: Tensor | None = None,
    unbiased_variance: bool = False,
) -> Tensor:
    (axis, *more) = _axes(x, axis)
    mode = mode_of(w) if trainable else "evaluation"
    require(not more, "statistics for several axes")
    require(
        mode in ("follows", "evaluation"), "batch statistics that do not follow the model's mode"
    )
    size = {"channels": x.shape[axis]}
    made = construct(
        "keras_compat.BatchNorm" if mask is None else "keras_compat.MaskedBatchNorm",
        size,
        momentum=(momentum, 0.99),
        epsilon=(epsilon, 1e-3),
        center=(center, True),
        scale=(scale, True),
    )
    if unbiased_variance:  # As Keras 2's fused kernel has it.
        require(center == scale, "a fused BatchNormalization with only one of center and scale")
        rate = round(1 - momentum, 12)
        made = construct(
            f"nn.BatchNorm{x.rank - 2}d",
            size,
            eps=(epsilon, 1e-5),
            momentum=(rate, 0.1),
            affine=(scale, True),
        )
    statistics = {"moving_mean": "running_mean", "moving_variance": "running_var"}
    module = w.attribute(made, _parameters(w, gamma="weight", beta="bias", **statistics), mode=mode)
    return w.apply(module, _second(w, x, axis), *([] if mask is None else [w.arranged(mask)]))


@layer(
    "LayerNormalization",
    traced_if=lambda s: s.get("rms_scaling") or (s["center"] and not s["scale"]),
)
def _layer_norm(
    w: Writer, x: Tensor, axis: Any, epsilon: float, center: bool, scale: bool
) -> Tensor:
    x, shape = _last(w, x, _axes(x, axis))
    made = construct(
        "nn.LayerNorm",
        {"features": shape},
        eps=(epsilon, 1e-5),
        elementwise_affine=(scale, True),
        bias=(center or not scale, True),
    )
    return w.apply(w.attribute(made, _parameters(w, gamma="weight", beta="bias")), x)


@layer("RMSNormalization")
def _rms_norm(w: Writer, x: Tensor, axis: Any, epsilon: float) -> Tensor:
    x, shape = _last(w, x, _axes(x, axis))
    made = construct("nn.RMSNorm", {"features": shape}, eps=(epsilon, None))
    return w.apply(w.attribute(made, _parameters(w, scale="weight")), x)


@layer("GroupNormalization", traced_if=lambda s: s["center"] != s["scale"])
def _group_norm(
    w: Writer, x: Tensor, groups: int, axis: int, epsilon: float, center: bool, scale: bool
) -> Tensor:
    channels = x.shape[axis]
    sizes = {"groups": channels if groups == -1 else groups, "channels": channels}
    made = construct("nn.GroupNorm", sizes, eps=(epsilon, 1e-5), affine=(center and scale, True))
    module = w.attribute(made, _parameters(w, gamma="weight", beta="bias"))
    return w.apply(module, _second(w, x, axis % x.rank))


@layer("Normalization")
def _normalization(
    w: Writer, x: Tensor, axis: Any, invert: bool, mean: Any, variance: Any
) -> Tensor:
    """`mean` and `variance` are in the layer's variables, whether given or adapted."""
    keys = [w.layer.variables[role] for role in ("mean", "variance")]
    arrays = [w.owner.arrays[key] for key in keys]
    x = w.floating(x)
    axes = [] if axis is None else _axes(x, axis)
    if invert or len(axes) > 1:
        (x_, centre, spread), order = w.aligned([x, *map(w.weight, keys)])
        deviation = code("{}.sqrt().clamp(min=1e-7)", spread)
        template = "{} + {} * {}" if invert else "({} - {}) / {}"
        operands = (centre, x_) if invert else (x_, centre)
        return w.step(code(template, *operands, deviation), order=order)
    listed = arrays[0].size <= _MAX_LISTED_FEATURES
    values = {
        role: [float(str(each)) for each in array.ravel()]
        if listed
        else Source(f"[{start}] * {array.size}")
        for role, start, array in zip(("mean", "variance"), (0.0, 1.0), arrays, strict=True)
    }
    made = construct("keras_compat.Normalization", values, dim=(x.dim(axes[0]) if axes else -1, -1))
    buffers = [
        Parameter(role, (key,), np.ravel, in_source=listed)
        for role, key in zip(values, keys, strict=True)
    ]
    return w.apply(w.attribute(made, buffers), x)


@layer(
    "Rescaling",
    traced_if=lambda s: not all(isinstance(s[k], int | float) for k in ("scale", "offset")),
)
def _rescaling(w: Writer, x: Tensor, scale: float, offset: float) -> Tensor:
    x = w.floating(x)
    divisor = round(1 / scale, 1) if 0 < scale < 1 else 0
    divides = divisor and math.isclose(divisor * scale, 1, rel_tol=1e-15)
    divisor = int(divisor) if float(divisor).is_integer() else divisor
    value = code("{} / {}", x, divisor) if divides else code("{} * {}", x, scale)
    value = code(f"{{}} {'+-'[offset < 0]} {{}}", value, abs(offset)) if offset else value
    factor = Source(f"1 / {divisor}") if divides else scale
    return w.function_or_layer(
        value, x, construct("keras_compat.Rescaling", {"scale": factor}, offset=(offset, 0))
    )
