"""Reads `torch_impl`'s Keras-exact pieces as text, and copies out those that a port needs."""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[3] / "torch_impl"
FILES = (
    *("compat", "sparse", "layers"),
    *(f"keras_compat/{name}" for name in ("layers", "attention", "recurrent", "weights", "losses")),
    *(
        "keras_compat/schedules",
        "optimizers/base",
        "optimizers/formulas",
        "keras_compat/optimizers",
    ),
)
"""Each uses only those before it."""
_HEADER = '"""What this port needs where PyTorch has no exact match for Keras."""'
REQUIRED = object()
"""The default of a parameter that has none."""


@dataclass(frozen=True)
class _Definition:
    node: ast.stmt
    text: str

    @property
    def uses(self) -> set[str]:
        found = list(ast.walk(self.node))
        names = [each for each in found if isinstance(each, ast.Name)]
        local = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        local |= {each.arg for each in found if isinstance(each, ast.arg)}
        return {each.id for each in names} - local


@cache
def _library() -> tuple[dict[str, _Definition], list[str]]:
    """The top-level definitions by name, and the imports of other packages."""
    definitions = {}
    imports = []
    for file in FILES:
        text = (FOLDER / f"{file}.py").read_text(encoding="utf-8")
        lines = re.sub(r"  # type: ignore\[.*\]", "", text).splitlines()
        nodes = ast.parse(text).body
        for node, following in zip(nodes, [*nodes[1:], None], strict=True):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imports += [ast.unparse(node)] * ("torch_impl" not in ast.unparse(node))
            elif name := name_of(node):
                start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                start -= lines[start - 2].startswith("#")
                end = following if isinstance(following, ast.Expr) else node  # Its docstring.
                definitions[name] = _Definition(node, "\n".join(lines[start - 1 : end.end_lineno]))
    return definitions, imports


def name_of(node: ast.stmt) -> str | None:
    target = getattr(node, "target", None) or [*getattr(node, "targets", ()), None][0]
    return getattr(node, "name", None) or getattr(target, "id", None)


def source_for(names: Iterable[str]) -> str:
    """A module with these definitions and all that they use. It imports more than it needs."""
    definitions, imports = _library()
    needed = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += definitions[name].uses & definitions.keys()
    texts = (each.text for name, each in definitions.items() if name in needed)
    return "\n".join([_HEADER, *dict.fromkeys(imports), *texts]) + "\n"


def defaults_of(name: str) -> dict[str, Any] | None:
    """The parameters of a function or a class, its bases' too. None if there is no such."""
    if not (found := _library()[0].get(name)):
        return None
    node = found.node
    if isinstance(node, ast.FunctionDef):
        return _defaults(node.args)
    defaults: dict[str, Any] = {}
    for base in getattr(node, "bases", ()):
        defaults |= defaults_of(ast.unparse(base)) or {}
    for member in getattr(node, "body", ()):
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            defaults |= _defaults(member.args)
        elif isinstance(member, ast.AnnAssign):
            defaults[ast.unparse(member.target)] = _value(member.value)
    return defaults


def _defaults(arguments: ast.arguments) -> dict[str, Any]:
    given = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    return {each.arg: _value(value) for each, value in zip(arguments.args, given, strict=True)}


def _value(node: ast.expr | None) -> Any:
    return REQUIRED if node is None else ast.literal_eval(node)
