"""Reads the graph of a traced pass: where each tensor came from, and what ran between layers."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from twinrun.shared.model.description import Flow, cap
from twinrun.shared.model.factories import users_line
from twinrun.shared.model.info import LISTED_OPERATIONS

SHAPE_OPS = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")  # They read no values.
_NAMED_OPS = (
    *("Relu", "Relu6", "Elu", "Selu", "Tanh", "Sigmoid", "Softmax", "LogSoftmax"),
    *("Mean", "Max"),
)
_UNLISTED_OPS = (
    *SHAPE_OPS,
    "Const",
    "Identity",
    "IdentityN",
    "Placeholder",
    "Cast",
    "Pack",
    "ReadVariableOp",
)


class Flows:
    """Finds a tensor's `Flow`: the layers that made it, and the operations applied since."""

    def __init__(self, inputs: list[tf.Tensor]) -> None:
        self._known: dict[Any, Flow] = {tensor.ref(): Flow() for tensor in inputs}
        self._handles = {inner.ref(): id(handle) for handle, inner in inputs[0].graph.captures}
        self._from_weights: dict[Any, set[int]] = {}  # The tensors that no data has gone into.
        self.read: set[int] = set()
        """The handles of the variables that are read outside the layers that were `set`."""
        self.applied_to: dict[int, tuple[str, ...]] = {}
        """By handle, the sources of the first data that such a variable is combined with."""
        self.transposes_input = False

    def set(self, tensors: list[tf.Tensor], flow: Flow) -> None:
        self._known |= {tensor.ref(): flow for tensor in tensors}

    def of(self, *tensors: tf.Tensor) -> Flow:
        for tensor in (each for each in tensors if each.ref() not in self._known):
            inputs = () if tensor.op.type in SHAPE_OPS else tensor.op.inputs
            flow = self.of(*inputs)
            self.set([tensor], flow.then(_operation(tensor.op)))
            weights = [self._from_weights.get(each.ref()) for each in inputs]
            handles = {handle for each in weights for handle in each or ()}
            if None in weights:
                self.applied_to = dict.fromkeys(handles, flow.sources) | self.applied_to
                self.transposes_input |= tensor.op.type == "Transpose" and not flow.sources
            else:
                handles |= {self._handles[ref] for ref in [tensor.ref()] if ref in self._handles}
                self._from_weights[tensor.ref()] = handles
                self.read |= handles
        flows = [self._known[tensor.ref()] for tensor in tensors]
        return Flow.merge([flow for flow in flows if flow != Flow()])


def _limit(op: tf.Operation) -> float | None:
    """The constant of a minimum or a maximum."""
    values = (tf.get_static_value(each) for each in op.inputs if each.shape.rank == 0)
    return next((float(each) for each in values if each is not None), None)


def _operation(op: tf.Operation) -> str | None:
    if op.type == "Minimum":  # A clip is a minimum next to a maximum.
        neighbours = (*(each.op for each in op.inputs), *op.outputs[0].consumers())
        rectified = any(each.type == "Maximum" and _limit(each) == 0 for each in neighbours)
        return cap(_limit(op), rectified=rectified)
    if op.type == "LeakyRelu":
        return f"leaky_relu({op.get_attr('alpha'):.6g})"
    if op.type == "Mean" and op.get_attr("keep_dims"):
        axes = np.ravel(tf.get_static_value(op.inputs[1])).tolist()
        if axes in ([-1], [op.inputs[0].shape.rank - 1]):
            return None  # It is a part of a normalization, and no pooling.
    return op.type.replace("Log", "log_").lower() if op.type in _NAMED_OPS else None


def threshold_of(draw: tf.Tensor) -> float | None:
    """The constant that a tensor is compared with, if any."""
    for op in draw.consumers():
        if op.type.startswith(("Less", "Greater")) and op.inputs[0] is draw:
            value = tf.get_static_value(op.inputs[1])
            return None if value is None or np.size(value) != 1 else float(np.ravel(value)[0])
    return None


