"""Dropout and noise."""

from dataclasses import replace
from typing import Any

from twinrun.shared.port.code import Slot, call, code
from twinrun.shared.port.emitters.registry import layer, operation, require
from twinrun.shared.port.program import Constructor, construct
from twinrun.shared.port.writer import Tensor, Writer


def mode_of(w: Writer) -> Any:
    """How the `training` of the layer's calls follows the model's: `follows`, `evaluation` if it
    is never set, and None otherwise."""
    in_training, in_evaluation = (
        {bool(node.keywords.get("training")) for node in trace.nodes if node.layer == w.node.layer}
        for trace in (w.graph.training, w.graph.evaluation)
    )
    if True in in_evaluation or len(in_training) > 1:
        return None
    return "follows" if True in in_training else "evaluation"


def _in_training(w: Writer, x: Tensor, made: Constructor) -> Tensor:
    mode = mode_of(w)
    require(mode, "noise that does not follow the model's mode")
    return w.apply(w.attribute(made, mode=mode), x)


def _noise_shape(x: Tensor, given: Any) -> tuple[int | None, ...] | None:
    """In PyTorch's order, with 1 for an axis that shares its draw. None if none does."""
    sizes = [1] * (x.rank - len(given)) + list(given) if given else [None] * x.rank
    shape = tuple(1 if sizes[axis] == 1 != x.shape[axis] else None for axis in x.order)
    return shape if 1 in shape else None


@layer("Dropout")
def _dropout(w: Writer, x: Tensor, rate: float, noise_shape: Any, training: Any = False) -> Tensor:
    if not mode_of(w):
        return _dropout_function(w, x, rate, noise_shape) if training else x
    made = construct("nn.Dropout", {"dropout": rate})
    if shape := _noise_shape(x, noise_shape):
        made = construct("keras_compat.ShapedDropout", {"dropout": rate, "noise_shape": shape})
    return _in_training(w, x, made)


@layer("SpatialDropout?D")
def _spatial_dropout(
    w: Writer, x: Tensor, rate: float, data_format: str = "channels_last", noise_shape: Any = None
) -> Tensor:
    """Its `noise_shape` follows from the data format."""
    made = construct(f"nn.Dropout{x.rank - 2}d", {"dropout": rate})
    return _in_training(w, w.for_convolution(x, data_format), made)


@layer("AlphaDropout", traced_if=lambda settings: settings.get("noise_shape"))
def _alpha_dropout(w: Writer, x: Tensor, rate: float, noise_shape: None = None) -> Tensor:
    return _in_training(w, x, construct("nn.AlphaDropout", {"dropout": rate}))


@layer("GaussianNoise")
def _gaussian_noise(w: Writer, x: Tensor, stddev: float) -> Tensor:
    return _in_training(w, x, construct("keras_compat.GaussianNoise", {"stddev": stddev}))


@layer("GaussianDropout")
def _gaussian_dropout(w: Writer, x: Tensor, rate: float) -> Tensor:
    return _in_training(w, x, construct("keras_compat.GaussianDropout", {"dropout": rate}))


@operation("dropout")
def _dropout_function(w: Writer, x: Tensor, rate: float, noise_shape: Any) -> Tensor:
    require(isinstance(rate, int | float), "dropout at a rate that is a tensor")
    if shape := _noise_shape(x, noise_shape):
        return w.step(
            call("keras_compat.shaped_dropout", x, Slot("dropout", rate), shape), x, draws=True
        )
    return w.step(call("F.dropout", x, Slot("dropout", rate)), x, draws=True)


def _draw(w: Writer, function: str, shape: Any, *bounds: Any) -> Tensor:
    """Noise that is shaped like a tensor at hand takes that one's layout."""
    require(isinstance(shape, list), "random numbers whose shape is a tensor")
    kind = w.output.kind
    for x in (w.tensors[each] for each in w.node.needs if each in w.tensors):
        if [w.length(x, axis) for axis in range(x.rank)] == shape and x.kind == kind == "float":
            return w.step(call(f"{function}_like", x), replace(x, features=None), draws=True)
    return w.step(call(function, *bounds, tuple(shape), **w.placement(kind)), draws=True)


def _scaled(w: Writer, x: Tensor, scale: Any, offset: Any) -> Tensor:
    for template, operand, neutral in (("{} * {}", scale, 1), ("{} + {}", offset, 0)):
        if operand != neutral:
            operands, order = w.aligned([x, operand])
            x = w.step(code(template, *operands), order=order)
    return x


@operation("normal")
def _normal(w: Writer, shape: Any, mean: Any, stddev: Any, dtype: Any) -> Tensor:
    return _scaled(w, _draw(w, "torch.randn", shape), stddev, mean)


@operation("uniform", "randint")
def _uniform(w: Writer, shape: Any, minval: Any, maxval: Any, dtype: Any) -> Tensor:
    if w.output.kind == "int":
        return _draw(w, "torch.randint", shape, minval, maxval)
    maxval = 1 if maxval is None else maxval
    numbers = all(isinstance(each, int | float) for each in (minval, maxval))
    require(numbers, "uniform numbers between tensors")
    return _scaled(w, _draw(w, "torch.rand", shape), maxval - minval, minval)
