"""Keras's losses: PyTorch's own where those are exact, and otherwise `keras_compat`'s."""

import re
from dataclasses import replace
from typing import Any

from twinrun.shared.port import library
from twinrun.shared.port.code import call, code, method
from twinrun.shared.port.emitters.registry import operation, require
from twinrun.shared.port.writer import Tensor, Writer, without

_MEANS = ("sum_over_batch_size", "mean", "auto")
_STOCK = {
    "mean_squared_error": "F.mse_loss",
    "mean_absolute_error": "F.l1_loss",
    "huber": "F.huber_loss",
}


def _target_for(w: Writer, target: Any, output: Tensor) -> Tensor:
    """The target, laid out as the output is, or as the output is without its last axis."""
    target = w.tensor(target)
    if target.rank == output.rank - 1:
        return w.arranged(target, without(output.order, [target.rank]))
    return w.arranged(target, output.order if target.rank == output.rank else None)


def _stock(
    w: Writer, function: str, output: Tensor, target: Tensor, options: dict[str, Any]
) -> Any:
    """PyTorch's function, if it computes the same mean."""
    if function == "sparse_categorical_crossentropy" and options.pop("from_logits", False):
        if options.keys() - {"label_smoothing"}:  # With nothing to count, PyTorch gives NaN.
            return None
        labels: Any = target if target.kind == "int" else method(target, "long")
        labels = method(labels, "squeeze", target.dim(-1)) if target.rank == output.rank else labels
        logits = (
            output
            if output.dim(-1) in (1, -1 if output.rank == 2 else 1)
            else method(output, "movedim", -1, 1)
        )
        return call("F.cross_entropy", logits, labels, **options)
    values: Any = target if target.kind == "float" else method(target, "to", w.dtype("float"))
    # With one long axis, an image's layout shows in no order of values, and a broadcast would pass.
    is_vector = output.rank == 4 and sum(size != 1 for size in output.shape) < 3
    if target.shape != output.shape or is_vector or w.graph.one_hot_classes:
        if output.shape not in (target.shape, (*target.shape, 1)):
            return None
        values = method(values, "view_as", output)
    if function == "binary_crossentropy" and options == {"from_logits": True}:
        return call("F.binary_cross_entropy_with_logits", output, values)
    if (
        function == "categorical_crossentropy"
        and output.rank == 2
        and options.pop("from_logits", False)
    ):
        return None if "axis" in options else call("F.cross_entropy", output, values, **options)
    return call(_STOCK[function], output, values, **options) if function in _STOCK else None


@operation("loss")
def _loss(
    w: Writer,
    output: Tensor,
    target: Any,
    weights: Any,
    function: str,
    reduction: Any,
    **options: Any,
) -> Tensor:
    defaults = library.defaults_of(function) or {}
    require("target" in defaults, f"the loss {function}")
    options = {name: value for name, value in options.items() if value != defaults.get(name)}
    for name in options:
        require(name in defaults, f"the setting {name} of the loss {function}")
    trace = w.graph.training
    is_marked = trace.with_logits or any(node.operation == "with_mask" for node in trace.nodes)
    target = _target_for(w, target, output)
    is_broadcast = target.rank == output.rank and target.shape != output.shape
    if is_broadcast and not re.search("sparse|generalized|ctc|circle", function):
        target = w.step(method(target, "expand_as", output), replace(output, kind=target.kind))
    plain = (
        reduction in _MEANS
        and weights is None
        and not (is_marked and (function not in _STOCK or not trace.with_logits))
    )
    if plain and (value := _stock(w, function, output, target, dict(options))):
        return w.step(value)
    if output.order != tuple(sorted(output.order)):
        if "axis" not in defaults:
            output = w.arranged(output)
            target = _target_for(w, target, output)
        elif (axis := options.get("axis", defaults["axis"])) is not None:
            options["axis"] = output.dims(axis)
    values = w.step(call(f"keras_compat.{function}", output, target, **options))
    w.steps[-1].targets[0].hint = "values"
    return _reduce(w, values, output, weights, reduction)


@operation("reduce_loss")
def _reduce(w: Writer, values: Any, output: Any, weights: Any, reduction: Any) -> Tensor:
    is_masked = any(node.operation == "with_mask" for node in w.graph.training.nodes)
    values = w.arranged(w.tensor(values))
    ignores = any(
        w.node.keywords.get(name) is not None for name in ("ignore_class", "remove_diagonal")
    )
    if reduction in _MEANS and weights is None and not (is_masked or ignores):
        is_scalar = w.node.operation == "reduce_loss" and not values.rank
        return values if is_scalar else w.step(method(values, "mean"))
    given = [] if weights is None else [w.arranged(weights)]
    options = {} if reduction in _MEANS else {"reduction": reduction}
    return w.step(call("keras_compat.reduce_loss", values, output, *given, **options))


@operation("no_loss")
def _no_loss(w: Writer) -> Tensor:
    """All that the model learns from is in its penalty."""
    return w.step(code("torch.zeros(())"))


@operation(
    binary_crossentropy="binary_terms",
    categorical_crossentropy="categorical_crossentropy",
    sparse_categorical_crossentropy="sparse_categorical_crossentropy",
)
def _cross_entropy(
    function: str,
    w: Writer,
    target: Any,
    output: Tensor,
    from_logits: bool,
    axis: int = -1,
    ignore_class: Any = None,
) -> Tensor:
    """As a loss of the user's own calls it."""
    given = {"from_logits": from_logits or None, "ignore_class": ignore_class}
    options = {name: value for name, value in given.items() if value is not None}
    order = output.order
    if function != "binary_terms":
        options |= {} if output.dim(axis) == -1 else {"axis": output.dim(axis)}
        order = without(order, [axis % output.rank])
    value = call(f"keras_compat.{function}", output, _target_for(w, target, output), **options)
    return w.step(value, order=order)
