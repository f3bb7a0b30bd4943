"""An equivalence test (TOST) on paired differences, decided by their 90% confidence interval."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

_LEVEL = 0.95
"""The confidence level of each of the two one-sided tests."""
_MAX_SEEDS = 1000


@dataclass(frozen=True)
class Equivalence:
    """Whether the mean difference is within the margin, and its confidence interval."""

    verdict: str
    mean: float
    low: float
    high: float
    seeds_needed: int | None
    """If inconclusive: how many seeds would decide, were mean and deviation to stay as they are."""


@cache
def _half_widths() -> np.ndarray:
    """The interval's half-width for a standard deviation of 1, indexed by the number of seeds."""
    from scipy import stats  # Slow to import.

    seeds = np.arange(_MAX_SEEDS + 1).clip(min=2)
    return np.asarray(stats.t.ppf(_LEVEL, seeds - 1) / np.sqrt(seeds))


def equivalence(
    differences: ArrayLike, margin: float, *, resolution: float = 0.0, better_is_fine: bool = False
) -> Equivalence:
    """`resolution` is the step in which a score moves, such as one evaluation sample."""
    values = np.asarray(differences, dtype=np.float64)
    mean = float(values.mean())
    # A few rounded scores can tie by luck. The deviation is at least that of the rounding itself.
    deviation = max(float(values.std(ddof=1)), resolution / math.sqrt(6))
    upper = math.inf if better_is_fine else margin
    # The first entry is for the seeds at hand, and each further one for one seed more.
    half = deviation * _half_widths()[len(values) :]
    inside = (-margin < mean - half) & (mean + half < upper)
    outside = (mean + half < -margin) | (upper < mean - half)
    verdict = "pass" if inside[0] else "fail" if outside[0] else "inconclusive"
    deciding = len(values) + np.flatnonzero(inside | outside)
    needed = int(deciding[0]) if verdict == "inconclusive" and deciding.size else None
    return Equivalence(verdict, mean, mean - float(half[0]), mean + float(half[0]), needed)
