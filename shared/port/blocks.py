"""Finds the blocks that a flat graph repeats, and the runs of blocks that make a stage."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from twinrun.shared.port.code import Expression, Local, call, common_start, identifier, words_of
from twinrun.shared.port.program import Attribute, Body, Constructor, Module, Step, shape_of_part

_MAX_STEPS = 120
_LARGE_BLOCK = 8
"""Only a block of so many layers is worth a second input, as NASNet's cells have."""
_MIN_SAVED_LAYERS = 9
"""A plain chain of layers gets a class only if that saves so many lines of the constructor."""


@dataclass(frozen=True)
class _Run:
    """Consecutive steps of a body, of which only the last one's result is used later."""

    start: int
    end: int
    layers: int
    prefix: tuple[str, ...]
    """The words that its layers' names begin with, and no other's."""
    merges: bool
    inputs: int


def extract_blocks(model: Module) -> None:
    """Gives each repeated run of steps a module, the one that saves the most first."""
    numbers: dict[Any, int] = {}
    while True:
        alike = defaultdict(list)
        for module in model.modules():
            if module.functional and len(module.bodies) == 1:
                alike[module.bodies["training"].structure()].append(module)
        found: dict[int, list[tuple[list[Module], _Run]]] = defaultdict(list)
        for modules in alike.values():
            for number, run in _runs(modules[0].bodies["training"], numbers):
                places = found[number]
                if not places or places[-1][0] is not modules or places[-1][1].end <= run.start:
                    places.append((modules, run))
        best = max(
            found.values(), key=lambda x: (_worth(x), x[0][1].end - x[0][1].start), default=[]
        )
        if not best or not _worth(best)[1]:
            return
        for modules, run in reversed(best):
            for module in modules:
                _extract(module, run)


def _worth(places: list[tuple[list[Module], _Run]]) -> tuple[int, int]:
    """A rank, and the lines saved. Blocks that the names show come first, and plain chains last."""
    run = places[0][1]
    saved = (len(places) - 1) * run.layers
    is_named = all("".join(each.prefix)[:1].isalpha() for _, each in places)
    if run.layers > 2 and saved and (run.merges or is_named):
        return 1 if run.inputs > 1 else 2 + (run.merges and is_named), saved
    saved -= len(places) - 1
    return 0, saved * (saved >= _MIN_SAVED_LAYERS)


def _runs(body: Body, numbers: dict[Any, int]) -> Iterator[tuple[int, _Run]]:
    """Each run that could be a block, with a number that runs of the same structure share."""
    steps = body.steps
    last_use = {local: at for at, step in enumerate(steps) for local in step.value.locals}
    last_use |= {local: len(steps) for end in body.ends for local in end.locals}
    uses = Counter(part for part in body.parts() if isinstance(part, Attribute))
    names = [tuple(words_of(step.layer.name)) if step.layer else () for step in steps]
    totals = Counter(name[:length] for name in names for length in range(1, len(name) + 1))
    attached = [_is_attached(steps, at, last_use) for at in range(len(steps) + 1)]
    for last, final in enumerate(steps):
        number = layers = named = 0
        seen: dict[Any, int] = {}
        inputs: set[Local] = set()
        common: Any = None
        merges = False
        for start in range(last, max(last - _MAX_STEPS, -1), -1):
            step = steps[start]
            parts = step.value.parts
            escapes = start < last and any(last_use.get(x, 0) > last for x in step.targets)
            shared = any(uses[part] > 1 for part in parts if isinstance(part, Attribute))
            if escapes or shared or len(final.targets) > 1 or _is_block(step.calls):
                break
            shape = tuple(shape_of_part(part, seen) for part in (*step.targets, *parts))
            number = numbers.setdefault(
                (number, shape, step.pattern, _role(step)), len(numbers) + 1
            )
            inputs = inputs.difference(step.targets).union(step.value.locals)
            layers += bool(step.calls and step.calls.has_weights)
            merges |= len(_data(step.value.locals)) > 1
            if names[start]:
                named += 1
                common = common_start(common, names[start]) if named > 1 else names[start]
            following = steps[last + 1].value.locals if last + 1 < len(steps) else []
            is_branch = final.targets[0] in following and _is_merge(steps[last + 1])
            prefix = _numbered(tuple(common or ()))
            prefix = prefix if totals[prefix] == named and not is_branch else ()
            is_whole = prefix or not (attached[start] or attached[last + 1])
            fits = (
                layers > 1
                and len(_data(inputs)) <= 1 + (layers >= _LARGE_BLOCK)
                and last - start + 1 < len(steps)
            )
            if fits and is_whole and not (is_branch and inputs.intersection(following)):
                yield number, _Run(start, last + 1, layers, prefix, merges, len(_data(inputs)))


def _is_block(layer: Attribute | None) -> bool:
    return bool(layer and layer.module and layer.module.is_extracted)


def _role(step: Step) -> tuple[bool, ...]:
    """Tells a depthwise and a pointwise convolution from others, as a reader would."""
    slots = step.calls.constructor.slots if step.calls else ()
    return tuple(slot.value == 1 for slot in slots if slot.name in ("groups", "kernel_size"))


def _data(locals_: Any) -> set[Local]:
    return {each for each in locals_ if each.hint != "mask"}


