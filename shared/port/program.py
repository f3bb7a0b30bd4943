"""The PyTorch program between the emitters and its text: modules, their attributes and steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from twinrun.shared.port.code import Expression, Local, Slot, literal

Mode = Literal["training", "evaluation"]


class UnsupportedError(Exception):
    """Something that has no exact port. Its text is a noun phrase that says what."""


@dataclass
class Constructor:
    """A call that makes a module. An argument that has its default is not written."""

    callee: str
    positional: list[Slot] = field(default_factory=list)
    keywords: list[Slot] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def slots(self) -> list[Slot]:
        return self.positional + self.keywords

    def __str__(self) -> str:
        given = [
            f"{slot.name}={literal(slot.value)}"
            for slot in self.keywords
            if slot.name not in self.defaults or slot.value != self.defaults[slot.name]
        ]
        return f"{self.callee}({', '.join([*(literal(s.value) for s in self.positional), *given])})"


def construct(
    callee: str, required: dict[str, Any] | None = None, **optional: tuple[Any, Any]
) -> Constructor:
    """`required` arguments go by position. Each of the others is a value and its default."""
    return Constructor(
        callee,
        [Slot(*item) for item in (required or {}).items()],
        [Slot(name, value) for name, (value, _) in optional.items()],
        {name: default for name, (_, default) in optional.items()},
    )


@dataclass(frozen=True)
class Parameter:
    """A tensor in a layer's state dict, and the Keras variables that it is made from."""

    name: str
    """Within its attribute. Empty if the attribute is the tensor itself."""
    keys: tuple[str, ...]
    convert: Callable[..., np.ndarray] = np.asarray
    """From the variables' values to its own."""
    view: str = "{}"
    """A template for a view of it that has Keras's axes."""
    index: str = ""
    """A subscript for the view, if its rows or columns are not in Keras's order."""
    unused: bool = False
    """PyTorch's layer has it and Keras's does not, so it stays zero."""
    in_source: bool = False
    """The constructor's arguments give its values."""


@dataclass(eq=False)
class Attribute:
    """What a constructor assigns to `self`: a layer, a module of the port's own, or a tensor."""

    name: str
    constructor: Constructor
    parameters: list[Parameter] = field(default_factory=list)
    module: "Module | None" = None
    form: Literal["module", "parameter", "buffer"] = "module"
    mode: Literal["any", "follows", "evaluation"] = "any"
    """Whether it computes alike in both modes, follows the model's, or stays in evaluation."""
    comment: str = ""
    takes_features: bool = False
    """It is given its input with the axes in Keras's order."""
    is_sparse: bool = False

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self,)

    @property
    def has_weights(self) -> bool:
        inner = self.module.attributes if self.module else ()
        return bool(self.parameters) or any(each.has_weights for each in inner)


@dataclass(frozen=True)
class Read:
    """A variable in Keras's layout, wherever the module turns out to hold it."""

    key: str

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self,)


@dataclass(eq=False)
class Step:
    """An assignment in a function."""

    targets: list[Local]
    value: Expression
    pattern: str = ""
    """A template for the targets, if they are nested."""
    calls: Attribute | None = None
    as_module: Attribute | None = None
    """A layer that does the same, for a chain that is to be an `nn.Sequential`."""
    comment: str = ""
    draws: bool = False
    """It is random, or raises, so it keeps its place among the others."""
    loops: bool = False
    """`calls` is a list of modules, each of which takes the last one's result."""

    @property
    def layer(self) -> Attribute | None:
        return self.calls or self.as_module


