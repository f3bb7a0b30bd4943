"""A model's inputs, targets or outputs, nested as `fit` takes them: one, a list, a dict or none."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
Nested: TypeAlias = T | list[T] | tuple[T, ...] | dict[str, T] | None
Arrays: TypeAlias = Nested[np.ndarray]


def named(nested: Any) -> dict[str, Any]:
    """The members by key, or by position from `0`. A lone member has the empty name."""
    if isinstance(nested, Mapping):
        return dict(nested)
    if isinstance(nested, list | tuple):
        return {str(index): member for index, member in enumerate(nested)}
    return {} if nested is None else {"": nested}


def members(nested: Any) -> list[Any]:
    """The members in their order. Unlike `tf.nest`, it does not sort a dict's keys."""
    return list(named(nested).values())


def packed_like(nested: Any, values: Iterable[Any]) -> Any:
    if isinstance(nested, Mapping):
        return dict(zip(nested, values, strict=True))
    return list(values) if isinstance(nested, list | tuple) else next(iter(values), None)


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    return packed_like(nested, map(function, members(nested)))
