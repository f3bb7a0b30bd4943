"""Describes a Keras model from the graph of one forward pass."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.graphs import compiled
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

_CARRY_NO_DATA = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
_RAW_OPERATIONS = {
    "Relu": "relu",
    "Relu6": "relu6",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Mean": "mean",
    "Max": "max",
}


@dataclass(frozen=True)
class TracedModel:
    description: Description
    weights: dict[str, catalog.Weight]
    """By neutral name."""
    layer_names: dict[str, tuple[str, str]]
    """For each Keras layer's path, the neutral names of its first and last part."""
    behind_stop_gradient: list[str]
    """The weights that reach the output only through `stop_gradient`."""
    masked: bool
    """The output carries a mask, which Keras's losses apply."""


@dataclass(frozen=True)
class _Dropped:
    input: tf.Tensor
    output: tf.Tensor
    rate: float
    mask_shape: tuple[int, ...]


class _Flows:
    """Follows a tensor back through the graph to the layers that made it."""

    def __init__(self) -> None:
        self._known: dict[Any, Flow] = {}

    def set(self, tensors: list[tf.Tensor], flow: Flow) -> None:
        self._known |= {tensor.ref(): flow for tensor in tensors}

    def of(self, *tensors: tf.Tensor) -> Flow:
        for tensor in tensors:
            if tensor.ref() not in self._known:
                inputs = () if tensor.op.type in _CARRY_NO_DATA else tensor.op.inputs
                self.set([tensor], self.of(*inputs).then(_operation(tensor.op)))
        flows = [self._known[tensor.ref()] for tensor in tensors]
        return Flow.merge([flow for flow in flows if flow != Flow()])


def trace(model: keras.Model, inputs: np.ndarray, pairs: dict[str, str]) -> TracedModel:
    watch, output, dropped, graph = _run(model, inputs, training=True)
    if not tf.is_tensor(output):
        raise InputError("The Keras model must give one tensor, not several. Wrap it.")
    flows, parts, ends = _Flows(), {}, {}
    computed_in = keras.config.floatx(), keras.config.dtype_policy().compute_dtype
    layers: list[tuple[int, Layer]] = []
    for call in watch.calls:
        flow = flows.of(*call.inputs)
        if not catalog.has_parts(call.layer):
            flows.set(call.outputs, flow.then(catalog.operation_of(call.layer)))
            continue
        if call.outputs[0].dtype not in computed_in:
            _refuse_dtype(call.path, call.outputs[0].dtype.name)
        own = catalog.parts_of(call.layer, tuple(call.inputs[0].shape))
        updates = call.training and call.layer.trainable
        for part in own:
            name = call.path + part.suffix
            if name not in parts:
                parts[name] = part
                layers.append((_place_in_code(call), _layer(name, part, flow, updates)))
            flow = Flow((name,))
        ends[call.path] = call.path + own[0].suffix, name
        fused = vars(call.layer).get("activation")
        flows.set(call.outputs, flow.then(catalog.activation_name(fused)))

    claimed = {id(variable) for part in parts.values() for variable, _ in part.weights.values()}
    read = {id(handle) for handle in graph.external_captures}
    loose = [variable for variable in model.trainable_weights if id(variable) not in claimed]
    for variable in loose:
        if _handle(variable) in read:
            name = variable.path if variable.path not in parts else f"{variable.path}#{len(parts)}"
            shape = tuple(size for size in variable.shape if size != 1)
            parts[name] = catalog.Part("weight", {"value": (variable, shape)})
            layers.append((0, _layer(name, parts[name], Flow(), True)))

    left_on = _run(model, inputs, training=False)[2]
    upstream = _upstream_of(output, _CARRY_NO_DATA)
    traced = Description(
        layers=[layer for _, layer in sorted(layers, key=lambda pair: pair[0])],
        dropouts=[
            DropoutSite(
                rate=each.rate,
                size=math.prod(each.mask_shape) // len(inputs),
                input=flows.of(each.input),
                broadcast=broadcast_shape(each.mask_shape, each.input.shape),
                discarded=each.output.graph is graph and each.output.op not in upstream,
                fixed_seed=fixed_seed,
            )
            for each, fixed_seed in zip(dropped, watch.fixed_seeds, strict=True)
        ],
        output=flows.of(output),
        output_shape=tuple(output.shape[1:]),
        dropout_in_evaluation=[f"rate {each.rate:g}" for each in left_on],
        fused_dropout={
            path: parts[path].settings.get("own dropout", rate) if path in parts else rate
            for path, rate in watch.fused_dropout.items()
        },
        unused=[variable.path for variable in loose if _handle(variable) not in read],
    )
    description = with_neutral_names(traced, {name: name for name in pairs})
    names = {layer.own_name: layer.name for layer in description.layers}
    weights = {
        f"{layer.name}/{role}": weight
        for layer in description.layers
        for role, weight in parts[layer.own_name].weights.items()
    }
    for variable, _ in weights.values():
        if variable.dtype != keras.config.floatx():
            _refuse_dtype(variable.path, variable.dtype)
    cut_off = upstream - _upstream_of(output, (*_CARRY_NO_DATA, "StopGradient"))
    handles = {id(handle) for handle, inner in graph.captures if inner.op in cut_off}
    return TracedModel(
        description,
        weights,
        {path: (names[a], names[b]) for path, (a, b) in ends.items()},
        [name for name, (v, _) in weights.items() if v.trainable and _handle(v) in handles],
        compat.mask_of(output) is not None,
    )


def _run(
    model: keras.Model, inputs: np.ndarray, *, training: bool
) -> tuple[HookedModel, tf.Tensor, list[_Dropped], tf.Graph]:
    dropped, outputs = [], []

    def note(tensor: tf.Tensor, rate: float, shape: tuple[int, ...]) -> tf.Tensor:
        if shape[0] is None or shape[0] % len(inputs) or None in shape:
            raise InputError(
                f"A Keras dropout's mask has shape {shape}, which is not a row for each sample, "
                "so it cannot be shared. Start its noise_shape with None."
            )
        dropped.append(_Dropped(tensor, tf.identity(tensor), rate, shape))
        return dropped[-1].output

    watch = HookedModel(model, note, disable_fused_dropout=True)
    function = compiled(lambda x: outputs.append(watch(x, training=training)))
    graph = function.get_concrete_function(tf.TensorSpec(inputs.shape, inputs.dtype)).graph
    return watch, outputs[-1], dropped, graph


def _operation(op: tf.Operation) -> str | None:
    if op.type == "Minimum":
        limits = [tf.get_static_value(each) for each in op.inputs if each.shape.rank == 0]
        return next((f"relu{limit:g}" for limit in limits if limit is not None), None)
    return _RAW_OPERATIONS.get(op.type)


def _upstream_of(tensor: tf.Tensor, barriers: tuple[str, ...]) -> set[tf.Operation]:
    found, waiting = set(), [tensor.op]
    while waiting:
        if (op := waiting.pop()) not in found and op.type not in barriers:
            found.add(op)
            waiting += [each.op for each in op.inputs]
    return found


def _handle(variable: keras.Variable) -> int:
    """A mirrored variable is read from its first copy."""
    return id(compat.device_copies(variable)[0].handle)


def _place_in_code(call: LayerCall) -> int:
    """A functional model runs parallel layers in an order of its own. The order in which its
    author called them survives only in the numbers of their symbolic outputs."""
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


def _refuse_dtype(name: str, found: str) -> None:
    wanted = keras.config.floatx()
    error = Float64UnavailableError if wanted == "float64" else InputError
    raise error(f"The Keras model's {name} is {found}, not {wanted}. Leave its dtype unset.")