@dataclass(eq=False)
class Body:
    """A function's parameters, steps and result."""

    inputs: list[Local]
    steps: list[Step]
    result: Expression
    added_losses: Expression | None = None

    @property
    def ends(self) -> list[Expression]:
        return [self.result, *filter(None, [self.added_losses])]

    @property
    def is_chain(self) -> bool:
        """Whether each step is a layer that takes the one before's result, and nothing else."""
        last = self.inputs
        for step in self.steps:
            plain = step.layer and not step.loops and not step.pattern and len(last) == 1
            if not plain or (step.calls and not _is_plain_call(step)):
                return False
            if set(step.value.locals) != set(last):
                return False
            last = step.targets
        layers = [step.layer for step in self.steps]
        alone = _text(self.result).strip("()") == "{}" and self.result.locals == last
        return alone and len(set(layers)) == len(layers) > 0 and not self.added_losses

    def structure(self) -> Any:
        """Equal for bodies that differ only in names and in slots' values."""
        shape_of = partial(shape_of_part, numbers={})
        inputs = tuple(map(shape_of, self.inputs))
        steps = tuple(
            (tuple(map(shape_of, [*step.value.parts, *step.targets])), step.pattern, step.loops)
            for step in self.steps
        )
        return inputs, steps, tuple(shape_of(part) for end in self.ends for part in end.parts)

    def parts(self) -> Iterator[Any]:
        for expression in (*(step.value for step in self.steps), *self.ends):
            yield from expression.parts

    def is_same_as(self, other: "Body") -> bool:
        def details(body: Body) -> list[Any]:
            held = (part for part in body.parts() if isinstance(part, Slot | Attribute | Read))
            return [part.value if isinstance(part, Slot) else part for part in held]

        return self.structure() == other.structure() and details(self) == details(other)


@dataclass(eq=False)
class Module:
    """One instance of a class of the port's own. A `container` is a stock list of such."""

    class_name: str
    attributes: list[Attribute] = field(default_factory=list)
    bodies: dict[Mode, Body] = field(default_factory=dict)
    """One if the modes are alike."""
    numbers: dict[str, Any] = field(default_factory=dict)
    """The Keras layer's attributes, which lend their names to the constructor's parameters."""
    container: bool = False
    functional: bool = False
    """It was a graph in Keras, in which repeated blocks have no class yet."""
    is_extracted: bool = False
    """It is one of those blocks, and was no layer in Keras."""
    doc: str = ""
    signature: list[str] = field(default_factory=list)
    """The constructor's parameters."""
    stored: list[str] = field(default_factory=list)
    """Those of them that `forward` reads."""

    @property
    def is_sequential(self) -> bool:
        return len(self.bodies) == 1 and self.bodies["training"].is_chain

    def list_attributes(self) -> None:
        """Sets `attributes` to those that the steps use, in their order."""
        parts = (part for body in self.bodies.values() for part in body.parts())
        self.attributes = list(dict.fromkeys(x for x in parts if isinstance(x, Attribute)))

    def modules(self) -> list["Module"]:
        """Itself and all that it holds. A parent comes after what it holds."""
        inner = (each.module for each in self.attributes if each.module)
        return [*(module for each in inner for module in each.modules()), self]


def shape_of_part(part: Any, numbers: dict[Any, int]) -> Any:
    """A part of an expression without its name or value. `numbers` has those seen before."""
    if isinstance(part, str):
        return part
    if isinstance(part, Slot):
        return Slot
    number = numbers.setdefault(part, len(numbers))
    return (number, structure_of(part)) if isinstance(part, Attribute) else number


def structure_of(attribute: Attribute) -> Any:
    """Equal for attributes that one line of a constructor could make."""
    if module := attribute.module:
        if module.container:
            return module.class_name, tuple(map(structure_of, module.attributes))
        return module.class_name, tuple(body.structure() for body in module.bodies.values())
    made = attribute.constructor
    return made.callee, attribute.form, tuple(slot.name for slot in made.slots)


def _text(expression: Expression) -> str:
    return "".join(part if isinstance(part, str) else "{}" for part in expression.parts)


def _is_plain_call(step: Step) -> bool:
    return _text(step.value).replace("(", "").replace(")", "") == "{}{}"


def pruned(body: Body) -> Body:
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
