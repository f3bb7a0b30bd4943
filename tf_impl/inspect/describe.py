"""Describes a Keras model from the graph of one forward pass."""

import math
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog
from tf_impl.inspect.hooks import HookedModel, LayerCall
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.description import (
    STATISTICS,
    Description,
    DropoutSite,
    Flow,
    Layer,
    broadcast_shape,
    with_neutral_names,
)

_SHAPE_OPS = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")  # They read no values.
_NAMED_OPS = ("Relu", "Relu6", "Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Mean", "Max")


@dataclass(frozen=True)
class TracedModel:
    """A model's description, linked to its live variables and layers."""

    description: Description
    weights: catalog.Weights
    layer_names: dict[str, tuple[str, str]]
    """For each Keras layer's path, the neutral names of its first and last part."""
    behind_stop_gradient: list[str]
    masked: bool
    """Whether the output carries a mask, which Keras's losses apply."""


class _Flows:
    """Finds a tensor's `Flow`: the layers that made it, and the operations applied since."""

    def __init__(self) -> None:
        self._known: dict[Any, Flow] = {}

    def set(self, tensors: list[tf.Tensor], flow: Flow) -> None:
        self._known |= {tensor.ref(): flow for tensor in tensors}

    def of(self, *tensors: tf.Tensor) -> Flow:
        for tensor in tensors:
            if tensor.ref() not in self._known:
                inputs = () if tensor.op.type in _SHAPE_OPS else tensor.op.inputs
                self.set([tensor], self.of(*inputs).then(_operation(tensor.op)))
        flows = [self._known[tensor.ref()] for tensor in tensors]
        return Flow.merge([flow for flow in flows if flow != Flow()])


def trace(model: keras.Model, inputs: np.ndarray, pairs: dict[str, str]) -> TracedModel:
    hooked, output, dropouts, graph = _trace_pass(model, inputs, training=True)
    if not tf.is_tensor(output):
        raise InputError("The Keras model must give one tensor, not several. Wrap it.")
    flows = _Flows()
    parts = {}
    first_and_last = {}
    compute_dtype = keras.config.dtype_policy().compute_dtype
    layers: list[tuple[int, Layer]] = []
    for call in hooked.calls:
        flow = flows.of(*call.inputs)
        if not catalog.has_neutral_form(call.layer):
            flows.set(call.outputs, flow.then(catalog.operation_of(call.layer)))
            continue
        _require_dtype(call.path, call.outputs[0].dtype.name, also=compute_dtype)
        layer_parts = catalog.neutral_parts(call.layer, tuple(call.inputs[0].shape))
        updates = call.training and call.layer.trainable
        for part in layer_parts:
            name = call.path + part.suffix
            if name not in parts:
                parts[name] = part
                layers.append((_call_order(call), _layer(name, part, flow, updates)))
            flow = Flow((name,))
        first_and_last[call.path] = call.path + layer_parts[0].suffix, name
        fused = vars(call.layer).get("activation")
        flows.set(call.outputs, flow.then(catalog.activation_name(fused)))

    claimed = {id(variable) for part in parts.values() for variable, _ in part.weights.values()}
    captured = {id(handle) for handle in graph.external_captures}
    unclaimed = [variable for variable in model.trainable_weights if id(variable) not in claimed]
    for variable in unclaimed:
        if _handle(variable) in captured:
            name = variable.path if variable.path not in parts else f"{variable.path}#{len(parts)}"
            shape = tuple(size for size in variable.shape if size != 1)
            parts[name] = catalog.Part("weight", {"value": (variable, shape)})
            layers.append((0, _layer(name, parts[name], Flow(), True)))

    in_evaluation = _trace_pass(model, inputs, training=False)[2]
    upstream = _upstream_of(output, _SHAPE_OPS)
    unnamed = Description(
        layers=[layer for _, layer in sorted(layers, key=lambda pair: pair[0])],
        dropouts=[
            replace(site, input=flows.of(x), discarded=y.graph is graph and y.op not in upstream)
            for site, x, y in dropouts
        ],
        output=flows.of(output),
        output_shape=tuple(output.shape[1:]),
        dropout_in_evaluation=[f"rate {site.rate:g}" for site, _, _ in in_evaluation],
        fused_dropout={
            path: parts[path].settings.get("own dropout", rate) if path in parts else rate
            for path, rate in hooked.fused_dropout.items()
        },
        unused=[variable.path for variable in unclaimed if _handle(variable) not in captured],
    )
    description = with_neutral_names(unnamed, {name: name for name in pairs})
    names = {layer.own_name: layer.name for layer in description.layers}
    weights = {
        f"{layer.name}/{role}": weight
        for layer in description.layers
        for role, weight in parts[layer.own_name].weights.items()
    }
    for variable, _ in weights.values():
        _require_dtype(variable.path, variable.dtype)
    cut_off = upstream - _upstream_of(output, (*_SHAPE_OPS, "StopGradient"))
    handles = {id(handle) for handle, inner in graph.captures if inner.op in cut_off}
    return TracedModel(
        description,
        weights,
        {path: (names[a], names[b]) for path, (a, b) in first_and_last.items()},
        [name for name, (v, _) in weights.items() if v.trainable and _handle(v) in handles],
        compat.mask_of(output) is not None,
    )


