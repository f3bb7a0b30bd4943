"""The Keras layers that twinrun knows: their weights in the neutral form, and their settings."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from keras import layers

from tf_impl import compat
from twinrun.shared.model import padding
from twinrun.shared.model.description import cap, pooling, pooling_padding

Weights = dict[str, tuple[compat.Variable, tuple[int, ...]]]
"""Variables by name, each with the shape that it has in the neutral form."""

_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_POOLINGS = {
    "max": (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D),
    "average": (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D),
}
_CELLS = {layers.LSTMCell: "lstm", layers.GRUCell: "gru", layers.SimpleRNNCell: "rnn"}
_CONV_LSTMS = (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
_PLAIN_OPERATIONS = {
    "mean": (
        layers.GlobalAveragePooling1D,
        layers.GlobalAveragePooling2D,
        layers.GlobalAveragePooling3D,
    ),
    "max": (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D),
    "softmax": layers.Softmax,
    "elu": layers.ELU,
}


@dataclass(frozen=True)
class Part:
    """One layer in the neutral form. Most Keras layers have one; a separable convolution, two."""

    kind: str
    weights: Weights
    settings: dict[str, Any] = field(default_factory=dict)
    suffix: str = ""


def named_layers(layer: layers.Layer, path: str = "") -> Iterator[tuple[str, layers.Layer]]:
    """Every sublayer by its path, without descending into those that have a neutral form."""
    for child in compat.sublayers(layer, recursive=False):
        yield path + child.name, child
        if not has_neutral_form(child):
            yield from named_layers(child, f"{path}{child.name}.")


def is_recognized(layer: layers.Layer) -> bool:
    """Whether its calls are worth recording."""
    return has_neutral_form(layer) or bool(operation_of(layer)) or is_augmentation(layer)


def is_augmentation(layer: layers.Layer) -> bool:
    return compat.is_builtin(type(layer)) and "preprocessing" in type(layer).__module__


def has_neutral_form(layer: layers.Layer) -> bool:
    if getattr(layer, "lora_enabled", False):  # Its kernel is computed from three weights.
        return False
    if isinstance(layer, layers.TimeDistributed):
        return has_neutral_form(layer.layer)
    if isinstance(layer, layers.RNN):
        return isinstance(layer, _CONV_LSTMS) or all(map(is_cell, cells_of(layer)))
    if isinstance(layer, layers.EinsumDense):
        return _dense_shape(layer) is not None
    if isinstance(layer, layers.LayerNormalization | layers.GroupNormalization):
        return bool(layer.weights)
    others = (layers.Dense, layers.Embedding, layers.BatchNormalization, layers.MultiHeadAttention)
    convolutions = _CONVOLUTIONS + _TRANSPOSED + _DEPTHWISE + _SEPARABLE
    return is_cell(layer) or isinstance(layer, convolutions + others)


def is_loose_in_naming_1(layer: layers.Layer) -> bool:
    if isinstance(layer, layers.TimeDistributed):
        return is_loose_in_naming_1(layer.layer)
    if isinstance(layer, layers.RNN):
        return not isinstance(layer.cell, layers.LSTMCell | layers.GRUCell)
    return is_cell(layer) or isinstance(layer, layers.EinsumDense)


def is_cell(layer: layers.Layer) -> bool:
    return isinstance(layer, tuple(_CELLS))


def cells_of(layer: layers.Layer) -> list[layers.Layer]:
    """The cells that a recurrent layer runs, in their order."""
    if not isinstance(layer, layers.RNN):
        return []
    return layer.cell.cells if isinstance(layer.cell, layers.StackedRNNCells) else [layer.cell]


def fused_activation(layer: layers.Layer) -> Any:
    """The activation that a layer applies last, if any."""
    return None if is_cell(layer) else vars(layer).get("activation")


def neutral_parts(layer: layers.Layer, input_shape: tuple[int, ...]) -> list[Part]:
    """The neutral form of a built layer for which `has_neutral_form` holds."""
    if isinstance(layer, layers.TimeDistributed):
        return neutral_parts(layer.layer, input_shape[1:])
    if isinstance(layer, layers.Dense):
        return [Part("dense", _weights(layer, "kernel", "bias"))]
    if isinstance(layer, layers.EinsumDense) and (shape := _dense_shape(layer)):
        bias = {} if layer.bias is None else {"bias": (layer.bias, shape[1:])}
        return [Part("dense", {"kernel": (layer.kernel, shape), **bias})]
    if isinstance(layer, _TRANSPOSED):  # First, since it may be a subclass of a convolution.
        settings: dict[str, Any] = {"strides": [*layer.strides], "dilation": [*layer.dilation_rate]}
        settings["padding"] = _cropping(layer)
        return [Part("conv_transpose", _weights(layer, "kernel", "bias"), settings)]
    if isinstance(layer, _CONVOLUTIONS):
        settings = _window(layer, input_shape) | {"groups": layer.groups}
        return [Part("conv", _weights(layer, "kernel", "bias"), settings)]
    if isinstance(layer, _DEPTHWISE):
        depthwise = _depthwise(layer, compat.attribute(layer, "kernel"), input_shape)
        return [replace(depthwise, weights=depthwise.weights | _weights(layer, "bias"))]
    if isinstance(layer, _SEPARABLE):
        kernel = layer.pointwise_kernel
        pointwise = {"kernel": (kernel, tuple(kernel.shape))} | _weights(layer, "bias")
        depthwise = _depthwise(layer, layer.depthwise_kernel, input_shape)
        return [replace(depthwise, suffix=".depthwise"), Part("conv", pointwise, {}, ".pointwise")]
    if isinstance(layer, layers.BatchNormalization):
        weights = _weights(layer, "gamma", "beta", "moving_mean", "moving_variance")
        settings = {"epsilon": layer.epsilon} | compat.running_statistics(layer)
        return [Part("batch_norm", weights, settings)]
    if isinstance(layer, layers.LayerNormalization):
        weights = _weights(layer, "gamma", "beta")
        weights = {role: (value, (math.prod(shape),)) for role, (value, shape) in weights.items()}
        return [Part("layer_norm", weights, {"epsilon": layer.epsilon})]
    if isinstance(layer, layers.GroupNormalization):
        settings = {"epsilon": layer.epsilon, "groups": layer.groups}
        return [Part("group_norm", _weights(layer, "gamma", "beta"), settings)]
    if isinstance(layer, layers.Embedding):
        return [Part("embedding", _weights(layer, "embeddings"), {"masks zero": layer.mask_zero})]
    if isinstance(layer, layers.MultiHeadAttention):
        return [_attention(layer)]
    if is_cell(layer):
        return [_recurrent(layer, backwards=False)]
    cells = cells_of(layer)
    return [
        replace(_recurrent(cell, layer.go_backwards), suffix=f".{cell.name}" * (len(cells) > 1))
        for cell in cells
    ]


def operation_of(layer: layers.Layer) -> str | None:
    """The name of what a layer without weights does, such as `relu`, alike for both frameworks."""
    if isinstance(layer, layers.Activation):
        return activation_name(layer.activation)
    if isinstance(layer, layers.ReLU | layers.LeakyReLU):
        if slope := compat.attribute(layer, "negative_slope"):
            return f"leaky_relu({slope:.6g})"
        return cap(getattr(layer, "max_value", None), rectified=True) or "relu"
    for kind, classes in _POOLINGS.items():
        if isinstance(layer, classes):
            return pooling(kind, layer.pool_size, layer.strides)
    return next((name for name, of in _PLAIN_OPERATIONS.items() if isinstance(layer, of)), None)


def padding_of(layer: layers.Layer, input_shape: tuple[int, ...]) -> str | None:
    """The operation that stands for a pooling's padding."""
    if not isinstance(layer, _POOLINGS["max"] + _POOLINGS["average"]):
        return None
    return pooling_padding(_padding(layer, input_shape, layer.pool_size))


