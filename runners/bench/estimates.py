"""Medians with intervals that assume nothing of the noise, which on a shared machine is wild."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

CONFIDENCE = 0.9


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float
    confidence: float
    """That the true median lies between those two. Under five values it stays below 90%."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """The narrowest pair of order statistics that has the confidence, else the extremes."""
        ordered, count = sorted(values), len(values)

        def covered(dropped: int) -> float:
            return float(1 - 2 * sum(math.comb(count, k) for k in range(dropped + 1)) / 2**count)

        dropped = max((k for k in range(count // 2) if covered(k) >= CONFIDENCE), default=0)
        return cls(median(ordered), ordered[dropped], ordered[-1 - dropped], covered(dropped))

    @classmethod
    def of_ratios(cls, values: Sequence[float], others: Sequence[float]) -> "Estimate":
        """Paired by repeat, since a machine's speed drifts."""
        return cls.of([a / b for a, b in zip(values, others, strict=False)])

    def against_one(self) -> str:
        if self.confidence < CONFIDENCE:
            return "too few repeats to tell"
        if self.low <= 1 <= self.high:
            return "no measurable difference"
        return "faster" if self.low > 1 else "slower"
