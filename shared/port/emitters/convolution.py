"""Convolutions: plain, depthwise, separable and transposed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from twinrun.shared.model.padding import cropping_of, padding_of, span_of
from twinrun.shared.port.code import call, code
from twinrun.shared.port.emitters.activations import activate
from twinrun.shared.port.emitters.core import bias_of
from twinrun.shared.port.emitters.registry import layer, operation, require, single
from twinrun.shared.port.program import Parameter, construct
from twinrun.shared.port.writer import Tensor, Writer

Sides = list[list[int]]
"""For each spatial axis, an amount before it and one after it."""


def fixed_padding(
    x: Tensor, mode: str, spans: Sequence[int], strides: Sequence[int]
) -> Sides | None:
    """None if it depends on a length that the model leaves free."""
    lengths = x.torch_shape[2:]
    axes = zip(lengths, spans, strides, strict=True)
    if mode == "same" and any(n is None and min(span, step) > 1 for n, span, step in axes):
        return None
    return list(map(partial(padding_of, mode), lengths, spans, strides))


def last_axis_first(sides: Sides) -> tuple[int, ...]:
    """As `F.pad` takes them."""
    return tuple(amount for pair in reversed(sides) for amount in pair)


def zero_pad(w: Writer, x: Tensor, sides: Sides, suffix: str = "", comment: str = "") -> Tensor:
    made = construct(f"nn.ZeroPad{len(sides)}d", {"padding": single(last_axis_first(sides))})
    return w.apply(w.attribute(made, suffix=suffix, comment=comment), x)


def kernel_of(w: Writer, key: str, name: str = "weight") -> Parameter:
    rank = len(w.graph.variables[key].value.shape)
    view = f"{{}}.permute{(*range(2, rank), 1, 0)}"
    return Parameter(name, (key,), lambda kernel: np.moveaxis(kernel, (-1, -2), (0, 1)), view)


def _depthwise_kernel(w: Writer, role: str) -> Parameter:
    key = w.layer.variables[role]
    channels = w.graph.variables[key].value.shape[-2]
    view = f"{{}}.squeeze(1).unflatten(0, ({channels}, -1)).movedim((0, 1), (-2, -1))"

    def convert(kernel: np.ndarray) -> np.ndarray:
        return np.moveaxis(kernel.reshape(*kernel.shape[:-2], 1, -1), (-1, -2), (0, 1))

    return Parameter("weight", (key,), convert, view)


def _convolve(
    w: Writer,
    x: Tensor,
    parameters: list[Parameter],
    channels: tuple[int | None, int, int],
    kernel_size: Sequence[int],
    strides: Sequence[int],
    padding: str,
    dilation_rate: Sequence[int],
    suffix: str = "",
) -> Tensor:
    """`channels` are those of the input, those of the output, and their number of groups."""
    spans = list(map(span_of, kernel_size, dilation_rate))
    sides = fixed_padding(x, padding, spans, strides)
    if sides is None:
        made = construct("keras_compat.SamePad", {"span": tuple(spans), "stride": tuple(strides)})
        x = w.apply(w.attribute(made, suffix="pad"), x)
    elif any(before != after for before, after in sides):
        x = zero_pad(
            w, x, sides, "pad", "Keras's `same` pads more at the end." * (padding == "same")
        )
        sides = None
    made = construct(
        f"nn.Conv{len(spans)}d",
        {
            "in_channels": channels[0],
            "out_channels": channels[1],
            "kernel_size": single(kernel_size),
        },
        stride=(single(strides), 1),
        padding=(single([before for before, _ in sides]) if sides else 0, 0),
        dilation=(single(dilation_rate), 1),
        groups=(channels[2], 1),
        bias=(len(parameters) > 1, True),
    )
    return w.apply(w.attribute(made, parameters, suffix), x)


@layer("Conv?D")
def _convolution(
    w: Writer,
    x: Tensor,
    filters: int,
    kernel_size: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    dilation_rate: list[int],
    groups: int,
    activation: str,
    use_bias: bool,
) -> Tensor:
    x = w.for_convolution(x, data_format)
    parameters = [kernel_of(w, w.layer.variables["kernel"]), *(bias_of(w) if use_bias else ())]
    channels = x.torch_shape[1], filters, groups
    x = _convolve(w, x, parameters, channels, kernel_size, strides, padding, dilation_rate)
    return activate(w, x, activation)


@layer("DepthwiseConv?D", "SeparableConv?D")
def _depthwise(
    w: Writer,
    x: Tensor,
    kernel_size: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    dilation_rate: list[int],
    depth_multiplier: int,
    activation: str,
    use_bias: bool,
    filters: int | None = None,
) -> Tensor:
    x = w.for_convolution(x, data_format)
    inputs = x.torch_shape[1]
    assert inputs
    role = "kernel" if "kernel" in w.layer.variables else "depthwise_kernel"
    bias = bias_of(w) if use_bias else []
    parameters = [_depthwise_kernel(w, role), *([] if filters else bias)]
    channels = inputs, inputs * depth_multiplier, inputs
    suffix = "depthwise" if filters else ""
    x = _convolve(w, x, parameters, channels, kernel_size, strides, padding, dilation_rate, suffix)
    if filters:
        parameters = [kernel_of(w, w.layer.variables["pointwise_kernel"]), *bias]
        ones = [1] * len(kernel_size)
        x = _convolve(
            w, x, parameters, (channels[1], filters, 1), ones, ones, "valid", ones, "pointwise"
        )
    return activate(w, x, activation)


@layer("Conv?DTranspose")
def _transposed(
    w: Writer,
    x: Tensor,
    filters: int,
    kernel_size: list[int],
    strides: list[int],
    padding: str,
    data_format: str,
    dilation_rate: list[int],
    activation: str,
    use_bias: bool,
    output_padding: list[int] | None = None,
    groups: int = 1,
) -> Tensor:
    require(groups == 1, f"the setting groups={groups}")
    x = w.for_convolution(x, data_format)
    spans = list(map(span_of, kernel_size, dilation_rate))
    extras: list[Any] = output_padding or [None] * len(spans)
    sides = list(map(partial(cropping_of, padding), extras, spans, strides))
    made = construct(
        f"nn.ConvTranspose{len(spans)}d",
        {
            "in_channels": x.torch_shape[1],
            "out_channels": filters,
            "kernel_size": single(kernel_size),
        },
        stride=(single(strides), 1),
        padding=(single([before for before, _ in sides]), 0),
        output_padding=(single([max(before - after, 0) for before, after in sides]), 0),
        dilation=(single(dilation_rate), 1),
        bias=(use_bias, True),
    )
    x = w.apply(w.attribute(made, [kernel_of(w, w.layer.variables["kernel"]), *bias_of(w)]), x)
    if any(after > before for before, after in sides):
        cropped = [[0, min(before - after, 0)] for before, after in sides]
        x = zero_pad(w, x, cropped, "crop", "Keras's `same` crops more at the end.")
    return activate(w, x, activation)


def spatial(values: list[int], data_format: str) -> list[int]:
    """Those of a TensorFlow operation's strides or sizes that are not for samples or channels."""
    return values[2:] if data_format[1] == "C" else values[1:-1]


