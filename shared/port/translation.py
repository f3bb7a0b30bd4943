"""Runs the emitters over a graph, and groups their steps into modules as Keras's layers nest."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from twinrun.shared.data.arrays import members, named
from twinrun.shared.port import emitters
from twinrun.shared.port.code import Expression, Local, Slot, Source, call, code, identifier
from twinrun.shared.port.graph import Function, Graph, Node, Ref
from twinrun.shared.port.program import (
    Attribute,
    Body,
    Constructor,
    Mode,
    Module,
    Parameter,
    Read,
    Step,
    UnsupportedError,
    construct,
)
from twinrun.shared.port.writer import Order, Tensor, Writer, channels_first, keras_order

_UNNAMED = ("sequential", "functional", "model")
_IMAGE_CHANNELS = (1, 2, 3, 4)


@dataclass
class _Call:
    """The nodes and inner calls of one call of a layer that gets a class."""

    layer: int
    number: int
    items: list["Node | _Call"] = field(default_factory=list)

    @property
    def outputs(self) -> list[int]:
        return [value for item in self.items for value in item.outputs]

    @property
    def needs(self) -> list[int]:
        made = set(self.outputs)
        return list(dict.fromkeys(v for item in self.items for v in item.needs if v not in made))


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
    _scopes: dict[int, "_Scope"] = field(default_factory=dict)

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
        scope = _Scope(self, function, Module(""), (), is_module=False)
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
        scope = _Scope(self, self.graph.training, module, ())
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
        scope: "_Scope",
        inputs: dict[int, Local],
        orders: dict[int, Order],
        mode: Mode = "training",
    ) -> Body:
        function = scope.function
        writer = _writer(scope, inputs, orders)
        ends = [*members(function.outputs), *function.added_losses]
        self._emit(writer, scope, self._nested(function), ends, mode)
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
        return _pruned(Body(list(inputs.values()), writer.steps, result, added))

    def _nested(self, function: Function) -> list[Node | _Call]:
        top = _Call(0, 0)
        for node in (each for each in function.nodes if each.operation != "read"):
            inside = top
            for layer, number in (each for each in node.scope if each[0] not in self._inline):
                last = inside.items[-1] if inside.items else None
                if not (isinstance(last, _Call) and last.number == number):
                    inside.items.append(last := _Call(layer, number))
                inside = last
            inside.items.append(node)
        return top.items

    def _emit(
        self,
        writer: Writer,
        scope: "_Scope",
        items: list[Node | _Call],
        ends: list[int],
        mode: Mode,
    ) -> None:
        if scope.module.functional:
            items = list(_branch_by_branch(items, ends))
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
        self, writer: Writer, parent: "_Scope", item: _Call, outputs: list[int], mode: Mode
    ) -> None:
        layer = self.graph.layers[item.layer]
        function = parent.function
        self.claim(item.layer, parent.path)
        if item.layer not in self._scopes:
            name = re.sub(r"_\d+$", "", layer.name) if layer.functional else layer.class_name
            name = "Stack" if name in _UNNAMED else name
            module = Module(name, numbers=layer.settings, functional=layer.functional)
            self._scopes[item.layer] = _Scope(self, function, module, (*parent.path, item.layer))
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
        body = _pruned(Body(list(inputs.values()), inner.steps, returned))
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


@dataclass
class _Scope:
    """A module while it is being written: the `Owner` of its functions."""

    translation: Translation
    function: Function
    module: Module
    path: tuple[int, ...]
    is_module: bool = True
    orders: list[Order] = field(default_factory=list)
    results: list[Order] = field(default_factory=list)
    """This and `orders` are those of its outputs and inputs, which all its calls must have."""
    _attributes: dict[Any, Attribute] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.graph = self.translation.graph
        self.arrays = self.translation.arrays

    def attribute(self, key: Any, made: Attribute) -> Attribute:
        if not (made.parameters or made.module):  # Its padding may differ from call to call.
            key = key, str(made.constructor)
        for variable in (each for parameter in made.parameters for each in parameter.keys):
            if not self.graph.variables[variable].is_constant:
                self.translation.claim(variable, self.path)
        held = self._attributes.setdefault(key, made)
        if str(held.constructor) != str(made.constructor):
            raise UnsupportedError("a shared layer whose calls need different padding")
        return held

    def order_at_the_end(self, value: int) -> Order | None:
        returned = self.is_module and value in self.function.with_logits
        return self.translation.order_of(self.function, value) if returned else None

    def finish(self) -> None:
        """Settles where each weight is held, and lists the attributes in the order of their use."""
        module = self.module
        bodies = list(module.bodies.values())
        reads = [part for body in bodies for part in body.parts() if isinstance(part, Read)]
        replacements = {read: self._holder(read.key) for read in dict.fromkeys(reads)}
        for body in bodies:
            body.result = body.result.replaced(replacements)
            body.added_losses = body.added_losses and body.added_losses.replaced(replacements)
            for step in body.steps:
                step.value = step.value.replaced(replacements)
        if len(bodies) > 1 and bodies[0].is_same_as(bodies[1]):
            del module.bodies["evaluation"]
        module.list_attributes()

    def _holder(self, key: str) -> Expression:
        variable = self.graph.variables[key]
        if not variable.is_constant:
            self.translation.claim(key, self.path)
        for attribute in self._attributes.values():
            for parameter in (each for each in attribute.parameters if key in each.keys):
                if len(parameter.keys) > 1 or not parameter.view:
                    return self.translation.not_ported(
                        f"a use of {attribute.name}'s {variable.name}"
                    )
                tensor = code("{}.{}", attribute, Source(parameter.name))
                return code(parameter.view + parameter.index, tensor)
        kind = variable.value.kind
        dtype = None if kind == "float" else Source(f"torch.{'long' if kind == 'int' else kind}")
        sizes = [Slot("features", size) for size in variable.value.shape] or [Slot("shape", ())]
        made = replace(construct("torch.empty", dtype=(dtype, None)), positional=sizes)
        owner = None if variable.layer in (None, *self.path[-1:], 0) else variable.layer
        name = (
            variable.name if owner is None else f"{self.graph.layers[owner].name}_{variable.name}"
        )
        form = "parameter" if variable.trainable else "buffer"
        return Expression((Attribute(name, made, [Parameter("", (key,))], form=form),))  # type: ignore[arg-type]


def _writer(scope: _Scope, inputs: dict[int, Local], orders: dict[int, Order]) -> Writer:
    writer = Writer(scope)
    for index, local in inputs.items():
        value = scope.function.values[index]
        order = orders.get(index, keras_order(len(value.shape)))
        writer.tensors[index] = Tensor(Expression((local,)), value.shape, value.kind, order)
    return writer


def _branch_by_branch(items: Sequence[Node | _Call], ends: list[int]) -> Iterator[Node | _Call]:
    """Keras runs a graph level by level. People write one branch to its end, then the next."""
    makers = {value: at for at, item in enumerate(items) for value in item.outputs}
    done = set()
    waiting = [(makers[value], False) for value in reversed(ends) if value in makers]
    while waiting:
        at, is_ready = waiting.pop()
        if at in done:
            continue
        if is_ready:
            done.add(at)
            yield items[at]
        else:
            before = [(makers[v], False) for v in reversed(items[at].needs) if v in makers]
            waiting += [(at, True), *before]


def _pruned(body: Body) -> Body:
    """Without the steps whose results nothing needs, such as a state that is not returned."""
    needed = {local for end in body.ends for local in end.locals}
    kept: list[Step] = []
    for step in reversed(body.steps):
        if needed.intersection(step.targets):
            needed.update(step.value.locals)
            kept.append(step)

    def masks_an_input(step: Step) -> bool:
        given = step.value.locals
        return step.targets[0].hint == "mask" and bool(given) and all(x.fixed for x in given)

    # With its mask made first, an input's name is free for what follows.
    kept.reverse()
    kept.sort(key=lambda step: step.draws or not masks_an_input(step))
    return replace(body, steps=kept)
