"""Activations: as layers, fused into other layers, and as functions."""

from typing import Any

from twinrun.shared.port.code import Source, call, code
from twinrun.shared.port.emitters.registry import layer, operation, require
from twinrun.shared.port.program import Parameter, construct
from twinrun.shared.port.writer import Tensor, Writer, channels_first

_STOCK = {
    "relu": ("F.relu", "nn.ReLU"),
    "relu6": ("F.relu6", "nn.ReLU6"),
    "elu": ("F.elu", "nn.ELU"),
    "celu": ("F.celu", "nn.CELU"),
    "selu": ("F.selu", "nn.SELU"),
    "gelu": ("F.gelu", "nn.GELU"),
    "silu": ("F.silu", "nn.SiLU"),
    "swish": ("F.silu", "nn.SiLU"),
    "mish": ("F.mish", "nn.Mish"),
    "tanh": ("torch.tanh", "nn.Tanh"),
    "sigmoid": ("torch.sigmoid", "nn.Sigmoid"),
    "softplus": ("F.softplus", "nn.Softplus"),
    "softsign": ("F.softsign", "nn.Softsign"),
    "log_sigmoid": ("F.logsigmoid", "nn.LogSigmoid"),
    "hard_sigmoid": ("F.hardsigmoid", "nn.Hardsigmoid"),
    "hard_silu": ("F.hardswish", "nn.Hardswish"),
    "hard_tanh": ("F.hardtanh", "nn.Hardtanh"),
    "hard_shrink": ("F.hardshrink", "nn.Hardshrink"),
    "soft_shrink": ("F.softshrink", "nn.Softshrink"),
    "tanh_shrink": ("F.tanhshrink", "nn.Tanhshrink"),
}
"""By Keras's name, the function and the module that have the same formula and defaults."""
ACTIVATIONS = {*_STOCK, "linear", "softmax", "log_softmax", "leaky_relu"}
"""Any other is traced."""


def activate(w: Writer, x: Tensor, name: str, suffix: str | None = None) -> Tensor:
    """Applies an activation. In a chain it is named after the layer and the `suffix`."""
    suffix = name if suffix is None else suffix
    if name == "linear":
        return x
    if name in ("softmax", "log_softmax"):
        return _softmax(w, x, name, -1, suffix)
    if name == "leaky_relu":
        return _leaky_relu(w, x, 0.2, suffix)
    if name == "sigmoid" and (order := w.owner.order_at_the_end(w.node.outputs[0])):
        x = w.arranged(x, order)
        value = call("keras_compat.with_logits", call("torch.sigmoid", x), x)
        return w.function_or_layer(value, x, construct("keras_compat.Sigmoid"), suffix)
    function, module = _STOCK[name]
    return w.function_or_layer(call(function, x), x, construct(module), suffix)


def as_function(name: Any) -> Source:
    """An activation as the argument of a recurrent layer."""
    if name in ("linear", "keras2_hard_sigmoid"):
        return Source(f"keras_compat.{name}")
    is_known = isinstance(name, str) and name in _STOCK
    require(is_known, f"the activation {ascii(name)[:40]} in a recurrent layer")
    return Source(_STOCK[name][0])


def _softmax(w: Writer, x: Tensor, name: str, axis: int, suffix: str = "") -> Tensor:
    order = w.owner.order_at_the_end(w.node.outputs[0]) if name == "softmax" else None
    x = w.arranged(x, order or x.order)
    value = code(f"{{}}.{name}({{}})", x, x.dim(axis))
    module = "nn.Softmax" if name == "softmax" else "nn.LogSoftmax"
    if order:
        value = call("keras_compat.with_logits", value, x)
        module = "keras_compat.Softmax"
    return w.function_or_layer(value, x, construct(module, dim=(x.dim(axis), None)), suffix)


def _leaky_relu(w: Writer, x: Tensor, slope: float, suffix: str = "") -> Tensor:
    module = construct("nn.LeakyReLU", {"negative_slope": slope})
    return w.function_or_layer(call("F.leaky_relu", x, slope), x, module, suffix)


