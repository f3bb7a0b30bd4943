"""Pooling: in windows, adaptive and global."""

import math
from typing import Any

from twinrun.shared.port.code import Source, call, method
from twinrun.shared.port.emitters.convolution import fixed_padding, spatial
from twinrun.shared.port.emitters.registry import layer, operation, require, single
from twinrun.shared.port.program import Attribute, Step, construct
from twinrun.shared.port.writer import Tensor, Writer, without


@layer("MaxPooling?D", "AveragePooling?D")
def _pooling(
    w: Writer, x: Tensor, pool_size: list[int], strides: list[int], padding: str, data_format: str
) -> Tensor:
    x = w.for_convolution(x, data_format)
    is_max = w.node.operation.startswith("Max")
    sides = fixed_padding(x, padding, pool_size, strides) or []
    uneven = [
        step for (before, after), step in zip(sides, strides, strict=False) if before != after
    ]
    if not sides or 1 in uneven:  # Only with a stride can `ceil_mode` add the extra at the end.
        window = {"kernel_size": tuple(pool_size), "stride": tuple(strides)}
        if not is_max:
            return w.apply(w.attribute(construct("keras_compat.SameAvgPool", window)), x)
        padder = construct("keras_compat.SamePad", window | {"value": -math.inf})
        x = w.apply(w.attribute(padder, suffix="pad"), x)
        sides, uneven = [], []
    amount = single([before for before, _ in sides]) if sides else 0
    made = construct(
        f"nn.{'Max' if is_max else 'Avg'}Pool{len(pool_size)}d",
        {"kernel_size": single(pool_size)},
        stride=(single(strides) if strides != pool_size else None, None),
        padding=(amount, 0),
        ceil_mode=(bool(uneven), False),
        **({} if is_max else {"count_include_pad": (not amount, True)}),
    )
    return w.apply(w.attribute(made), x)


@layer("AdaptiveMaxPooling?D", "AdaptiveAveragePooling?D")
def _adaptive(w: Writer, x: Tensor, output_size: Any, data_format: str) -> Tensor:
    x = w.for_convolution(x, data_format)
    name = f"nn.Adaptive{'Max' if 'Max' in w.node.operation else 'Avg'}Pool{x.rank - 2}d"
    return w.apply(w.attribute(construct(name, {"size": single(output_size)})), x)


@layer("GlobalMaxPooling?D", "GlobalAveragePooling?D")
def _global(
    w: Writer, x: Tensor, data_format: str, keepdims: bool, mask: Tensor | None = None
) -> Tensor:
    is_max = "Max" in w.node.operation
    axes = range(2, x.rank) if data_format == "channels_first" else range(1, x.rank - 1)
    keep = {"keepdim": True} if keepdims else {}
    order = x.order if keepdims else without(x.order, axes)
    dims = x.dims(axes)
    if mask is not None:
        kept = w.step(method(w.arranged(mask), "unsqueeze", x.order.index(3 - axes[0])), mask)
        total = method(call("torch.where", kept, x, 0), "sum", dims, **keep)
        return w.step(call("torch.div", total, method(kept, "sum", dims, **keep)), order=order)
    # Like TensorFlow's maximum, `amax` shares the gradient among equal values.
    result = w.step(method(x, "amax" if is_max else "mean", dims, **keep), order=order)
    if not is_max and all(x.order.index(axis) > 1 for axis in axes):
        pool = f"nn.AdaptiveAvgPool{len(axes)}d(1)"
        made = construct("nn.Sequential", {"pool": Source(pool), "flatten": Source("nn.Flatten()")})
        step: Step = w.steps[-1]
        step.as_module = Attribute(
            w.layer.name, construct(pool[:-3], {"size": 1}) if keepdims else made
        )
    return result


@operation(MaxPool="max", AvgPool="avg")
def _pooling_function(
    kind: str,
    w: Writer,
    x: Tensor,
    ksize: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    explicit_paddings: Any = (),
) -> Tensor:
    require(not explicit_paddings, "pooling with explicit padding")
    x = w.for_convolution(x, data_format)
    window = [tuple(spatial(each, data_format)) for each in (ksize, strides)]
    if padding == "SAME" and kind == "avg":
        return w.step(call(call("keras_compat.SameAvgPool", *window), x), x)
    if padding != "VALID":
        sides = call("keras_compat.same_padding", x, *window)
        x = w.step(call("F.pad", x, sides, value=-math.inf), x)
    return w.step(call(f"F.{kind}_pool2d", x, *map(single, window)), x)
