"""What an emitter writes with: the steps of one function, on tensors whose axes may be moved."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from twinrun.shared.port.code import Expression, Local, Slot, Source, call, code, method
from twinrun.shared.port.graph import (
    Argument,
    Arithmetic,
    Function,
    Graph,
    Kind,
    Layer,
    Length,
    Node,
    Ref,
    Shape,
    Value,
)
from twinrun.shared.port.program import (
    Attribute,
    Constructor,
    Parameter,
    Read,
    Step,
    UnsupportedError,
)

Order = tuple[int, ...]
"""For each axis of a PyTorch tensor, the axis of Keras's tensor that it holds."""
_OPERATORS = {"AddV2": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%"}
_DTYPES = {"int": "torch.long", "bool": "torch.bool"}
MAX_INLINE_VALUES = 16


def keras_order(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else keras_order(rank)


def without(order: Order, axes: Sequence[int]) -> Order:
    """The order that is left when some of Keras's axes go."""
    kept = [axis for axis in order if axis not in axes]
    return tuple(sorted(kept).index(axis) for axis in kept)


@dataclass(frozen=True)
class Tensor:
    """A PyTorch expression for a Keras tensor."""

    expression: Expression
    shape: Shape
    """Keras's."""
    kind: Kind
    order: Order
    features: tuple[int, ...] | None = None
    """If an image was flattened with its channels first, the shape that Keras flattened."""

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.expression.parts

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def torch_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def dim(self, axis: int) -> int:
        """PyTorch's axis for one of Keras's. The last of Keras's stays -1 if it can."""
        found = self.order.index(axis % self.rank)
        return (
            -1 if found == self.rank - 1 > 1 or (axis == -1 and found == self.rank - 1) else found
        )

    def dims(self, axes: int | Sequence[int]) -> int | tuple[int, ...]:
        listed = [axes] if isinstance(axes, int) else axes
        if len(listed) == 1:
            return self.dim(listed[0])
        return tuple(sorted(self.order.index(axis % self.rank) for axis in listed))


class Owner(Protocol):
    """The module that a function belongs to, and what is known of the whole model."""

    graph: Graph
    arrays: dict[str, np.ndarray]
    function: Function
    is_module: bool

    def attribute(self, key: Any, made: Attribute) -> Attribute:
        """The attribute for this key: `made`, unless an earlier call made one."""

    def order_at_the_end(self, value: int) -> Order | None:
        """That in which the model returns the value, if it does."""


class Writer:
    """Collects a function's steps. `node` is what is being emitted."""

    node: Node

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.graph = owner.graph
        self.function = owner.function
        self.steps: list[Step] = []
        self.tensors: dict[int, Tensor] = {}
        self._reads = {n.outputs[0]: n for n in self.function.nodes if n.operation == "read"}
        self._arranged: dict[tuple[Expression, Order, Order], Tensor] = {}

    @property
    def layer(self) -> Layer:
        assert self.node.layer is not None
        return self.graph.layers[self.node.layer]

    @property
    def output(self) -> Value:
        return self.function.values[self.node.outputs[0]]

    def resolve(self, argument: Argument) -> Any:
        """A `Tensor` for a tensor, an `Expression` for a free length, and otherwise the literal."""
        if isinstance(argument, list):
            return list(map(self.resolve, argument))
        if isinstance(argument, Ref):
            if read := self._reads.get(argument.value):
                return self.weight(str(read.keywords["key"]))
            return self.tensors[argument.value]
        if isinstance(argument, Length):
            return self.length(self.resolve(Ref(argument.of)), argument.axis)
        if isinstance(argument, Arithmetic):
            operands = self.resolve(argument.operands)
            if symbol := _OPERATORS.get(argument.operation):
                return code(f" {symbol} ".join(["{}"] * len(operands)), *operands)
            return call(argument.operation[:3].lower(), *operands)
        return argument

    def length(self, x: Tensor, axis: int) -> Any:
        return x.shape[axis] or code("{}.shape[{}]", x, x.order.index(axis % x.rank))

    def weight(self, key: str) -> Tensor:
        variable = self.graph.variables[key]
        value = variable.value
        small = math.prod(size or 1 for size in value.shape) <= MAX_INLINE_VALUES
        if variable.is_constant and (small or not self.owner.is_module):
            return self.tensor(_short(self.owner.arrays[key]), value.kind)
        if not self.owner.is_module:
            raise UnsupportedError(f"a use of the weight {variable.name} outside the model")
        return Tensor(
            Expression((Read(key),)), value.shape, value.kind, keras_order(len(value.shape))
        )

    def tensor(self, value: Any, kind: Kind | None = None) -> Tensor:
        """Makes a tensor of a literal or a length, where PyTorch takes nothing else."""
        if isinstance(value, Tensor):
            return value
        array = np.array(value, object)
        first = array.flat[0] if array.size else 0
        kind = kind or (
            "bool" if isinstance(first, bool) else "float" if isinstance(first, float) else "int"
        )
        if kind == "float" and (like := self._example("float")):
            made = method(like, "new_tensor", value)
        else:
            made = call("torch.tensor", value, **self.placement(kind))
        return Tensor(made, array.shape, kind, keras_order(array.ndim))

    def dtype(self, kind: Kind) -> Any:
        """Floats follow the model, so that `double()` and `half()` work on it."""
        if kind != "float":
            return Source(_DTYPES[kind])
        if like := self._example("float"):
            return code("{}.dtype", like)
        has_weights = any(each.trainable for each in self.graph.variables.values())
        if self.owner.is_module and has_weights and not self.node.scope[1:]:
            return code("next(self.parameters()).dtype")
        return code("torch.get_default_dtype()")

    def placement(self, kind: Kind) -> dict[str, Any]:
        """The keywords for a new tensor."""
        like = self._example("float") or self._example()
        device = {"device": code("{}.device", like)} if like else {}
        return ({} if kind == "int" else {"dtype": self.dtype(kind)}) | device

    def _example(self, kind: Kind | None = None) -> Tensor | None:
        """A tensor at hand: one that the node takes, or else the latest."""
        taken = [self.tensors[each] for each in self.node.needs if each in self.tensors]
        at_hand = (*taken, *reversed(self.tensors.values()))
        return next(
            (x for x in at_hand if list(x.parts) == x.expression.locals and kind in (None, x.kind)),
            None,
        )

    def step(
        self,
        value: Expression,
        like: Tensor | None = None,
        order: Order | None = None,
        **details: Any,
    ) -> Tensor:
        """Assigns to a new local. It is shaped `like` a tensor, or else as the node's output."""
        made = like or self.outputs_like()[0]
        target = Local("mask" if made.kind == "bool" else "")
        self.steps.append(Step([target], value, **details))
        return replace(
            made, expression=Expression((target,)), order=made.order if order is None else order
        )

    def unpack(self, value: Expression, like: Sequence[Tensor], **details: Any) -> list[Tensor]:
        """Assigns to several new locals."""
        targets = [Local("mask" if each.kind == "bool" else "") for each in like]
        pattern = details.pop("pattern", "{}, " * len(like))
        self.steps.append(Step(targets, value, pattern, **details))
        pairs = zip(like, targets, strict=True)
        return [replace(each, expression=Expression((target,))) for each, target in pairs]

    def outputs_like(self, order: Order | None = None) -> list[Tensor]:
        """For `unpack`: the node's outputs."""
        values = (self.function.values[each] for each in self.node.outputs)
        return [
            Tensor(code(""), each.shape, each.kind, order or keras_order(len(each.shape)))
            for each in values
        ]

    def attribute(
        self,
        constructor: Constructor,
        parameters: Sequence[Parameter] = (),
        suffix: str = "",
        **details: Any,
    ) -> Attribute:
        """The module that stands for the node's layer, or for a part of it."""
        name = "_".join(filter(None, (self.layer.name, suffix)))
        made = Attribute(name, constructor, list(parameters), **details)
        return self.owner.attribute((self.node.layer, suffix), made)

    def apply(self, layer: Attribute, x: Tensor, *others: Any, **keywords: Any) -> Tensor:
        """Calls a module that keeps its input's order of axes."""
        return self.step(call(layer, x, *others, **keywords), x, calls=layer)

    def function_or_layer(
        self, value: Expression, x: Tensor, constructor: Constructor, suffix: str = ""
    ) -> Tensor:
        """A step that is written as `value`, unless it stands in an `nn.Sequential`."""
        if self.node.layer is None:
            return self.step(value, x)
        name = "_".join(filter(None, (self.layer.name, suffix)))
        return self.step(value, x, as_module=Attribute(name, constructor))

    def arranged(self, x: Tensor, order: Order | None = None) -> Tensor:
        """`x` with its axes in this order, which is Keras's unless given."""
        order = keras_order(x.rank) if order is None else order
        if x.order == order:
            return x
        if (key := (x.expression, x.order, order)) not in self._arranged:
            dims = [x.order.index(axis) for axis in order]
            moved = [at for at, dim in enumerate(dims) if at != dim]
            value = (
                method(x, "transpose", *moved) if len(moved) == 2 else method(x, "permute", *dims)
            )
            value = code("{}.T", x) if x.rank == 2 else value
            self._arranged[key] = self.step(value, x, order)
        return replace(self._arranged[key], shape=x.shape)

    def for_convolution(self, x: Tensor, data_format: str) -> Tensor:
        """`x` as PyTorch's convolutions and poolings take it."""
        is_first = data_format in ("channels_first", "NCHW", "NCDHW")
        return self.arranged(self.floating(x), None if is_first else channels_first(x.rank))

    def floating(self, x: Tensor) -> Tensor:
        if x.kind == "float":
            return x
        return self.step(method(x, "to", self.dtype("float")), replace(x, kind="float"))

    def aligned(self, operands: Sequence[Any]) -> tuple[list[Any], Order]:
        """Operands that broadcast as they do in Keras, and the order of their result."""
        operands = [self.tensor(each) if isinstance(each, list) else each for each in operands]
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if not tensors:
            tensors = [self.tensor(operands[0])]
            operands = [*tensors, *operands[1:]]
        lead = max(
            tensors,
            key=lambda x: (
                x.rank,
                x.shape[:1] == (None,),
                sum(n != 1 for n in x.shape),
                x.order == channels_first(x.rank),
            ),
        )

        def fitted(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return Slot("factor", x) if type(x) in (int, float) else x
            missing = lead.rank - x.rank
            wanted = without(lead.order, range(missing))
            x = self.arranged(x, wanted)
            index = ["None" if axis < missing else ":" for axis in lead.order]
            while index and index[0] == "None":  # Broadcasting adds these.
                index.pop(0)
            while index and index[-1] == ":":
                index.pop()
            return code(f"{{}}[{', '.join(index)}]", x) if "None" in index else x

        return list(map(fitted, operands)), lead.order


def _short(array: np.ndarray) -> Any:
    """An array's values, each float as the shortest that rounds to it."""
    return array.astype(str).astype(float).tolist() if array.dtype.kind == "f" else array.tolist()