def _trace_pass(
    model: keras.Model, inputs: np.ndarray, *, training: bool
) -> tuple[HookedModel, tf.Tensor, list[tuple[DropoutSite, tf.Tensor, tf.Tensor]], tf.Graph]:
    """Traces a forward pass. Dropouts are listed with their input and output, and drop nothing."""
    dropouts = []
    outputs = []

    def record(x: tf.Tensor, rate: float, shape: tuple[int, ...], fixed_seed: bool) -> tf.Tensor:
        if shape[0] is None or shape[0] % len(inputs) or None in shape:
            raise InputError(
                f"A Keras dropout's mask has shape {shape}, which is not a row for each sample, "
                "so it cannot be shared. Start its noise_shape with None."
            )
        site = DropoutSite(
            rate=rate,
            size=math.prod(shape) // len(inputs),
            input=Flow(),
            broadcast=broadcast_shape(shape, x.shape),
            fixed_seed=fixed_seed,
        )
        output = tf.identity(x)
        dropouts.append((site, x, output))
        return output

    hooked = HookedModel(model, record, disable_fused_dropout=True)
    function = compat.compiled(lambda x: outputs.append(hooked(x, training=training)))
    graph = function.get_concrete_function(tf.TensorSpec(inputs.shape, inputs.dtype)).graph
    return hooked, outputs[-1], dropouts, graph


def _operation(op: tf.Operation) -> str | None:
    if op.type == "Minimum":
        limits = [tf.get_static_value(each) for each in op.inputs if each.shape.rank == 0]
        return next((f"relu{limit:g}" for limit in limits if limit is not None), None)
    return op.type.replace("Log", "log_").lower() if op.type in _NAMED_OPS else None


def _upstream_of(tensor: tf.Tensor, barriers: tuple[str, ...]) -> set[tf.Operation]:
    found = set()
    waiting = [tensor.op]
    while waiting:
        if (op := waiting.pop()) not in found and op.type not in barriers:
            found.add(op)
            waiting += [each.op for each in op.inputs]
    return found


def _handle(variable: keras.Variable) -> int:
    """The id of the handle by which a graph captures the variable, or its first mirrored copy."""
    return id(compat.device_copies(variable)[0].handle)


def _call_order(call: LayerCall) -> int:
    """A functional model reorders parallel layers. Their outputs' numbers keep the code's order."""
    nodes = compat.inbound_nodes(call.layer)
    number = nodes[0].outputs[0].name.rpartition("_")[2] if nodes else ""
    return int(number) if number.isdigit() else 0


def _layer(name: str, part: catalog.Part, flow: Flow, updates_statistics: bool) -> Layer:
    frozen = [role for role, (variable, _) in part.weights.items() if not variable.trainable]
    return Layer(
        own_name=name,
        kind=part.kind,
        shapes={role: shape for role, (_, shape) in part.weights.items()},
        frozen=tuple(role for role in frozen if role not in STATISTICS or not updates_statistics),
        constrained=any(variable.constraint for variable, _ in part.weights.values()),
        settings=part.settings,
        input=flow,
    )


def _require_dtype(name: str, found: str, also: str = "") -> None:
    wanted = keras.config.floatx()
    if found not in (wanted, also):
        error = Float64UnavailableError if wanted == "float64" else InputError
        raise error(f"The Keras model's {name} is {found}, not {wanted}. Leave its dtype unset.")
