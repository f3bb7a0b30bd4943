"""How far apart two tensors are, and how far apart rounding alone could put them."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from twinrun.shared.config.schema import Precision
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.train import rng

SAFETY = 16
"""A tolerance is this many times the noise, which is one random draw of a random quantity."""

Stage = Literal[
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
"""In the order in which a step goes through them."""


@dataclass(frozen=True)
class Rounding:
    unit: float
    """The relative error that a right port may have in any constant."""
    nudge: float
    """How far the weights are moved to measure what such an error does."""
    resolution: float
    """The spacing of the numbers themselves."""

    @classmethod
    def of(cls, precision: Precision) -> "Rounding":
        if precision == "float32":
            return cls(unit=2.0**-20, nudge=2.0**-20, resolution=2.0**-23)
        # Keras rounds some constants to float32. A nudge of that size would now and then flip a
        # ReLU and blur the tolerance, so a far smaller one is made and its effect scaled up.
        return cls(unit=2.0**-24, nudge=2.0**-40, resolution=2.0**-52)

    def noise(self, value: Any, nudged: Any) -> float:
        return distance(value, nudged) * self.unit / self.nudge

    def tolerance(self, noise: float, size: float) -> float:
        return SAFETY * (noise + self.unit * size)


@dataclass(frozen=True)
class Measure:
    """One tensor at one step, on both sides."""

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
    def finite(self) -> bool:
        return math.isfinite(self.difference + self.tolerance + self.size)

    @property
    def ratio(self) -> float:
        """Above 1 is a difference."""
        if not self.finite or (self.difference and not self.tolerance):
            return 1e300
        return self.difference and self.difference / self.tolerance

    @property
    def differs(self) -> bool:
        return self.ratio > 1

    def is_blunt(self, size: float | None = None) -> bool:
        """Whether its tolerance is so large a share of the size that it could hide anything."""
        return self.tolerance > 0.1 * (self.size if size is None else size)


@dataclass(frozen=True)
class Cause:
    kind: str
    words: str
    fix: str = ""


def magnitude(value: Any) -> float:
    array = np.asarray(value)
    return float(max(array.max(), -array.min())) if array.size else 0.0


def distance(value: Any, other: Any) -> float:
    """The largest difference of any element, so that one wrong value cannot hide among many."""
    return magnitude(np.ravel(value) - np.ravel(other))


def best_factor(value: np.ndarray, basis: np.ndarray, tolerance: float) -> float | None:
    """The number that makes `basis` into `value`, if there is one and the fit is no accident."""
    if np.count_nonzero(basis) < 3:
        return None
    factor = float(np.vdot(value, basis) / np.vdot(basis, basis))
    return factor if distance(value, factor * basis) <= tolerance else None


def nudged(weights: Tensors, amount: float, *purpose: object) -> Tensors:
    """Each weight times 1 + u, with u uniform within `amount`. Zeros, and so exact ties, stay."""
    moved = dict(weights)
    for name, value in weights.items():
        if name.endswith(STATISTICS):
            continue  # Both sides are handed the very same ones, and no constant rounds them.
        factor = rng.uniform(rng.stream(0, "nudge", name, *purpose), value.shape)
        moved[name] = (value + value * (factor * amount)).astype(value.dtype, copy=False)
    return moved


def split_name(name: str) -> tuple[str, str]:
    layer, _, tensor = name.rpartition("/")
    return layer, tensor
