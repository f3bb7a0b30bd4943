"""A Keras model and its training as data: what the Keras process exports for a port."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from typing_extensions import TypeAliasType

ARRAYS = "arrays.safetensors"
"""The values of the graph's variables, by key, in Keras's layouts."""
CONVERTED = "converted.safetensors"
"""The same by the port's names, in its layouts."""
STATE_DICT = "state_dict.pt"
KERAS_WEIGHTS = "keras.weights.h5"
Kind = Literal["float", "int", "bool"]
Shape = tuple[int | None, ...]
Scope = tuple[tuple[int, int], ...]
"""The calls inside which something ran, the outermost first: each a layer and its call's number."""


@dataclass(frozen=True)
class Value:
    """A tensor's type. None is a length that is left free, such as the batch size."""

    shape: Shape
    kind: Kind


@dataclass(frozen=True)
class Ref:
    """A tensor, by its position in `Function.values`."""

    value: int


@dataclass(frozen=True)
class Length:
    """The length of a tensor's axis, where that is free."""

    of: int
    axis: int


@dataclass(frozen=True)
class Arithmetic:
    """Arithmetic on lengths, by the name of TensorFlow's operation."""

    operation: str
    operands: "list[Argument]"


if TYPE_CHECKING:
    Argument: TypeAlias = "bool | int | float | str | Ref | Length | Arithmetic | list[Any] | None"
else:  # pydantic needs this form for a recursive type.
    Argument = TypeAliasType(
        "Argument", "bool | int | float | str | Ref | Length | Arithmetic | list[Argument] | None"
    )


@dataclass(frozen=True, kw_only=True)
class Node:
    """One call of a layer that has an emitter, or one operation."""

    operation: str
    """A Keras class, a function of Keras or TensorFlow, or the type of a TensorFlow operation."""
    inputs: list[Argument] = field(default_factory=list)
    keywords: dict[str, Argument] = field(default_factory=dict)
    outputs: list[int]
    layer: int | None = None
    """The layer that is called, by its position in `Graph.layers`."""
    scope: Scope = ()
    source: str = ""
    """The user's file and line, as ` (net.py:12)`."""

    @property
    def needs(self) -> list[int]:
        return list(dict.fromkeys(values_in([self.inputs, list(self.keywords.values())])))


@dataclass(frozen=True, kw_only=True)
class Function:
    """A trace: nodes in the order in which they ran, without those that no output needs."""

    values: list[Value]
    inputs: dict[str, Any]
    """By parameter, a value's position, or a list or dict of them."""
    nodes: list[Node]
    outputs: Any
    """A value's position, or a list or dict of them."""
    parameters: dict[int, dict[int, str]] = field(default_factory=dict)
    """By the number of a call in a `Scope`, the name under which it took each value."""
    added_losses: list[int] = field(default_factory=list)
    with_logits: list[int] = field(default_factory=list)
    """The results of a softmax or sigmoid in which a cross-entropy finds the logits."""


@dataclass(frozen=True)
class Spec:
    """One of Keras's initializers, regularizers, constraints, optimizers or schedules."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    function: Function | None = None
    """What it computes, if there is no emitter for its name."""


@dataclass(frozen=True, kw_only=True)
class Variable:
    """A weight, or an array that the model holds as a constant."""

    name: str
    layer: int | None
    value: Value
    is_constant: bool = False
    trainable: bool = False
    initializer: Spec | None = None
    """None if its values are loaded, or come from code that cannot be repeated."""
    regularizer: Spec | None = None
    constraint: Spec | None = None
    group: dict[str, Any] = field(default_factory=dict)
    """The optimizer's settings that are otherwise for this weight."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A layer or a model. Without an emitter, it is the scope of the nodes that it ran."""

    name: str
    class_name: str
    inline: bool = False
    """It gets no class of its own: a `Lambda`, or one of Keras's that has no weights."""
    functional: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """Its config if it has an emitter, and otherwise its attributes that are numbers."""
    variables: dict[str, str] = field(default_factory=dict)
    """By role, such as `kernel` or `query/bias`, each variable's key."""
    parts: list[int] = field(default_factory=list)
    """A recurrent layer's cells, or the directions of a `Bidirectional`."""


@dataclass(frozen=True, kw_only=True)
class Graph:
    """All that a port is written from."""

    layers: list[Layer]
    """The model is the first."""
    variables: dict[str, Variable]
    training: Function
    evaluation: Function
    of_any_length: list[Function] = field(default_factory=list)
    """Those two again with the sequences' lengths free, if the model declares no shapes."""
    loss: Function
    optimizer: Spec
    schedule: Spec | None
    squares_each_row: bool
    """Whether the optimizer updates a table otherwise if its gradient is sparse."""
    input_names: list[str]
    channels_first: bool
    one_hot_classes: int | None
    """Set if the data has class numbers and the loss takes them one-hot."""

    def is_read(self, key: str) -> bool:
        """Whether traced code uses the variable, apart from any call of its layer."""
        nodes = *self.training.nodes, *self.evaluation.nodes
        return any(node.operation == "read" and node.keywords["key"] == key for node in nodes)

    def is_gathered(self, key: str) -> bool:
        """Whether its only use is one look-up of rows by traced code, so its gradient is sparse."""
        nodes = self.training.nodes
        reads = {x.outputs[0] for x in nodes if x.operation == "read" and x.keywords["key"] == key}
        users = [node for node in nodes if reads.intersection(node.needs)]
        variable = self.variables[key]
        if len(users) != 1 or variable.regularizer or len(variable.value.shape) != 2:
            return False
        (user,) = users
        axis = user.keywords.get("axis", [*user.inputs[2:], 0][0])
        is_look_up = user.operation in ("take", "GatherV2", "ResourceGather") and axis == 0
        return is_look_up and variable.trainable and all(x.layer != variable.layer for x in nodes)

    @property
    def moves_axes(self) -> bool:
        return any(node.operation == "Transpose" for node in self.training.nodes)


@dataclass(frozen=True, kw_only=True)
class FitCall:
    """What a script gives `fit`, apart from its data."""

    epochs: int
    batch_size: int
    left_out: list[str]
    """The callbacks and arguments that may change the training, and have no port."""


def values_in(argument: Argument) -> Iterator[int]:
    if isinstance(argument, Ref):
        yield argument.value
    elif isinstance(argument, Length):
        yield argument.of
    elif isinstance(argument, Arithmetic | list):
        for each in argument if isinstance(argument, list) else argument.operands:
            yield from values_in(each)