def normalization_constants(model: layers.Layer) -> dict[str, np.ndarray]:
    return {
        f"{path}/{role}": np.array(getattr(layer, role))
        for path, layer in named_layers(model)
        if isinstance(layer, layers.Normalization) and layer.built
        for role in ("mean", "variance")
    }


def loose_settings(layer: layers.Layer) -> dict[str, Any]:
    """The settings of a layer whose weights are each of kind `weight`."""
    is_rms = isinstance(layer, compat.RMS_NORMS)
    return {"normalization": "RMSNorm", "epsilon": layer.epsilon} if is_rms else {}


def activation_name(activation: Any) -> str | None:
    if isinstance(activation, layers.Layer):
        return operation_of(activation)
    name = getattr(activation, "__name__", "<lambda>")
    renamed = {"linear": None, "<lambda>": None, "leaky_relu": "leaky_relu(0.2)", "swish": "silu"}
    return renamed.get(name, name)


def _weights(layer: layers.Layer, *roles: str) -> Weights:
    found = {role: getattr(layer, role, None) for role in roles}
    return {role: (v, tuple(v.shape)) for role, v in found.items() if v is not None}


def _recurrent(cell: layers.Layer, backwards: bool) -> Part:
    settings = {
        "backwards": backwards,
        "activation": activation_name(cell.activation),
        "recurrent activation": activation_name(getattr(cell, "recurrent_activation", None)),
        "own dropout": cell.dropout,
        "recurrent dropout": cell.recurrent_dropout,
    }
    kind = next((kind for known, kind in _CELLS.items() if isinstance(cell, known)), "conv_lstm")
    return Part(kind, _weights(cell, "kernel", "recurrent_kernel", "bias"), settings)