def _is_merge(step: Step) -> bool:
    return not step.calls and len(_data(step.value.locals)) > 1


def _numbered(words: tuple[str, ...]) -> tuple[str, ...]:
    """Up to the last word that ends in a number, as in `block_3` and `block2a`."""
    while words and not re.search(r"\d[^d]?$|block\dd$", words[-1]):
        words = words[:-1]
    return words


def _is_attached(steps: list[Step], at: int, last_use: dict[Local, int]) -> bool:
    """Whether a step belongs with the one before it, as a normalization does with its layer."""
    if not 0 < at < len(steps):
        return False
    before, step = steps[at - 1], steps[at]
    if set(step.value.locals) != set(before.targets) or last_use[step.value.locals[0]] > at:
        return False
    callee, earlier = (
        each.calls.constructor.callee if each.calls else "" for each in (step, before)
    )
    pools = step.layer and "Pool" in str(step.layer.constructor)
    is_light = (step.as_module and not pools) or re.search("Norm|Dropout", callee)
    return bool(is_light or "Pad" in earlier or (not before.layer and not _is_merge(before)))


def _extract(parent: Module, run: _Run) -> None:
    body = parent.bodies["training"]
    steps = body.steps[run.start : run.end]
    made = {target for step in steps for target in step.targets}
    used = (local for step in steps for local in step.value.locals if local not in made)
    given = sorted(dict.fromkeys(used), key=lambda local: local.hint == "mask")
    inputs: dict[Local, Local] = {}
    for local in given:
        name = "mask" if local.hint == "mask" else "skip" if inputs else "x"
        inputs[local] = Local(identifier(name, [x.hint for x in inputs.values()]), fixed=True)
    for step in steps:
        step.value = step.value.replaced({old: Expression((new,)) for old, new in inputs.items()})
    layers = [step.layer for step in steps if step.layer]
    words = [tuple(words_of(layer.name)) for layer in layers]
    prefix = _numbered(common_start(*words)) if run.prefix else ()
    shared = len(prefix or common_start(*words))
    for layer, own in zip(layers, words, strict=True):
        layer.name = "_".join(own[shared:]) or _kind_of(layer)
    (result,) = steps[-1].targets
    inner = Body(list(inputs.values()), steps, Expression((result,)))
    block = Module(
        _class_name(inner), bodies={"training": inner}, functional=True, is_extracted=True
    )
    attribute = Attribute("_".join(prefix) or "block", Constructor(""), module=block)
    body.steps[run.start : run.end] = [Step([result], call(attribute, *given), calls=attribute)]
    for module in (block, parent):
        module.list_attributes()


def _kind_of(layer: Attribute) -> str:
    return re.sub(r"\dd$", "", layer.constructor.callee.rpartition(".")[2]) or "block"


def _class_name(body: Body) -> str:
    merges = [step for step in body.steps if _is_merge(step)]
    if not merges:
        return (
            "ConvBlock"
            if any("Conv" in str(s.calls.constructor) for s in body.steps if s.calls)
            else "Block"
        )
    operation = "".join(part for part in merges[-1].value.parts if isinstance(part, str))
    keeps_input = body.inputs[0] in merges[-1].value.locals
    if "+" in operation:
        return "ResidualBlock" if keeps_input else "ProjectionBlock"
    if "cat" in operation:
        return "DenseBlock" if keeps_input else "MixedBlock"
    return "Gate" if keeps_input and "*" in operation else "Block"


def group_stages(module: Module) -> None:
    """Puts modules that follow one another, and are numbered alike, into one list."""
    if len(module.bodies) > 1:
        return
    body = module.bodies["training"]
    uses = Counter(part for part in body.parts() if isinstance(part, Attribute | Local))
    stages: list[list[Step]] = []
    for step in body.steps:
        last = stages[-1][-1] if stages else None
        stage = _stage_name(step, uses)
        follows = last and stage and stage == _stage_name(last, uses) and uses[last.targets[0]] == 1
        if last and follows and step.value.locals == [*last.targets, *last.value.locals[1:]]:
            stages[-1].append(step)
        else:
            stages.append([step])
    body.steps = [_stage(steps, uses) if len(steps) > 1 else steps[0] for steps in stages]
    module.list_attributes()


def _stage_name(step: Step, uses: Counter[Any]) -> str:
    """`conv2` for ResNet's `conv2_block3`, `block2` for `block2a`, and `cells` for `cell_4`."""
    block = step.calls
    if not (block and block.module and uses[block] == 1 and len(step.targets) == 1):
        return ""
    stem = re.sub(r"_?\d+$|(?<=\d)[a-z]$", "", identifier(block.name))
    stem = re.sub(r"(?<=\d)_block$", "", stem)
    return stem + "s" * (not re.search(r"[\ds]$", stem))


def _stage(steps: list[Step], uses: Counter[Any]) -> Step:
    given = steps[0].value.locals
    loops = len(given) > 1
    blocks = list(filter(None, (step.calls for step in steps)))
    container = Module("nn.ModuleList" if loops else "nn.Sequential", blocks, container=True)
    stage = Attribute(_stage_name(steps[0], uses), Constructor(""), module=container)
    return Step(steps[-1].targets, call(stage, *given), calls=stage, loops=loops)
