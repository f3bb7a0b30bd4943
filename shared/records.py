"""Dataclasses as JSON, validated against their annotations where they are read."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from twinrun.shared.errors import RecordError
from twinrun.shared.files import read_json, write_text

T = TypeVar("T")


def _make_adapter(kind: Any) -> TypeAdapter[Any]:
    # A dataclass takes no config of its own here, but does take that of a tuple around it.
    return TypeAdapter(tuple[kind], config=ConfigDict(ser_json_inf_nan="constants"))


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(_make_adapter)


def to_json(record: object) -> Any:
    """The record as dicts, lists and scalars. NaN and infinities stay floats."""
    return _adapter(type(record)).dump_python((record,), mode="json", by_alias=True)[0]


def from_json(
    kind: type[T], value: Any, source: object = "A message", *, strict: bool = False
) -> T:
    """A `kind` made from what `to_json` gave. `source` names it in the error.

    With `strict`, no value is converted: "4" is not a number.
    """
    try:
        if strict:
            record: T = _adapter(kind).validate_json(json.dumps([value]), strict=True)[0]
        else:
            record = _adapter(kind).validate_python((value,))[0]
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:])) or "the top level"
        found = "" if first["type"] == "missing" else f", not {type(first['input']).__name__}"
        raise RecordError(
            f"{source} is not as twinrun writes it: {field}: {first['msg']}{found}."
        ) from error
    return record


def save_record(path: Path, record: object) -> None:
    write_text(path, json.dumps(to_json(record)))


def load_record(kind: type[T], path: Path) -> T:
    return from_json(kind, read_json(path), path)
