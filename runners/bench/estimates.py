"""Distribution-free confidence intervals for medians, since timing noise is far from normal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

CONFIDENCE = 0.9


@dataclass(frozen=True)
class Estimate:
    """A median and its confidence interval."""

    median: float
    low: float
    high: float
    confidence: float
    """The chance that the interval holds the true median. Below 90% for fewer than five values."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """The narrowest pair of order statistics that has the confidence, else the extremes."""
        ordered = sorted(values)
        count = len(values)

        def covered(dropped: int) -> float:
            return float(1 - 2 * sum(math.comb(count, k) for k in range(dropped + 1)) / 2**count)

        dropped = max((k for k in range(count // 2) if covered(k) >= CONFIDENCE), default=0)
        return cls(median(ordered), ordered[dropped], ordered[-1 - dropped], covered(dropped))

    @classmethod
    def of_ratios(cls, values: Sequence[float], others: Sequence[float]) -> "Estimate":
        """The median ratio, with the values paired by repeat, since a machine's speed drifts."""
        return cls.of([a / b for a, b in zip(values, others, strict=False)])

    def against_one(self) -> str:
        """What a speed ratio shows, in words."""
        if self.confidence < CONFIDENCE:
            return "too few repeats to tell"
        if self.low <= 1 <= self.high:
            return "no measurable difference"
        return "faster" if self.low > 1 else "slower"
