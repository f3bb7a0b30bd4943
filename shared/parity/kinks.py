"""Gradients that differ only because rounding put a value on either side of a kink.

Where Keras rounds a constant, the two forward passes differ by about 1e-8. Among millions of ReLU
inputs one now and then lies nearer to zero than that, and its gradient is all or nothing.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.parity.measures import Measure, distance, nudged
from twinrun.shared.train.plan import Batch

_REACH = 128
"""A nudge moves a typical value, and must outreach the largest disagreement of any."""

Replica = Any


def jumps(
    replica: Replica, batch: Batch, weights: Tensors, forward: list[Measure]
) -> dict[str, float]:
    """How far each gradient jumps when the weights move by about as much as the two forward
    passes disagree. If they agree, or the gradients are random, nothing is excused."""
    reach = _REACH * max((each.difference / each.size for each in forward if each.size), default=0)

    def gradients_at(amount: float, direction: int) -> Tensors:
        replica.set_weights(nudged(weights, amount, "kink", direction))
        return replica.observe(batch, gradients=True).gradients

    here, again = gradients_at(0, 0), gradients_at(0, 0)
    found = dict.fromkeys(here, 0.0)
    if all(np.array_equal(here[name], again[name]) for name in here):
        for amount, direction in ((reach, 0), (-reach, 0), (reach, 1), (-reach, 1)):
            there = gradients_at(amount, direction)
            found = {name: max(found[name], distance(here[name], there[name])) for name in here}
    return found


def allowing(measures: list[Measure], jumps: dict[str, float]) -> list[Measure]:
    def widened(measure: Measure) -> Measure:
        tolerance = measure.tolerance + 2 * jumps[f"{measure.layer}/{measure.tensor}"]
        if measure.differs and measure.difference <= tolerance:
            return replace(measure, tolerance=tolerance, at_kink=True)
        return measure

    return list(map(widened, measures))
