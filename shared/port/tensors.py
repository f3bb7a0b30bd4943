"""The tensors of a port's state dict, and short ways to refer to many of them in code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.shared.port.graph import Graph, Variable
from twinrun.shared.port.program import Attribute, Module, Parameter

MIN_FOR_A_LOOP = 3
_BASES = {
    "keras_compat.LSTM": "nn.LSTM",
    "keras_compat.GRU": "nn.GRU",
    "keras_compat.SimpleRNN": "nn.RNN",
    "keras_compat.SharedEmbedding": "nn.Embedding",
    "keras_compat.MaskedBatchNorm": "keras_compat.BatchNorm",
}


@dataclass(frozen=True, eq=False)
class Held:
    """One tensor of the state dict."""

    key: str
    attribute: Attribute
    parameter: Parameter
    variable: Variable
    values: np.ndarray
    owner: str
    """The class whose constructor makes its attribute."""

    @property
    def role(self) -> str:
        """Its name in the module that directly holds it."""
        return self.key.rpartition(".")[2]

    @property
    def holder(self) -> str:
        """That module's class, as `isinstance` finds it."""
        made = self.attribute.constructor
        if "." in self.parameter.name:  # It is in a stock layer inside this one.
            is_attention = "attention" in made.callee.lower()
            return "nn.Linear" if is_attention else f"nn.Conv{len(made.positional[2].value)}d"
        return _BASES.get(made.callee, made.callee) if self.parameter.name else self.owner

    @property
    def is_parameter(self) -> bool:
        is_buffer = self.attribute.form == "buffer" or self.role.startswith("running_")
        return not (is_buffer or self.variable.is_constant)


def held_by(model: Module, graph: Graph, arrays: dict[str, np.ndarray]) -> list[Held]:
    classes = {key: each.module.class_name for key, each in attributes_of(model) if each.module}
    return [
        Held(
            ".".join(filter(None, (key, parameter.name))),
            attribute,
            parameter,
            graph.variables[parameter.keys[0]],
            parameter.convert(*(arrays[each] for each in parameter.keys)),
            classes.get(key.rpartition(".")[0], model.class_name),
        )
        for key, attribute in attributes_of(model)
        for parameter in attribute.parameters
    ]


def attributes_of(module: Module, prefix: str = "") -> Iterator[tuple[str, Attribute]]:
    """Each attribute at any depth, with its dotted name."""
    for index, attribute in enumerate(module.attributes):
        key = prefix + (str(index) if module.container else attribute.name)
        yield key, attribute
        if attribute.module:
            yield from attributes_of(attribute.module, f"{key}.")


def reference(root: str, key: str) -> str:
    """The Python for a dotted name: `model.blocks[2].conv`."""
    words = filter(None, key.split("."))
    return root + "".join(f"[{word}]" if word.isdigit() else f".{word}" for word in words)


def fewest_names(chosen: Sequence[str], others: Sequence[str]) -> list[str]:
    """The fewest dotted names under which lie all of `chosen` and none of `others`."""

    def ancestors(key: str) -> list[str]:
        words = key.split(".")
        return [".".join(words[:length]) for length in range(len(words) + 1)]

    mixed = {ancestor for key in others for ancestor in ancestors(key)}
    return list(dict.fromkeys(next(a for a in ancestors(key) if a not in mixed) for key in chosen))


def by_class(tensors: Sequence[Held]) -> dict[tuple[str, str], list[Held]]:
    """By the class that holds them and their name in it."""
    groups = defaultdict(list)
    for each in tensors:
        groups[each.holder, each.role].append(each)
    return groups


def can_loop(group: Sequence[Held], every: Sequence[Held]) -> str | None:
    """The condition under which `module` in a loop holds one of a `by_class` group. None if the
    group is too small for a loop, or some modules of its class lack the attribute."""
    holder, role = group[0].holder, group[0].role
    modules = {each.key.rpartition(".")[0] for each in every if each.holder == holder}
    if len(group) < MIN_FOR_A_LOOP:
        return None
    if len(group) == len(modules) and not _is_stock_norm(holder):
        return ""
    return f"module.{role} is not None" if role in ("weight", "bias") else None


def _is_stock_norm(holder: str) -> bool:
    """Such a layer may have no weight at all, and then it is in no group."""
    return "." in holder and "Norm" in holder


def as_list(root: str, every: Sequence[Held], wanted: Sequence[Held]) -> str:
    """An expression for the list of the chosen tensors."""
    terms = []
    single = []
    for (holder, role), group in by_class(every).items():
        chosen = [each for each in group if each in wanted]
        condition = can_loop(group, every)
        if condition is not None and chosen == group:
            tests = " and ".join(filter(None, (f"isinstance(module, {holder})", condition)))
            terms.append(f"[module.{role} for module in {root}.modules() if {tests}]")
        else:
            single += chosen
    listed = ", ".join(reference(root, each.key) for each in every if each in single)
    return " + ".join(terms + [f"[{listed}]"] * bool(listed))
