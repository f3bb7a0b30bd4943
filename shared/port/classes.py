"""Gives modules of one structure one class, whose parameters are what they differ in."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from twinrun.shared.port.code import Slot, Source, class_identifier, identifier, literal, words_of
from twinrun.shared.port.program import Attribute, Constructor, Module, structure_of

_TAKEN_BY_TORCH = {
    *("add_module", "append", "apply", "bfloat16", "buffers", "call_super_init", "children"),
    *("compile", "cpu", "cuda", "double", "dump_patches", "eval", "extend", "extra_repr", "float"),
    *("forward", "get_buffer", "get_parameter", "get_submodule", "half", "insert", "ipu"),
    *("load_state_dict", "modules", "mtia", "named_buffers", "named_children", "named_modules"),
    *("named_parameters", "parameters", "pop", "register_buffer", "register_module"),
    *("register_parameter", "share_memory", "state_dict", "to", "train", "training", "type"),
    *("xpu", "zero_grad", "penalty", "constrain", "added_loss"),
}
_MAX_MULTIPLE = 8


def make_classes(model: Module) -> list[Module]:
    """One instance of each class, ready to be written. The model's own is the last."""
    model.class_name = class_identifier(model.class_name)
    taken = {model.class_name}
    root = Attribute("model", Constructor(""), module=model)
    groups: dict[Any, list[Attribute]] = defaultdict(list)
    for attribute in _inner_first(root):
        groups[structure_of(attribute)].append(attribute)
    classes = []
    for holders in groups.values():
        modules = [each.module for each in holders if each.module]
        for module in modules:
            if module.is_sequential:
                steps = module.bodies["training"].steps
                module.attributes = list(filter(None, (step.layer for step in steps)))
        _name_attributes(modules)
        first = modules[0]
        if first is not model:
            first.class_name = class_identifier(first.class_name, taken)
            taken.add(first.class_name)
        for module in modules:
            module.class_name = first.class_name
        columns = dict(sorted(_parameters(modules).items(), key=lambda each: not _is_size(each[0])))
        first.signature = list(columns)
        leading = sum(map(_is_size, columns))
        for index, holder in enumerate(holders):
            slots = [Slot(name, values[index]) for name, values in columns.items()]
            holder.constructor = Constructor(first.class_name, slots[:leading], slots[leading:])
        classes.append(first)
    return classes


def _is_size(name: str) -> bool:
    """Whether a parameter is a number of channels or features, which go first and by position."""
    return bool(re.search("channels|features|filters|units|dim$|(input|hidden)_size", name))


def _inner_first(attribute: Attribute) -> Iterator[Attribute]:
    if module := attribute.module:
        for each in module.attributes:
            yield from _inner_first(each)
        if not module.container:
            yield attribute


def _name_attributes(modules: list[Module]) -> None:
    """Each attribute keeps those words of its name that it has in all instances."""
    taken = set(_TAKEN_BY_TORCH)
    for attributes in zip(*(module.attributes for module in modules), strict=True):
        first, *others = (words_of(each.name) for each in attributes)
        common = [word for word in first if all(word in each for each in others)]
        if not any(word[0].isalpha() for word in common):
            common = [*words_of(attributes[0].constructor.callee.rpartition(".")[2]), *common]
        name = identifier("_".join(common), taken)
        taken.add(name)
        for each in attributes:
            each.name = name


def _constructor_slots(module: Module) -> Iterator[Slot]:
    for attribute in module.attributes:
        inner = attribute.module
        yield from (
            _constructor_slots(inner) if inner and inner.container else attribute.constructor.slots
        )


def _forward_slots(module: Module) -> list[Slot]:
    return [
        part for body in module.bodies.values() for part in body.parts() if isinstance(part, Slot)
    ]


def _parameters(modules: list[Module]) -> dict[str, list[Any]]:
    """Each parameter's value in each instance. The first instance's slots then hold their names."""
    first = modules[0]
    differing: dict[str, list[Slot]] = defaultdict(list)
    columns: dict[str, list[Any]] = {}
    rows = ([*_constructor_slots(each), *_forward_slots(each)] for each in modules)
    for column in zip(*rows, strict=True):
        values = [slot.value for slot in column]
        if len(set(map(literal, values))) > 1:
            differing[literal(values)].append(column[0])
            columns[literal(values)] = values
    in_forward = set(_forward_slots(first))
    sizes = {
        key: values
        for key, values in columns.items()
        if all(type(each) is int for each in values)
        and all(_is_size(x.name) or x.name == "groups" for x in differing[key])
    }
    multiples = {key: _as_multiple(key, sizes) for key in columns}
    names: dict[str, str] = {}
    for key in (each for each in columns if multiples[each][1] == each):
        stored = any(
            in_forward.intersection(differing[k]) for k in columns if multiples[k][1] == key
        )
        taken = {*names.values(), *_TAKEN_BY_TORCH, *(x.name for x in first.attributes if stored)}
        slots = [x for k in columns if multiples[k][1] == key for x in differing[k]]
        names[key] = identifier(_name_for([*differing[key], *slots], columns[key], modules), taken)
        first.stored += [names[key]] * stored
    for key, slots in differing.items():
        factor, base = multiples[key]
        for slot in slots:
            name = "self." * (slot in in_forward) + names[base]
            slot.value = Source(name if factor == 1 else f"{factor} * {name}")
    return {name: columns[key] for key, name in names.items()}


def _as_multiple(key: str, sizes: dict[str, list[int]]) -> tuple[int, str]:
    """The smallest of `sizes` that this one is a whole multiple of, and the factor."""
    for base in sorted(sizes, key=sizes.__getitem__) if key in sizes else ():
        factor = sizes[key][0] // (sizes[base][0] or 1)
        if 1 < factor <= _MAX_MULTIPLE and sizes[key] == [factor * each for each in sizes[base]]:
            inner, smallest = _as_multiple(base, sizes)
            return factor * inner, smallest
    return 1, key


def _name_for(slots: list[Slot], values: list[Any], modules: list[Module]) -> str:
    for name in modules[0].numbers:
        if [each.numbers.get(name) for each in modules] == values and not name.startswith("_"):
            return name
    names = [slot.name for slot in slots]
    both = any(name.replace("in_", "out_") in names for name in names if name.startswith("in_"))
    return re.sub("^(in|out)_", "", names[0]) if both else names[0]
