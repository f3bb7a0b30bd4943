"""How far apart a tensor is on the two sides."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from pydantic import computed_field

Stage = Literal[
    "workers",
    "data",
    "loop",
    "weights",
    "batch",
    "forward",
    "loss",
    "gradient",
    "statistics",
    "update",
    "state",
    "evaluation",
    "schedule",
    "settings",
    "probe",
]
STAGES: tuple[Stage, ...] = get_args(Stage)
"""The stages of a check, in the order in which a step goes through them. Only scripts have the
first three."""
_CHUNK = 2**16
"""So many differences stay in the cache, and those of a whole large tensor would not."""


@dataclass(frozen=True)
class Measure:
    """The difference between the sides in one tensor at one step, and its tolerance."""

    step: int
    stage: Stage
    layer: str
    tensor: str
    difference: float
    tolerance: float
    size: float
    """The reference's largest magnitude."""
    at_kink: bool = False
    """The tolerance was widened, because rounding can flip a ReLU or a maximum here."""

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.tensor}"

    @property
    def finite(self) -> bool:
        return math.isfinite(self.difference + self.tolerance + self.size)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float:
        """The difference as a multiple of the tolerance."""
        if not self.finite or (self.difference and not self.tolerance):
            return 1e300
        return self.difference and self.difference / self.tolerance

    @property
    def differs(self) -> bool:
        return self.ratio > 1

    def is_loose(self, size: float | None = None) -> bool:
        """Whether the tolerance is so large a share of the size that it could hide anything."""
        return self.tolerance > 0.1 * (self.size if size is None else size)


def first_differing(measures: list[Measure]) -> Measure | None:
    return next((measure for measure in measures if measure.differs), None)


def worst_by(measures: Iterable[Measure], key: Callable[[Measure], object]) -> list[Measure]:
    """The measure with the largest ratio among each group that shares a key."""
    worst: dict[object, Measure] = {}
    for each in measures:
        worst[key(each)] = max(worst.get(key(each), each), each, key=lambda measure: measure.ratio)
    return list(worst.values())


def magnitude(value: Any) -> float:
    array = np.asarray(value)
    return float(max(array.max(), -array.min())) if array.size else 0.0


def distance(value: Any, other: Any) -> float:
    """The largest difference of any element, so that one wrong value cannot hide among many."""
    value, other = np.broadcast_arrays(np.ravel(value), np.ravel(other))
    chunks = (slice(start, start + _CHUNK) for start in range(0, value.size, _CHUNK))
    return magnitude([magnitude(value[each] - other[each]) for each in chunks])


def best_factor(value: np.ndarray, basis: np.ndarray, tolerance: float) -> float | None:
    """The number that makes `basis` into `value`, if there is one and the fit is no accident."""
    if np.count_nonzero(basis) < 3:
        return None
    factor = float(np.vdot(value, basis) / np.vdot(basis, basis))
    return factor if distance(value, factor * basis) <= tolerance else None


def scale_factor(value: np.ndarray, basis: np.ndarray, tolerance: float) -> float | None:
    """As `best_factor`, but None for one so near to 1 that nobody can have written it."""
    factor = best_factor(value, basis, tolerance)
    return None if factor is None or abs(factor - 1) < 1e-5 else factor


def split_name(name: str) -> tuple[str, str]:
    """`conv_1/kernel` as its layer and its role."""
    layer, _, role = name.rpartition("/")
    return layer, role