@operation("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution_function(
    w: Writer,
    x: Tensor,
    kernel: Any,
    strides: list[int],
    padding: str,
    data_format: str,
    dilations: list[int],
    explicit_paddings: Any = (),
    use_cudnn_on_gpu: bool = True,
) -> Tensor:
    require(not explicit_paddings, "a convolution with explicit padding")
    x = w.for_convolution(x, data_format)
    kernel = w.tensor(kernel)
    *window, inputs, _ = kernel.shape
    weight: Any = w.arranged(kernel, (x.rank - 1, x.rank - 2, *range(x.rank - 2)))
    groups = (x.torch_shape[1] or 1) // (inputs or 1)
    if w.node.operation.startswith("Depthwise"):
        weight = code("{}.transpose(0, 1).flatten(0, 1)[:, None]", weight)
        groups = w.length(x, x.order[1])
    steps = tuple(spatial(strides, data_format))
    dilation = spatial(dilations, data_format)
    if padding == "SAME":
        spans = tuple(map(span_of, window, dilation))
        x = w.step(call("F.pad", x, call("keras_compat.same_padding", x, spans, steps)), x)
    options = {"stride": single(steps), "dilation": single(dilation), "groups": groups}
    given = {name: value for name, value in options.items() if value != 1}
    return w.step(call(f"F.conv{x.rank - 2}d", x, weight, **given), x)
