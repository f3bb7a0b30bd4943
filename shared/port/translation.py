"""Runs the emitters over a graph, and groups their steps into modules as Keras's layers nest."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from twinrun.shared.data.arrays import members, named
from twinrun.shared.port import emitters
from twinrun.shared.port.calls import Call, branch_by_branch, nested
from twinrun.shared.port.code import Expression, Local, call, code, identifier
from twinrun.shared.port.graph import Function, Graph, Node, Ref
from twinrun.shared.port.program import (
    Attribute,
    Body,
    Constructor,
    Mode,
    Module,
    UnsupportedError,
    pruned,
)
from twinrun.shared.port.scope import Scope
from twinrun.shared.port.writer import Order, Tensor, Writer, channels_first, keras_order

_UNNAMED = ("sequential", "functional", "model")
_IMAGE_CHANNELS = (1, 2, 3, 4)


class _CannotNestError(Exception):
    """These layers cannot be classes: they share a weight, or their calls differ."""

    def __init__(self, layers: set[int]) -> None:
        self.layers = layers


@dataclass
class Translation:
    """The modules of a model, and what could not be ported."""

    graph: Graph
    arrays: dict[str, np.ndarray]
    holes: list[str] = field(default_factory=list)
    _inline: set[int] = field(default_factory=set)
    _holders: dict[Any, tuple[int, ...]] = field(default_factory=dict)
    _scopes: dict[int, Scope] = field(default_factory=dict)

    def model(self) -> Module:
        self._inline = {0, *(at for at, layer in enumerate(self.graph.layers) if layer.inline)}
        while True:
            self._holders.clear()
            self._scopes.clear()
            self.holes.clear()
            try:
                return self._model()
            except _CannotNestError as error:
                self._inline |= error.layers

    def free_function(self, function: Function, orders: dict[int, Order] | None = None) -> Body:
        """A function outside the model. `orders` are those of its inputs that are not Keras's."""
        scope = Scope(self, function, Module(""), (), is_module=False)
        inputs = {
            value: Local(
                f"{name}[{key!a}]"
                if isinstance(given, dict)
                else f"{name}[{key}]"
                if key
                else name,
                fixed=True,
            )
            for name, given in function.inputs.items()
            for key, value in named(given).items()
        }
        body = self._whole(scope, inputs, orders or {})
        return replace(body, inputs=[Local(name, fixed=True) for name in function.inputs])

    def is_image(self, function: Function, value: int) -> bool:
        """Whether an input or output of the model has its channels moved first."""
        described = function.values[value]
        if len(described.shape) != 4 or self.graph.channels_first:
            return False
        for node in (each for each in function.nodes if value in (*each.outputs, *each.needs)):
            is_scores = node.operation == "MultiHeadAttention" and value in node.outputs[1:]
            if is_scores or node.operation in ("Embedding", "ConvLSTM1D", "fold_time"):
                return False
        spatial = any(re.search("2D|resize", node.operation) for node in function.nodes)
        return spatial or described.shape[-1] in _IMAGE_CHANNELS

    def order_of(self, function: Function, value: int) -> Order:
        rank = len(function.values[value].shape)
        return channels_first(rank) if self.is_image(function, value) else keras_order(rank)

    def not_ported(self, words: str, *inputs: Any) -> Expression:
        """Notes a hole, and gives the call that raises there."""
        if words not in self.holes:
            self.holes.append(words)
        return call("keras_compat.not_ported", words, *inputs)

    def claim(self, key: Any, path: tuple[int, ...]) -> None:
        """Notes which module holds a weight or a layer. Two cannot."""
        other = self._holders.setdefault(key, path)
        if other != path:
            raise _CannotNestError(set(other) ^ set(path))

    def _model(self) -> Module:
        first = self.graph.layers[0]
        name = re.sub(r"(_[\d.]+)+$", "", first.name) if first.functional else first.class_name
        module = Module("Model" if name in _UNNAMED else name, functional=first.functional)
        scope = Scope(self, self.graph.training, module, ())
        for mode in ("training", "evaluation"):
            scope.function = function = getattr(self.graph, mode)
            given = function.inputs["inputs"]
            names = self._input_names(given)
            inputs = {
                v: Local(name, fixed=True) for v, name in zip(members(given), names, strict=True)
            }
            orders = {value: self.order_of(function, value) for value in inputs}
            module.bodies[mode] = self._whole(scope, inputs, orders, mode)
            if isinstance(given, dict) and names != list(given):
                module.bodies[mode].inputs = [Local("inputs", fixed=True)]
        for each in (scope, *self._scopes.values()):
            each.finish()
        return module

    def _input_names(self, given: Any) -> list[str]:
        if isinstance(given, dict):
            by_keyword = all(identifier(key) == key for key in given)
            return [key if by_keyword else f"inputs[{key!a}]" for key in given]
        names: list[str] = []
        declared = self.graph.input_names
        for name in (
            declared if len(declared) == len(members(given)) > 1 else ["x"] * len(members(given))
        ):
            names.append(
                identifier(re.sub(r"^(input_layer|keras_tensor)(_\d+)?$", "x", name), names)
            )
        return names

    def _whole(
        self,
        scope: Scope,
        inputs: dict[int, Local],
        orders: dict[int, Order],
        mode: Mode = "training",
    ) -> Body:
        function = scope.function
        writer = _writer(scope, inputs, orders)
        ends = [*members(function.outputs), *function.added_losses]
        self._emit(writer, scope, nested(function, self._inline), ends, mode)
        writer.node = Node(operation="return", outputs=[])
        outputs = [writer.tensor(writer.resolve(Ref(each))) for each in members(function.outputs)]
        if scope.is_module:
            pairs = zip(outputs, members(function.outputs), strict=True)
            outputs = [writer.arranged(x, self.order_of(function, value)) for x, value in pairs]
        else:
            outputs = list(map(writer.arranged, outputs))
        result = code("{}", tuple(outputs) if isinstance(function.outputs, list) else outputs[0])
        if isinstance(function.outputs, dict):
            items = [each for pair in zip(function.outputs, outputs, strict=True) for each in pair]
            result = code("{ " + "{}: {}, " * len(outputs) + "}", *items)
        losses = [writer.resolve(Ref(each)) for each in function.added_losses]
        terms = [code("{}.sum()", each) if each.rank else each for each in losses]
        added = code(" + ".join(["{}"] * len(terms)), *terms) if terms else None
        return pruned(Body(list(inputs.values()), writer.steps, result, added))

    def _emit(
        self,
        writer: Writer,
        scope: Scope,
        items: list[Node | Call],
        ends: list[int],
        mode: Mode,
    ) -> None:
        if scope.module.functional:
            items = list(branch_by_branch(items, ends))
        needs = [item.needs for item in items]
        for at, item in enumerate(items):
            if isinstance(item, Node):
                writer.tensors |= zip(item.outputs, self._node(writer, item), strict=True)
            else:
                wanted = {*ends, *(value for later in needs[at + 1 :] for value in later)}
                self._call(writer, scope, item, [v for v in item.outputs if v in wanted], mode)

    def _node(self, writer: Writer, node: Node) -> list[Tensor]:
        writer.node = node
        before = len(writer.steps)
        try:
            results = emitters.emit(writer)
        except (UnsupportedError, TypeError, ValueError, AttributeError, LookupError) as error:
            del writer.steps[before:]
            # The others come from a tensor where an emitter takes a number, and the like.
            is_named = isinstance(error, UnsupportedError)
            reason = str(error) if is_named else f"this use of {node.operation} ({error!r:.80})"
            return self._hole(writer, node, reason)
        values = (writer.function.values[each] for each in node.outputs)
        return [
            replace(result, shape=value.shape, kind=value.kind)
            for result, value in zip(results, values, strict=True)
        ]

    def _hole(self, writer: Writer, node: Node, reason: str) -> list[Tensor]:
        layers = self.graph.layers
        path = [layer for layer, _ in node.scope[1:]] + [node.layer] * (node.layer is not None)
        where = "/".join(layers[each].name for each in path or [0] if each is not None)
        class_name = layers[(path or [0])[-1] or 0].class_name
        place = f" in {where}, a {class_name}" if writer.owner.is_module else ""
        words = f"{reason}{place}{node.source}"
        taken = [writer.tensors[each] for each in node.needs if each in writer.tensors]
        value = self.not_ported(words, *taken)
        if len(node.outputs) == 1:
            return [writer.step(value, draws=True)]
        return writer.unpack(value, writer.outputs_like(), draws=True)

    def _call(
        self, writer: Writer, parent: Scope, item: Call, outputs: list[int], mode: Mode
    ) -> None:
        layer = self.graph.layers[item.layer]
        function = parent.function
        self.claim(item.layer, parent.path)
        if item.layer not in self._scopes:
            name = re.sub(r"_\d+$", "", layer.name) if layer.functional else layer.class_name
            name = "Stack" if name in _UNNAMED else name
            module = Module(name, numbers=layer.settings, functional=layer.functional)
            self._scopes[item.layer] = Scope(self, function, module, (*parent.path, item.layer))
        scope = self._scopes[item.layer]
        scope.function = function
        names = function.parameters.get(item.number, {})
        rank = {value: at for at, value in enumerate(names)}
        given = sorted(
            (v for v in item.needs if v in writer.tensors), key=lambda v: rank.get(v, len(rank))
        )
        arguments = [writer.tensors[value] for value in given]
        scope.orders = scope.orders or [each.order for each in arguments]
        if list(map(len, scope.orders)) != [each.rank for each in arguments]:
            raise _CannotNestError({item.layer})
        arguments = list(map(writer.arranged, arguments, scope.orders))
        inputs: dict[int, Local] = {}
        for value, each in zip(given, arguments, strict=True):
            name = "mask" if each.kind == "bool" else names.get(value, "x")
            name = "x" if re.fullmatch(r"inputs?(_0)?", name) or len(given) == 1 else name
            inputs[value] = Local(identifier(name, [x.hint for x in inputs.values()]), fixed=True)
        inner = _writer(scope, inputs, dict(zip(given, scope.orders, strict=True)))
        self._emit(inner, scope, item.items, outputs, mode)
        outputs.sort(key=function.added_losses.__contains__)
        results = [inner.tensors[value] for value in outputs]
        # An image leaves as it came, so that modules around it need no axes moved.
        image = [each.order for each in arguments[:1] if each.order == channels_first(4)]
        results = [inner.arranged(x, image[0]) if image and x.rank == 4 else x for x in results]
        returned = code("{}", tuple(results) if len(results) > 1 else results[0])
        body = pruned(Body(list(inputs.values()), inner.steps, returned))
        scope.results = scope.results or [each.order for each in results]
        earlier = scope.module.bodies.setdefault(mode, body)
        if not earlier.is_same_as(body) or scope.results != [each.order for each in results]:
            raise _CannotNestError({item.layer})
        attribute = parent.attribute(
            item.layer, Attribute(layer.name, Constructor(""), module=scope.module)
        )
        called = call(attribute, *arguments)
        if len(results) == 1:
            made = [writer.step(called, results[0], calls=attribute)]
        else:
            made = writer.unpack(called, results, calls=attribute)
        writer.tensors |= zip(outputs, made, strict=True)
        for value, *both in zip(outputs, results, made, strict=True):
            for local in (x for each in both for x in each.expression.locals if not x.fixed):
                local.hint = "added_loss" if value in function.added_losses else local.hint


def _writer(scope: Scope, inputs: dict[int, Local], orders: dict[int, Order]) -> Writer:
    writer = Writer(scope)
    for index, local in inputs.items():
        value = scope.function.values[index]
        order = orders.get(index, keras_order(len(value.shape)))
        writer.tensors[index] = Tensor(Expression((local,)), value.shape, value.kind, order)
    return writer