def _dense_shape(layer: layers.EinsumDense) -> tuple[int, int] | None:
    """The kernel as a matrix, if the equation maps the input's last axes to new last axes."""
    inputs, kernel, output = re.split(",|->", layer.equation)
    summed = "".join(axis for axis in kernel if axis not in output)
    new = kernel.removeprefix(summed)
    if (
        not layer.built
        or not inputs.endswith(summed)
        or output != inputs.removesuffix(summed) + new
    ):
        return None
    if set(layer.bias_axes or new) != set(new):
        return None
    shape = layer.kernel.shape
    return math.prod(shape[: len(summed)]), math.prod(shape[len(summed) :])


def _window(layer: layers.Layer, input_shape: tuple[int, ...]) -> dict[str, Any]:
    sides = _padding(layer, input_shape, _spans(layer))
    return {"strides": [*layer.strides], "dilation": [*layer.dilation_rate], "padding": sides}


def _spans(layer: layers.Layer) -> list[int]:
    return list(map(padding.span_of, layer.kernel_size, layer.dilation_rate))


def _padding(
    layer: layers.Layer, input_shape: tuple[int, ...], spans: list[int]
) -> list[list[int]]:
    lengths = input_shape[2 if layer.data_format == "channels_first" else 1 :]
    return list(map(partial(padding.padding_of, layer.padding), lengths, spans, layer.strides))


def _cropping(layer: layers.Layer) -> list[list[int]]:
    extras = layer.output_padding or [None] * len(layer.strides)
    of_axis = partial(padding.cropping_of, layer.padding)
    return list(map(of_axis, extras, _spans(layer), layer.strides))


def _depthwise(layer: layers.Layer, kernel: compat.Variable, input_shape: tuple[int, ...]) -> Part:
    """Expresses a depthwise convolution as a convolution with a group for each channel."""
    *window, channels, multiplier = kernel.shape
    settings = _window(layer, input_shape) | {"groups": channels}
    return Part("conv", {"kernel": (kernel, (*window, 1, channels * multiplier))}, settings)


def _attention(layer: layers.Layer) -> Part:
    """Expresses attention as four dense layers, by merging the head and feature axes."""
    weights: Weights = {}
    for name in ("query", "key", "value", "output"):
        dense = compat.attribute(layer, f"{name}_dense")
        split = 2 if name == "output" else 1
        shape = math.prod(dense.kernel.shape[:split]), math.prod(dense.kernel.shape[split:])
        weights[f"{name}_kernel"] = dense.kernel, shape
        if dense.bias is not None:
            weights[f"{name}_bias"] = dense.bias, shape[1:]
    return Part("attention", weights, {"heads": compat.attribute(layer, "num_heads")})
