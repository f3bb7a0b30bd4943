"""Python expressions, built from parts. A model's text enters only as a name or a literal."""

import builtins
import keyword
import math
import re
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Protocol, runtime_checkable

_RESERVED = {*keyword.kwlist, *dir(builtins), "self", "torch", "nn", "F", "math", "keras_compat"}
_MAX_NAME = 60


class Source(str):
    """Code of twinrun's own, which is written as it stands."""


@dataclass(eq=False)
class Slot:
    """A value that becomes a constructor's parameter if instances of one class differ in it."""

    name: str
    value: Any


@dataclass(eq=False)
class Local:
    """A local variable. It gets its name when the function is written."""

    hint: str = ""
    fixed: bool = False
    """Its name is the hint, as for a parameter."""


@dataclass(frozen=True)
class Expression:
    """Text, with objects wherever a name or a value is not settled yet."""

    parts: tuple[Any, ...]

    @property
    def locals(self) -> list[Local]:
        return [part for part in self.parts if isinstance(part, Local)]

    def replaced(self, replacements: dict[Any, "Expression"]) -> "Expression":
        def pieces(part: Any) -> tuple[Any, ...]:
            found = None if isinstance(part, str) else replacements.get(part)
            if not found:
                return (part,)
            return found.parts if len(found.parts) == 1 else ("(", *found.parts, ")")

        return Expression(tuple(piece for part in self.parts for piece in pieces(part)))


@runtime_checkable
class HasParts(Protocol):
    @property
    def parts(self) -> tuple[Any, ...]: ...


def code(template: str, *arguments: Any) -> Expression:
    """Fills each `{}` in twinrun's own `template`. Spare parentheses go when it is written."""
    first, *texts = template.split("{}")
    parts: list[Any] = [first]
    for argument, text in zip(arguments, texts, strict=True):
        inner = _parts(argument)
        parts += [*inner, text] if isinstance(argument, Source) else ["(", *inner, ")", text]
    return Expression(tuple(parts))


def call(function: Any, *arguments: Any, **keywords: Any) -> Expression:
    """A call of an expression, or of a name given as `str`."""
    places = ["{}"] * len(arguments) + [f"{name}={{}}" for name in keywords]
    callee = Source(function) if isinstance(function, str) else function
    return code(f"{{}}({', '.join(places)})", callee, *arguments, *keywords.values())


def method(owner: Any, name: str, *arguments: Any, **keywords: Any) -> Expression:
    return call(code(f"{{}}.{name}", owner), *arguments, **keywords)


def _parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, HasParts):
        return value.parts
    if isinstance(value, Slot | Local):
        return (value,)
    if isinstance(value, list | tuple):
        ends = "[]" if isinstance(value, list) else "()"
        return code(ends[0] + "{}, " * len(value) + ends[1], *value).parts
    return (literal(value),)


def literal(value: Any) -> str:
    if isinstance(value, Source):
        return str(value)
    if isinstance(value, list | tuple):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if type(value) not in (bool, int, float, str, type(None)):
        raise TypeError(f"{value!r} is no literal.")
    return ascii(value)


def words_of(name: str) -> list[str]:
    """The lower-case ASCII words of any name."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", plain).lower())


def common_start(*sequences: Sequence[str]) -> tuple[str, ...]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return tuple(column[0] for column in columns)


def identifier(name: str, taken: Container[str] = (), default: str = "layer") -> str:
    """A name in snake case that hides nothing, and is not in `taken`."""
    words = words_of(name) or [default]
    if words[0][0].isdigit():  # ResNet's `1_conv` becomes `conv_1`.
        named = next((at for at, word in enumerate(words) if word[0].isalpha()), None)
        words = [default, *words] if named is None else words[named:] + words[:named]
    stem = "_".join(words)[:_MAX_NAME].rstrip("_")
    stem += "_" * (stem in _RESERVED or stem == "l")
    numbered = (f"{stem.rstrip('_')}_{number}" for number in range(2, 10**6))
    return stem if stem not in taken else next(each for each in numbered if each not in taken)


def class_identifier(name: str, taken: Container[str] = ()) -> str:
    stem = name
    if not (name.isascii() and name.isidentifier() and name[0].isupper()):
        stem = "".join(word.capitalize() for word in identifier(name, default="model").split("_"))
    stem = stem[:_MAX_NAME] + "Module" * (stem in _RESERVED | {"Tensor", "Path", "WEIGHTS"})
    numbered = (f"{stem}{'_' * stem[-1].isdigit()}{number}" for number in range(2, 10**6))
    return stem if stem not in taken else next(each for each in numbered if each not in taken)


def as_words(text: str) -> str:
    """A model's text, made safe for a comment or a docstring."""
    return " ".join(re.sub(r"[^\w.,:;()/=+' -]", " ", text, flags=re.ASCII).split())
