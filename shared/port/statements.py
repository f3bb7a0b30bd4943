"""Writes a function's body: joins short steps into one line, and names the variables."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from twinrun.shared.port.code import Expression, Local, Slot, common_start, identifier, literal
from twinrun.shared.port.program import Attribute, Body, Step

_MAX_JOINED = 72
"""The characters that an expression may have, so that its line stays within ruff's 88."""


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def function_lines(bodies: list[Body]) -> list[str]:
    """The statements of a function. Two bodies are those of training and of evaluation."""
    parameters = [each.hint for each in bodies[0].inputs]
    first, *others = (list(_statements(body, parameters)) for body in bodies)
    if not others or first == others[0]:
        return first
    head = list(common_start(first, others[0]))
    while head and head[-1].startswith(("for ", "#")):
        head.pop()
    training, evaluation = (each[len(head) :] for each in (first, others[0]))
    tail = list(common_start(training[::-1], evaluation[::-1]))[::-1]
    while tail and tail[0].startswith(" "):
        tail.pop(0)
    training, evaluation = (each[: len(each) - len(tail)] for each in (training, evaluation))
    if not tail:
        return [*head, "if not self.training:", *indented(evaluation), *training]
    branches = ["if self.training:", *indented(training)] if training else []
    branches += ["else:" if training else "if not self.training:", *indented(evaluation)] * bool(
        evaluation
    )
    return head + branches + tail


def text_of(expression: Expression, names: Mapping[Any, str] = MappingProxyType({})) -> str:
    def written(part: Any) -> str:
        if isinstance(part, Attribute):
            return names.get(part) or f"self.{part.name}"
        if isinstance(part, Slot):
            return literal(part.value)
        return (
            names.get(part, part.hint if part.fixed else "x")
            if isinstance(part, Local)
            else str(part)
        )

    return ast.unparse(ast.parse("".join(map(written, expression.parts)), mode="eval"))


def _statements(body: Body, parameters: list[str]) -> Iterator[str]:
    ends = [Step([], each) for each in body.ends[::-1]]
    steps = _joined([*body.steps, *ends])
    names = _names(steps, dict(zip(body.inputs, parameters, strict=True)))
    for at, step in enumerate(steps, 1):
        if step.comment:
            yield f"# {step.comment}"
        targets = [names.get(each, "_") for each in step.targets]
        if step.loops:
            first = step.value.locals[0]
            if names[first] != targets[0]:
                yield f"{targets[0]} = {names[first]}"
            yield f"for block in {text_of(Expression((step.calls,)))}:"
            inside = names | {step.calls: "block", first: targets[0]}
            yield f"    {targets[0]} = {text_of(step.value, inside)}"
        elif targets:
            pattern = step.pattern.removesuffix(", " * (len(targets) > 1)) or "{}"
            assigned = pattern.format(*targets).replace("(_, _)", "_")
            yield f"{assigned} = {text_of(step.value, names)}"
        elif at < len(steps):
            yield f"self.added_loss = {text_of(step.value, names)}"
        else:
            text = text_of(step.value, names)
            is_tuple = isinstance(ast.parse(text, mode="eval").body, ast.Tuple)
            yield f"return {text[1:-1] if is_tuple else text}"


def _layers_in(expression: Expression) -> list[Attribute]:
    return [
        part for part in expression.parts if isinstance(part, Attribute) and part.form == "module"
    ]


def _is_light(layer: Attribute) -> bool:
    return bool(re.search("Norm|Dropout", layer.constructor.callee)) and not layer.module


def _joined(steps: list[Step]) -> list[Step]:
    """Puts a step into the next, if that alone uses it. A layer with weights starts a new line."""
    uses = Counter(local for step in steps for local in step.value.locals)
    done: list[Step] = []
    for step in steps:
        while done and not step.loops:
            last = done[-1]
            single = len(last.targets) == 1 and not (last.pattern or last.loops or last.comment)
            if not (single and uses[last.targets[0]] == 1 and last.targets[0] in step.value.locals):
                break
            joined = step.value.replaced({last.targets[0]: last.value})
            inner = _layers_in(last.value)
            is_heavy = any(each.has_weights and not _is_light(each) for each in inner)
            starts_a_line = step.calls and is_heavy and not _is_light(step.calls)
            both_call = (inner or last.draws) and (
                step.draws or set(_layers_in(step.value)) - {step.calls}
            )
            if starts_a_line or both_call or len(text_of(joined)) > _MAX_JOINED:
                break
            step = replace(step, value=joined, draws=step.draws or last.draws)
            done.pop()
        done.append(step)
    return done


@dataclass(eq=False)
class _Variable:
    """A name that several steps may assign to, one after the other."""

    name: str = ""
    hint: str = ""
    steps: list[Step] = field(default_factory=list)
    first: int = 0
    last: int = 0
    """It holds a value from the step `first` until the step `last` has used it."""

    def overlaps(self, other: "_Variable") -> bool:
        return other is not self and self.first < other.last and other.first < self.last


def _names(steps: list[Step], parameters: dict[Local, str]) -> dict[Any, str]:
    """The main line of a function is `x`. Branches beside it are named after their layers."""
    last_use = {local: at for at, step in enumerate(steps) for local in step.value.locals}
    fixed = {x: x.hint for x in last_use if x.fixed} | parameters
    main = _Variable("x")
    held = {x: main if name == "x" else _Variable(name) for x, name in fixed.items()}
    for at, step in enumerate(steps):
        for target in (each for each in step.targets if each in last_use):
            live = {held[x] for x in held if last_use.get(x, -1) > at}
            before, *others = [*dict.fromkeys(held[x] for x in step.value.locals)] or [main]
            if target.hint:
                variable = _Variable(hint=target.hint, first=at)
            elif main not in live:
                variable = main
            else:  # A branch keeps its name only while nothing else flows into it.
                goes_on = not (others or before in live or before.name or before.hint)
                variable = before if goes_on else _Variable(first=at)
            variable.steps.append(step)
            variable.last = last_use[target]
            held[target] = variable
    branches = [each for each in dict.fromkeys(held.values()) if not each.name]
    for branch in branches:
        beside = list(filter(branch.overlaps, branches))
        taken = {"x", "block", *fixed.values(), *(each.name for each in beside)}
        is_alone = all(each.hint for each in beside)
        branch.name = identifier(branch.hint or _suggestion(branch, steps, is_alone), taken)
    return {local: variable.name for local, variable in held.items()}


def _suggestion(branch: _Variable, steps: list[Step], is_alone: bool) -> str:
    if is_alone:
        waits = steps[branch.last - 1] is not branch.steps[-1]
        return "shortcut" if waits and " + " in text_of(steps[branch.last].value) else "out"
    layers = [layer for step in branch.steps for layer in _layers_in(step.value)]
    heavy = [each for each in layers if not _is_light(each) and each.has_weights]
    return "branch" if len(heavy) > 1 else (heavy or layers)[-1].name if layers else "y"
