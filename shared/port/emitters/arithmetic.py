"""Operations on each element, reductions and products."""

from dataclasses import replace
from typing import Any

import numpy as np

from twinrun.shared.port.code import call, code, method
from twinrun.shared.port.emitters.registry import operation, require
from twinrun.shared.port.writer import Tensor, Writer, without

_METHODS = (
    *("Abs", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Rsqrt", "Square", "Reciprocal", "Sign"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    *("Erf", "Erfc", "Erfinv", "Lgamma", "Digamma", "Floor", "Ceil", "Round"),
    *("IsNan", "IsInf", "IsFinite"),
)
_OPERATORS = {
    **{"AddV2": "+", "Add": "+", "Sub": "-", "Mul": "*", "RealDiv": "/", "Pow": "**"},
    **{"FloorDiv": "//", "FloorMod": "%", "LogicalAnd": "&", "LogicalOr": "|"},
    **{"Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">="},
    **{"Equal": "==", "NotEqual": "!="},
}
_NEUTRAL = {"AddV2": {0: 0, 1: 0}, "Sub": {1: 0}, "Mul": {0: 1, 1: 1}, "RealDiv": {1: 1}}
"""By an operand's position, the value at which the operation does nothing."""
_REDUCTIONS = {
    "Sum": "sum",
    "Mean": "mean",
    "Max": "amax",
    "Min": "amin",
    "All": "all",
    "Any": "any",
}


@operation(
    **{name: f"{{}}.{name.lower()}()" for name in _METHODS},
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _OPERATORS.items()},
    Neg="-{}",
    LogicalNot="~{}",
    Rint="{}.round()",
    ZerosLike="torch.zeros_like({})",
    OnesLike="torch.ones_like({})",
    Atan2="torch.atan2({}, {})",
    Xlogy="torch.xlogy({}, {})",
    SquaredDifference="({} - {}).square()",
)
def _elementwise(
    template: str, w: Writer, *operands: Any, incompatible_shape_error: bool = True
) -> Tensor:
    for index, neutral in _NEUTRAL.get(w.node.operation, {}).items():
        if operands[index] == neutral and isinstance(other := operands[1 - index], Tensor):
            return other
    fitted, order = w.aligned(operands)
    return w.step(code(template, *fitted), order=order)


@operation("AddN")
def _sum_of(w: Writer, *operands: Any) -> Tensor:
    fitted, order = w.aligned(operands)
    return w.step(code(" + ".join(["{}"] * len(fitted)), *fitted), order=order)


@operation("BiasAdd")
def _bias_add(w: Writer, x: Tensor, bias: Any, data_format: str) -> Tensor:
    require(data_format == "NHWC", "a bias on channels that come first")
    return _sum_of(w, x, bias)


@operation("clip", "ClipByValue")
def _clip(w: Writer, x: Any, clip_value_min: Any, clip_value_max: Any) -> Tensor:
    given = [x, clip_value_min, clip_value_max]
    if any(isinstance(each, Tensor | list) for each in given[1:]):  # PyTorch mixes no bounds.
        given = [w.tensor(each, w.output.kind) for each in given]
    fitted, order = w.aligned(given)
    return w.step(code("{}.clamp({}, {})", *fitted), order=order)


@operation("DivNoNan")
def _divide_no_nan(w: Writer, *operands: Any) -> Tensor:
    (x, y), order = w.aligned(operands)
    if not isinstance(operands[1], Tensor | list):
        return w.step(code("{} * {}" if operands[1] == 0 else "{} / {}", x, y), order=order)
    return w.step(call("keras_compat.divide_no_nan", x, y), order=order)


@operation(Maximum="min", Minimum="max")
def _bounded(bound: str, w: Writer, *operands: Any) -> Tensor:
    fitted, order = w.aligned(operands)
    x, y = fitted
    is_number = [not isinstance(each, Tensor | list) for each in operands]
    if any(is_number):
        x, y = (y, x) if is_number[0] > is_number[1] else (x, y)
        return w.step(method(x, "clamp", **{bound: y}), order=order)
    comment = "Of two equal values, TensorFlow gives the first all the gradient."
    template = f"torch.where({{}} {'>=' if bound == 'min' else '<='} {{}}, {{}}, {{}})"
    return w.step(code(template, x, y, x, y), order=order, comment=comment)


@operation("SelectV2", "Select")
def _where(w: Writer, condition: Any, x: Any, y: Any) -> Tensor:
    if isinstance(condition, bool):
        return w.tensor(x if condition else y)
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        x = w.tensor(x, w.output.kind)
    is_by_rows = w.node.operation == "Select" and 0 < condition.rank < len(w.output.shape)
    require(not is_by_rows, "TensorFlow 1's where on whole rows")
    fitted, order = w.aligned([condition, x, y])
    return w.step(call("torch.where", *fitted), order=order)


@operation("Cast")
def _cast(w: Writer, x: Any, Truncate: bool) -> Tensor:
    kind = w.output.kind
    if not isinstance(x, Tensor):
        return w.tensor(x, kind)
    require(x.kind != kind, "a cast to fewer than 32 bits")
    value = (
        method(x, "to", w.dtype(kind))
        if kind == "float"
        else method(x, kind.replace("int", "long"))
    )
    return w.step(value, replace(x, kind=kind))


def _reduced(w: Writer, x: Any, name: str, axes: Any, keep: bool, **options: Any) -> Tensor:
    require(axes is None or isinstance(axes, int | list), "a reduction along axes in a tensor")
    x = w.tensor(x)
    listed = range(x.rank) if axes is None else [each % x.rank for each in np.ravel(axes).tolist()]
    if not listed:
        return x
    whole = len(listed) == x.rank and not keep and name != "logsumexp"
    options |= {"keepdim": True} if keep else {}
    value = method(x, name, *([] if whole else [x.dims(listed)]), **options)
    return w.step(value, order=x.order if keep else without(x.order, listed))


@operation(**_REDUCTIONS, Prod="prod")
def _reduction(name: str, w: Writer, x: Any, axes: Any, keep_dims: bool) -> Tensor:
    several = name == "prod" and 1 < np.size(axes) < w.tensor(x).rank + keep_dims
    require(not several, "a product along several axes")
    return _reduced(w, x, name, axes, keep_dims)


@operation(var="var", std="std")
def _spread(name: str, w: Writer, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return _reduced(w, x, name, axis, keepdims, correction=0)


@operation("logsumexp")
def _logsumexp(w: Writer, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return _reduced(w, x, "logsumexp", axis, keepdims)


@operation(ArgMax="argmax", ArgMin="argmin", argmax="argmax", argmin="argmin")
def _position(name: str, w: Writer, x: Tensor, axis: int | None, keepdims: bool = False) -> Tensor:
    return _reduced(w, w.arranged(x) if axis is None else x, name, axis, keepdims)


@operation("floor_divide")
def _floor_divide(w: Writer, x1: Any, x2: Any) -> Tensor:
    return _elementwise("{} // {}", w, x1, x2)


@operation("nan_to_num")
def _nan_to_num(w: Writer, x: Tensor, nan: float, posinf: Any, neginf: Any) -> Tensor:
    return w.step(method(x, "nan_to_num", nan, posinf, neginf), x)


@operation(Cumsum="cumsum", Cumprod="cumprod")
def _cumulative(name: str, w: Writer, x: Any, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    require(not exclusive or name == "cumsum", "an exclusive cumprod")
    x = w.tensor(x)
    dim = x.dim(axis)
    value = method(method(x, "flip", dim) if reverse else x, name, dim)
    value = method(value, "flip", dim) if reverse else value
    return w.step(code("{} - {}", value, x) if exclusive else value, x)


@operation("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(
    w: Writer,
    x: Any,
    y: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
) -> Tensor:
    """The `grad_` attributes are hints to a compiler."""

    def operand(given: Any, transposed: bool) -> Tensor:
        rank = (given := w.tensor(given)).rank
        return w.arranged(given, (*range(rank - 2), rank - 1, rank - 2) if transposed else None)

    return w.step(
        code("{} @ {}", operand(x, transpose_a or adj_x), operand(y, transpose_b or adj_y))
    )


@operation("Einsum")
def _einsum(w: Writer, *operands: Any, equation: str) -> Tensor:
    return w.step(
        call("torch.einsum", equation, *(w.arranged(w.tensor(each)) for each in operands))
    )


@operation("tensordot")
def _tensordot(w: Writer, x: Any, b: Any, axes: Any) -> Tensor:
    dims = axes if isinstance(axes, int) else [np.ravel(each).tolist() for each in axes]
    if dims == [[-1], [0]] and w.tensor(b).rank == 2:
        return _matmul(w, x, b)
    return w.step(call("torch.tensordot", w.arranged(w.tensor(x)), w.arranged(w.tensor(b)), dims))
