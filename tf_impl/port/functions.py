"""Traces a function, and turns its recorded calls and remaining operations into nodes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.port.inventory import Inventory, plain, value_type
from tf_impl.port.recording import Call, Recorder
from twinrun.shared.data.arrays import mapped, members, named
from twinrun.shared.model.factories import users_line
from twinrun.shared.port.graph import Argument, Arithmetic, Function, Length, Node, Ref, Value

_PASSED_THROUGH = ("Identity", "EnsureShape", "CheckNumerics", "Snapshot")
_ASSIGNMENTS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_ARITHMETIC = ("AddV2", "Sub", "Mul", "FloorDiv", "FloorMod", "Maximum", "Minimum")
_MAX_LISTED = 16
"""A longer vector of integers is a tensor, and no shape or list of axes."""


def trace(
    function: Callable[..., Any],
    inputs: dict[str, Any],
    inventory: Inventory,
    layers: list[keras.layers.Layer] | None = None,
) -> Function:
    """Calls `function` with a `Recorder`, and with a tensor for each `TensorSpec` in `inputs`."""
    traced = []

    def run() -> None:
        recorder = Recorder(inventory)
        given = {
            name: mapped(lambda spec: tf.compat.v1.placeholder(spec.dtype, spec.shape), specs)
            for name, specs in inputs.items()
        }
        with recorder.active(layers or []):
            outputs = mapped(tf.convert_to_tensor, function(recorder, **given))
        traced.append(_Builder(recorder, inventory).function(given, outputs))

    compat.compiled(run).get_concrete_function()
    return traced[-1]


class _Builder:
    """Walks back from the outputs, so that only what they need is kept."""

    def __init__(self, recorder: Recorder, inventory: Inventory) -> None:
        self._recorder = recorder
        self._inventory = inventory
        self._positions = {op: at for at, op in enumerate(recorder.graph.get_operations())}
        self._values: list[Value] = []
        self._indices: dict[Any, int] = {}
        self._waiting: list[tf.Tensor] = []
        self._static: dict[Any, Argument] = {}

    def function(self, inputs: dict[str, Any], outputs: Any) -> Function:
        given = {name: mapped(self._index, tensors) for name, tensors in inputs.items()}
        self._waiting.clear()
        returned = mapped(self._index, outputs)
        losses = list(map(self._index, self._recorder.added_losses))
        losses += map(self._index, self._assignments())
        nodes: dict[Call | tf.Operation, tuple[int, Node]] = {}
        while self._waiting:
            tensor = self._waiting.pop()
            maker = self._recorder.made_by.get(tensor.ref(), tensor.op)
            if maker not in nodes:
                position = self._positions.get(tensor.op, len(self._positions))
                node = self._call(maker) if isinstance(maker, Call) else self._operation(maker)
                nodes[maker] = position, replace(node, scope=self._recorder.scope_at(position))
        return Function(
            values=self._values,
            inputs=given,
            nodes=[node for _, node in sorted(nodes.values(), key=lambda each: each[0])],
            outputs=returned,
            parameters={n: self._names(given) for n, given in self._recorder.arguments.items()},
            added_losses=losses,
            with_logits=[
                self._index(x) for x in map(self._with_logits, members(outputs)) if x is not None
            ],
        )

    def _names(self, arguments: dict[str, Any]) -> dict[int, str]:
        return {
            self._indices[source.ref()]: f"{name}_{key}" if key else name
            for name, given in arguments.items()
            for key, each in named(given).items()
            if tf.is_symbolic_tensor(each) and (source := self._source(each)).ref() in self._indices
        }

    def _with_logits(self, output: tf.Tensor) -> tf.Tensor | None:
        """The softmax or sigmoid behind an output, if Keras's cross-entropies would find it."""
        made_by = self._recorder.made_by
        while (call := made_by.get(output.ref())) and call.operation in ("with_mask", "same"):
            output = call.inputs[0]
        own = output.op.inputs[0] if call else output  # A call's outputs are copies.
        found = hasattr(output, compat.LOSS_ATTRIBUTES[0]) or own.op.type in ("Softmax", "Sigmoid")
        return output if found else None

    def _assignments(self) -> list[tf.Tensor]:
        """A hole for each weight that traced code changes, which the outputs would not show."""
        recorder = self._recorder
        inventory = self._inventory
        holes = []
        for op, position in list(self._positions.items()):
            if not op.type.startswith(_ASSIGNMENTS) or position in recorder.inside_calls:
                continue
            variable = inventory.variables.get(self._variable_behind(op.inputs[0]) or "")
            if variable and not isinstance(
                inventory.live[variable.layer or 0], keras.metrics.Metric
            ):
                reason = f"an assignment to the weight {variable.name}"
                holes.append(recorder.hole(reason, tf.TensorSpec(()), source=_source_of(op)))
                self._positions[holes[-1].op] = position
        return holes

    def _source(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor of which this one is a mere copy, or itself."""
        while tensor.ref() not in self._recorder.made_by and _changes_nothing(tensor.op):
            tensor.op.inputs[0].set_shape(tensor.shape)
            tensor = tensor.op.inputs[0]
        return tensor

    def _index(self, tensor: tf.Tensor) -> int:
        tensor = self._source(tensor)
        if tensor.ref() not in self._indices:
            self._indices[tensor.ref()] = len(self._values)
            self._values.append(value_type(tensor))
            self._waiting.append(tensor)
        return self._indices[tensor.ref()]

    def _call(self, call: Call) -> Node:
        return Node(
            operation=call.operation,
            inputs=list(map(self._argument, call.inputs)),
            keywords={name: self._argument(value) for name, value in call.keywords.items()},
            outputs=list(map(self._index, call.outputs)),
            layer=call.layer,
            source=call.source,
        )

    def _operation(self, op: tf.Operation) -> Node:
        outputs = [self._index(each) for each in op.outputs]
        node = Node(operation=op.type, outputs=outputs, source=_source_of(op))
        key = self._variable_behind(op.outputs[0])
        if op.type == "Const":
            key = self._inventory.constant(tf.get_static_value(op.outputs[0]))
        if key:
            return replace(node, operation="read", keywords={"key": key})
        if op.type == "Placeholder" or any(x.shape.rank is None for x in op.outputs):
            reason = "a tensor of unknown rank, or from outside the model"
            return replace(node, operation="hole", keywords={"reason": reason})
        # Types and counts follow from the tensors.
        names = [
            each.name for each in op.op_def.attr if "type" not in each.type and each.name != "N"
        ]
        return replace(
            node,
            inputs=list(map(self._argument, op.inputs)),
            keywords={name: plain(op.get_attr(name)) for name in names},
        )

    def _variable_behind(self, tensor: tf.Tensor) -> str | None:
        """The key of the variable that `tensor` stands for, or of the captured constant."""
        while tensor.op.type in ("ReadVariableOp", *_PASSED_THROUGH):
            tensor = tensor.op.inputs[0]
        if tensor.op.type != "Placeholder":
            return None
        captured = (outer for outer, inner in self._recorder.graph.captures if inner is tensor)
        if (outer := next(captured, None)) is None:
            return None
        if outer.dtype == tf.resource:
            return self._inventory.key_of_handle(outer)
        return self._inventory.constant(outer.numpy())

    def _argument(self, value: Any) -> Argument:
        if (
            isinstance(value, compat.Variable | tf.Variable)
            or np.size(_as_array(value)) > _MAX_LISTED
        ):
            value = tf.convert_to_tensor(value)
        if isinstance(value, list | tuple | tf.TensorShape):
            return list(map(self._argument, value))
        if not tf.is_tensor(value):
            return plain(value)
        if not tf.is_symbolic_tensor(value):
            value = tf.identity(value)
        known = self._known(value)
        return Ref(self._index(value)) if known is None else known

    def _known(self, tensor: tf.Tensor) -> Argument:
        """A scalar or a shape, as far as it follows from constants and lengths. Otherwise None."""
        if tensor.ref() not in self._static:
            count = tensor.shape.num_elements()
            listed = tensor.dtype.is_integer and count is not None and count <= _MAX_LISTED
            small = listed or (
                tensor.shape.rank == 0 and (tensor.dtype.is_floating or tensor.dtype.is_bool)
            )
            evaluated = small and tensor.ref() not in self._recorder.made_by
            self._static[tensor.ref()] = self._evaluate(tensor) if evaluated else None
        return self._static[tensor.ref()]

    def _evaluate(self, tensor: tf.Tensor) -> Argument:
        op = tensor.op
        if op.type == "Const":
            return plain(tf.get_static_value(tensor))
        if op.type in ("Shape", "ShapeN", "Size"):
            if (rank := (of := op.inputs[tensor.value_index]).shape.rank) is None:
                return None
            lengths = [of.shape[at] or self._length(of, at) for at in range(rank)]
            return _product(lengths) if op.type == "Size" else lengths
        operands: list[Any] = [self._known(each) for each in op.inputs]
        if op.op_def.is_stateful or not operands or None in operands:
            return None
        if all(isinstance(each, int | float) for each in tf.nest.flatten(operands)):
            return plain(_computed(op, operands)[tensor.value_index])
        if op.type == "Cast" and tensor.dtype.is_floating:
            return operands[0]
        return _on_lengths(op, operands, tensor.value_index) if tensor.dtype.is_integer else None

    def _length(self, tensor: tf.Tensor, axis: int) -> Length:
        return Length(self._index(tensor), axis)


def _as_array(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) else ()


def _source_of(op: tf.Operation) -> str:
    return users_line((frame.filename, frame.lineno) for frame in reversed(op.traceback))


def _changes_nothing(op: tf.Operation) -> bool:
    """A port computes in one float type, and with PyTorch's own integers."""
    if op.type == "Cast":
        narrows = op.outputs[0].dtype.size < min(op.inputs[0].dtype.size, 4)
        return not narrows and value_type(op.inputs[0]).kind == value_type(op.outputs[0]).kind
    return op.type in _PASSED_THROUGH


def _computed(op: tf.Operation, operands: list[Any]) -> list[np.ndarray]:
    """The results of an operation on constants."""
    attributes = {each.name: op.get_attr(each.name) for each in op.op_def.attr}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        pairs = zip(operands, op.inputs, strict=True)
        inputs = [tf.constant(value, each.dtype) for value, each in pairs]
        return list(session.run(compat.repeat_operation(op.type, attributes, inputs)))


def _product(factors: list[Any]) -> Argument:
    fixed = math.prod(each for each in factors if isinstance(each, int))
    free = [each for each in factors if not isinstance(each, int)]
    operands = free + [fixed] * (fixed != 1 or not free)
    return operands[0] if len(operands) == 1 else Arithmetic("Mul", operands)


def _on_lengths(op: tf.Operation, operands: list[Any], output: int) -> Argument:
    """The operations with which shapes are taken apart and put together."""
    first, *rest = operands
    fixed = all(isinstance(each, int) for each in tf.nest.flatten(rest))
    if op.type in ("Cast", *_PASSED_THROUGH):
        return first
    if op.type == "Pack" and not op.get_attr("axis"):
        return operands
    if op.type == "ConcatV2" and op.outputs[0].shape.rank == 1:
        return [length for each in operands[:-1] for length in each]
    if op.type == "Prod" and op.outputs[0].shape.rank == 0 and isinstance(first, list):
        return _product(first)
    if op.type in _ARITHMETIC and op.outputs[0].shape.rank == 0:
        return Arithmetic(op.type, operands)
    if fixed and op.type in (
        "StridedSlice",
        "GatherV2",
        "Unpack",
        "Reshape",
        "ExpandDims",
        "Slice",
    ):
        flat = tf.nest.flatten(first)
        positions = tf.nest.pack_sequence_as(first, range(len(flat)))
        chosen = _computed(op, [positions, *rest])[output].tolist()
        return tf.nest.map_structure(flat.__getitem__, chosen)
    return None
