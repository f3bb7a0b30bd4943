"""Findings, which are data, and the sentences that are made from them at the end of a check."""

import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from twinrun.shared.parity.sides import Pair, Sides

_LISTED = 6


class Finding:
    """Something that a check found: a cause of a difference, a doubt, a warning or a note.

    `words` and `fix` are `str.format` templates over `fields` and over `reference` and `candidate`,
    the frameworks' names. Code reads only `kind` and `fields`.
    """

    def __init__(self, kind: str, words: str, fix: str = "", /, **fields: Any) -> None:
        self.kind = kind
        self.words = words
        self.fix = fix
        self.fields = fields


@dataclass(frozen=True)
class Cause:
    """A finding in words, as `result.json` holds it."""

    kind: str
    words: str
    fix: str = ""


@dataclass(frozen=True)
class Accepted:
    """A difference that the user vouches for in `parity.accept`, as `result.json` holds it."""

    name: str
    difference: str


class Wording(string.Formatter):
    """Fills in findings' templates, with the user's names for layers in place of neutral ones.

    A `Pair` reads "1 in tf and 2 in torch", and a list "a, b". `{field:verbatim}` renames nothing.
    """

    def __init__(self, sides: Sides | Pair[str]) -> None:
        """The frameworks' names alone will do for findings that name no layer."""
        self._sides = sides if isinstance(sides, Sides) else None
        self._names = sides.names if isinstance(sides, Sides) else sides

    def cause(self, finding: Finding) -> Cause:
        fields = self._names._asdict() | finding.fields
        words, fix = (self.vformat(text, (), fields) for text in (finding.words, finding.fix))
        return Cause(finding.kind, words, fix)

    def text(self, finding: Finding) -> str:
        cause = self.cause(finding)
        return f"{cause.words} {cause.fix}".rstrip()

    def texts(self, findings: Iterable[Finding]) -> list[str]:
        return list(dict.fromkeys(map(self.text, findings)))

    def accepted(self, findings: Iterable[Finding]) -> list[Accepted]:
        causes = dict.fromkeys(map(self.cause, findings))
        return [Accepted(cause.kind, cause.words) for cause in causes]

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Finding):
            return self.cause(value).words
        if isinstance(value, Pair):
            both = zip(map(_shown, value), self._names, strict=True)
            value = " and ".join(f"{shown} in {name}" for shown, name in both)
        elif isinstance(value, list):
            shown = value[:_LISTED] if len(value) > _LISTED + 1 else value
            rest = f" and {len(value) - len(shown)} more" * (len(shown) < len(value))
            value = ", ".join(map(str, shown)) + rest
        if format_spec == "verbatim":
            return str(value)
        return re.sub(r"\b([a-z_]+_\d+)\b(?:/(\w+))?", self._renamed, format(value, format_spec))

    def _renamed(self, match: re.Match[str]) -> str:
        layer, role = match.groups()
        sides = self._sides
        if not sides or sides.config.model.built_in or not sides.reference.layer(layer):
            return match[0]
        return f"the {role} of {sides.title(layer)}" if role else sides.title(layer)


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else "unset" if value is None else str(value)
