"""A module while it is being written, and where each of its weights is held."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from twinrun.shared.port.code import Expression, Slot, Source, code
from twinrun.shared.port.graph import Function
from twinrun.shared.port.program import (
    Attribute,
    Module,
    Parameter,
    Read,
    UnsupportedError,
    construct,
)
from twinrun.shared.port.writer import Order

if TYPE_CHECKING:
    from twinrun.shared.port.translation import Translation


@dataclass
class Scope:
    """A module while it is being written: the `Owner` of its functions."""

    translation: "Translation"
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