@layer("Activation")
def _activation(w: Writer, x: Tensor, activation: str) -> Tensor:
    return activate(w, x, activation, "")


@layer("ReLU", traced_if=lambda s: s["threshold"] and not s["negative_slope"])
def _relu(
    w: Writer, x: Tensor, max_value: float | None, negative_slope: float, threshold: float
) -> Tensor:
    if negative_slope and (threshold or max_value is not None):
        settings = {"negative_slope": negative_slope, "threshold": threshold, "cap": max_value}
        return w.apply(w.attribute(construct("keras_compat.CappedLeakyReLU", settings)), x)
    if negative_slope:
        return _leaky_relu(w, x, negative_slope)
    if max_value in (None, 6):
        return activate(w, x, "relu6" if max_value else "relu", "")
    module = construct("nn.Hardtanh", {"low": 0.0, "cap": max_value})
    return w.function_or_layer(call("F.hardtanh", x, 0.0, max_value), x, module)


@layer("LeakyReLU")
def _leaky_relu_layer(w: Writer, x: Tensor, negative_slope: float) -> Tensor:
    return _leaky_relu(w, x, negative_slope)


@layer("ELU")
def _elu(w: Writer, x: Tensor, alpha: float) -> Tensor:
    return w.function_or_layer(call("F.elu", x, alpha), x, construct("nn.ELU", alpha=(alpha, 1)))


@layer("PReLU")
def _prelu(w: Writer, x: Tensor, shared_axes: Any) -> Tensor:
    """`shared_axes` shows in the weight's shape."""
    alpha = w.weight(key := w.layer.variables["alpha"])
    *others, channels = alpha.shape
    if set(others) <= {1}:
        view = f"{{}}.view({', '.join(['1'] * len(others))}{', ' * bool(others)}-1)"
        weight = Parameter("weight", (key,), lambda array: array.ravel(), view)
        module = w.attribute(construct("nn.PReLU", {"channels": channels}), [weight])
        return w.apply(module, w.arranged(x, channels_first(x.rank)))
    (value, slope), order = w.aligned([x, alpha])
    return w.step(code("F.relu({}) - {} * F.relu(-{})", value, slope, value), order=order)


@layer("Softmax", traced_if=lambda s: isinstance(s["axis"], list) and len(s["axis"]) > 1)
def _softmax_layer(w: Writer, x: Tensor, axis: Any, mask: Tensor | None = None) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    if mask is None:
        return _softmax(w, x, "softmax", axis)
    mask = mask if mask.kind == "bool" else w.step(code("{} > 0.5", mask), mask)
    (scores, kept), order = w.aligned([x, mask])
    x = w.step(code("torch.where({}, {}, -1e9)", kept, scores), order=order)
    return w.step(code("{}.softmax({}) * {}", x, x.dim(axis), kept), x)


@operation(
    softmax="softmax", log_softmax="log_softmax", Softmax="softmax", LogSoftmax="log_softmax"
)
def _softmax_function(name: str, w: Writer, x: Tensor, axis: int | None = -1) -> Tensor:
    return _softmax(w, x, name, -1 if axis is None else axis)


@operation(
    **{name: name for name in ("hard_sigmoid", "hard_silu")},
    **{
        name.title(): name
        for name in ("relu", "relu6", "elu", "selu", "tanh", "sigmoid", "softplus", "softsign")
    },
)
def _function(name: str, w: Writer, x: Any) -> Tensor:
    return activate(w, w.tensor(x), name)


@operation("gelu")
def _gelu(w: Writer, x: Tensor, approximate: bool) -> Tensor:
    return w.step(call("F.gelu", x, **({"approximate": "tanh"} if approximate else {})), x)


@operation("silu")
def _silu(w: Writer, x: Tensor, beta: float = 1.0) -> Tensor:
    return w.step(
        call("F.silu", x) if beta == 1 else code("{} * torch.sigmoid({} * {})", x, beta, x), x
    )


@operation("LeakyRelu")
def _leaky_relu_function(w: Writer, x: Tensor, alpha: float) -> Tensor:
    return _leaky_relu(w, x, float(f"{alpha:.7g}"))
