"""The schema seen as dotted keys: finding a key, checking its value, building the `Config`."""

import dataclasses
import difflib
import math
import operator
import types
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from twinrun.shared.config.schema import Config
from twinrun.shared.errors import InputError

Flat = dict[str, Any]
"""Values by dotted key."""
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def _leaves(section: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, hint in get_type_hints(section, include_extras=True).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _leaves(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


KEYS = dict(_leaves(Config))
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
_MAPPINGS = [key for key, hint in KEYS.items() if get_origin(hint) is dict]


def suggestion(word: str, known: Collection[str]) -> str:
    """A "Did you mean ...?" to append to a message. Empty if no known word is near."""
    near = [each for each in known if each.endswith("." + word)]
    near = near or difflib.get_close_matches(word, known, n=1)
    if not near:
        by_ending = {each.rpartition(".")[2]: each for each in known}
        endings = difflib.get_close_matches(word.rpartition(".")[2], by_ending, n=1, cutoff=0.7)
        near = [by_ending[ending] for ending in endings]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Flat:
    """Values by the schema's dotted keys, from keys that are nested or dotted, in any case."""
    flat: Flat = {}
    for name, value in tree.items():
        written = f"{prefix}{name}".strip()
        key = written.lower()
        if key in _SECTIONS and isinstance(value, Mapping | None):
            found = flatten(value or {}, f"{key}.")
        elif key in _SECTIONS:
            inside = [each for each in KEYS if each.startswith(f"{key}.")]
            example = f"{key}.name" if f"{key}.name" in inside else inside[0]
            raise InputError(f"{key} is a group of keys. Set one of them, such as {example}.")
        elif key in _MAPPINGS and isinstance(value, Mapping):
            found = {f"{key}.{entry}": item for entry, item in value.items()}
        elif mapping := next((each for each in _MAPPINGS if key.startswith(f"{each}.")), None):
            found = {mapping + written[len(mapping) :]: value}
        elif key in KEYS:
            found = {key: value}
        else:
            hint = suggestion(key, [*KEYS, "experiment"]) or " `--help` lists the keys."
            raise InputError(f"Unknown key {written}.{hint}")
        if twice := flat.keys() & found.keys():
            raise InputError(f"{min(twice)} is set twice. Keep one.")
        flat |= found
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".", 2)
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def build(tree: Mapping[str, Any]) -> Config:
    return _convert(Config, tree, "")


def as_flat(config: Config) -> Flat:
    return flatten(dataclasses.asdict(config))


def _convert(hint: Any, value: Any, key: str) -> Any:
    """`value` as the type that `hint` names, or an error that says what `key` takes."""
    origin, arguments = get_origin(hint), get_args(hint)

    def wrong(wanted: str, advice: str = "") -> InputError:
        return InputError(f"{key} must be {wanted}, not {value!r}.{advice}")

    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints = get_type_hints(hint, include_extras=True)
        prefix = f"{key}." if key else ""
        return hint(**{name: _convert(hints[name], value[name], prefix + name) for name in value})
    if origin in (Union, types.UnionType):
        return None if value is None else _convert(arguments[0], value, key)
    if origin is Annotated:
        number = _convert(arguments[0], value, key)
        limits = {op: at for op in _BOUNDS if (at := getattr(arguments[1], op)) is not None}
        if not all(getattr(operator, op)(number, limit) for op, limit in limits.items()):
            raise wrong(" and ".join(f"{_BOUNDS[op]} {limit}" for op, limit in limits.items()))
        return number
    if origin is Literal:
        word = str(value).lower()
        if value is None or word not in arguments:
            raise wrong(f"one of {', '.join(arguments)}", suggestion(word, arguments))
        return word
    if origin is tuple:
        items = value.split(",") if isinstance(value, str) else value
        items = [items] if type(items) is int else items
        if not isinstance(items, list | tuple):
            raise wrong("a list in brackets")
        return tuple(_convert(arguments[0], item, key) for item in items)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise wrong("a mapping", f" Write {key}.NAME=VALUE.")
        return {name: _convert(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
    if hint is bool and not isinstance(value, bool):
        raise wrong("true or false")
    if hint is str:
        if type(value) not in (str, int) or value == "":
            raise wrong("text")
        return str(value)
    if hint in (int, float):
        with suppress(TypeError, ValueError, OverflowError):
            number = value if type(value) is int else float(value)
            fits = math.isfinite(number) and (hint is float or number == int(number))
            if fits and not isinstance(value, bool):
                return hint(number)
        raise wrong("a whole number" if hint is int else "a number, such as 0.001 or 1e-3")
    return value