def upstream_of(tensors: list[tf.Tensor], barriers: tuple[str, ...]) -> set[tf.Operation]:
    found = set()
    waiting = [tensor.op for tensor in tensors if tf.is_symbolic_tensor(tensor)]
    while waiting:
        if (op := waiting.pop()) not in found and op.type not in barriers:
            found.add(op)
            waiting += [each.op for each in op.inputs]
    return found


def assigned_handles(graph: tf.Graph) -> set[int]:
    """The variables that the graph may write to, itself or in a function or a branch."""
    reads = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")

    def writes(op: tf.Operation, handle: tf.Tensor) -> bool:
        if (read_only := compat.read_only_inputs(op)) is not None:
            return not any(op.inputs[index] is handle for index in read_only)
        return op.type not in reads

    return {
        id(handle)
        for handle, inner in graph.captures
        if inner.dtype == tf.resource and any(writes(op, inner) for op in inner.consumers())
    }


class _Logged(NamedTuple):
    """A call of one of Keras's own layers or operations."""

    words: str
    inputs: list[tf.Tensor]


class OperationLog:
    """Records the calls of Keras's layers and operations, to list them as the user wrote them."""

    def __init__(self, lines: dict[int, str]) -> None:
        self._lines = lines
        self._calls: dict[Any, _Logged] = {}
        self._left_in_inference = False
        self._asked_for_inference = 0
        self.dropout_switched_off: list[str] = []
        """Dropout layers that got `training=False` only because an earlier call was given it."""

    @contextmanager
    def active(self) -> Iterator[None]:
        call_operation = compat.Operation.__call__

        def logged(operation: Any, *args: Any, **kwargs: Any) -> Any:
            result = call_operation(operation, *args, **kwargs)
            self._log(operation, tf.nest.flatten([args, kwargs]), tf.nest.flatten(result))
            if getattr(operation, "rate", 0) and kwargs.get("training") is False:
                leaked = self._left_in_inference and not self._asked_for_inference
                self.dropout_switched_off += [operation.name] * leaked
            return result

        def watched(layer: Any, *args: Any, **kwargs: Any) -> Any:
            asks = kwargs.get("training") is False
            self._asked_for_inference += asks
            result = call_layer(layer, *args, **kwargs)
            self._asked_for_inference -= asks
            self._left_in_inference |= asks
            return result

        with patch.object(compat.Operation, "__call__", logged):
            call_layer = keras.layers.Layer.__call__  # Only now, since the two classes may be one.
            with patch.object(keras.layers.Layer, "__call__", watched):
                yield

    def leading_to(self, tensors: list[tf.Tensor], stop_at: Container[Any]) -> list[str]:
        """The last operations before the tensors, back to those in `stop_at`, in their order."""
        found: list[str] = []
        waiting = list(tensors)
        seen = set()
        while waiting and len(found) < LISTED_OPERATIONS:
            tensor = waiting.pop(0)
            if tensor.ref() in seen or tensor.ref() in stop_at:
                continue
            seen.add(tensor.ref())
            if call := self._calls.get(tensor.ref()):
                found.append(call.words)
                waiting += call.inputs
            elif (op := tensor.op).type not in SHAPE_OPS:
                if op.type not in _UNLISTED_OPS:
                    frames = (
                        (frame.filename, frame.lineno) for frame in reversed(list(op.traceback))
                    )
                    found.append(op.type + users_line(frames))
                waiting += op.inputs
        return found[::-1]

    def _log(self, operation: Any, inputs: list[Any], outputs: list[Any]) -> None:
        kind = type(operation)
        container = isinstance(operation, keras.layers.Layer) and compat.sublayers(
            operation, recursive=False
        )
        if compat.is_builtin(kind) and kind is not keras.layers.Lambda and not container:
            words = kind.__name__ + (self._lines.get(id(operation)) or users_line())
            call = _Logged(words, list(filter(tf.is_symbolic_tensor, inputs)))
            for output in filter(tf.is_symbolic_tensor, outputs):
                if not any(output is each for each in call.inputs):
                    self._calls[output.ref()] = call
