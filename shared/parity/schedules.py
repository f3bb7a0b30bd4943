"""The learning rate over the whole run, which is known without training it."""

import math
from dataclasses import dataclass

import numpy as np

from twinrun.shared.parity.measures import SAFETY, Cause, Measure
from twinrun.shared.parity.sides import Sides

LATE = 1000
"""From this step on, a rate that differs for one step alone changes nothing."""
_SMOOTH = 10
"""A schedule that changes more often than this is a curve, and no list of drops."""


@dataclass(frozen=True)
class Schedules:
    sides: Sides
    theirs: np.ndarray
    ours: np.ndarray
    """Each has a row for each group of parameters, and a column for each step."""

    @classmethod
    def of(cls, sides: Sides, theirs: np.ndarray, ours: np.ndarray) -> "Schedules":
        """A rate that has stopped changing holds; a scheduler may refuse to go past its end."""
        ends = [
            len(r[0]) for r in (theirs, ours) if len(r[0]) < 2 or np.ptp(r[:, -2:], axis=1).any()
        ]
        steps = min(ends, default=max(theirs.shape[1], ours.shape[1], LATE))

        def fitted(rates: np.ndarray) -> np.ndarray:
            return np.pad(rates[:, :steps], ((0, 0), (0, max(steps - rates.shape[1], 0))), "edge")

        return cls(sides, fitted(theirs), fitted(ours))

    @property
    def end_of_decay(self) -> float:
        """The step at which a smooth decay of the reference's has run its course. The same formula
        in PyTorch goes on from there, as a cosine does when it rises again."""
        changes = np.flatnonzero(np.diff(self.theirs[0]))
        ended = (
            len(changes) > _SMOOTH and self.theirs[0, changes[-1] + 1] < self.theirs[0, changes[-1]]
        )
        return float(changes[-1] + 1) if ended else math.inf

    def decay_ends_at(self, step: int) -> bool:
        """Give or take the steps that a cosine needs to rise out of the tolerance."""
        return self.end_of_decay < step <= 1.1 * self.end_of_decay + 2

    def compare(self, on_a_change: list[Cause]) -> tuple[Measure, list[Cause]]:
        """At the first step that differs, or else at the one that comes nearest to it.
        `on_a_change` are differences that wait for the first change of rate to show."""
        theirs = self.theirs if len(self.theirs) == len(self.ours) else self.theirs[:1]
        theirs, ours = np.broadcast_arrays(theirs, self.ours)
        # Keras computes schedules in float32, and a power's rounding grows with its exponent.
        exponent = 1 + np.cumsum(np.diff(theirs, prepend=theirs[:, :1]) != 0, axis=1)
        tolerance = SAFETY * 2.0**-24 * (np.abs(theirs).max() + exponent * np.abs(theirs))
        apart = np.abs(theirs - ours)
        outside, changes = ~(apart <= tolerance), np.flatnonzero(np.diff(theirs[0])) + 1
        # Keras's float32 can put a restart one step out.
        alone = outside & ~np.roll(outside, 1, axis=1) & ~np.roll(outside, -1, axis=1)
        alone[:, :LATE] = False
        outside, apart = outside & ~alone, np.where(alone, 0, apart)
        if on_a_change and len(changes) and not outside.any():
            old, new = map(float, theirs[0, changes[0] - 1 : changes[0] + 1])
            step, change = int(changes[0]) + 1, abs(new - old)
            return Measure(step, "schedule", "optimizer", "momentum", change, 0, old), on_a_change
        column = int(np.argmax(outside.any(axis=0) if outside.any() else apart.max(axis=0)))
        at = group, _ = int(np.argmax(apart[:, column])), column
        figures = float(apart[at]), float(tolerance[at]), float(theirs[at])
        measure = Measure(column + 1, "schedule", "optimizer", "learning rate", *figures)
        if not outside.any():
            return measure, []
        return measure, [self._cause(theirs[group], ours[group], column + 1)]

    def explain(self, observed: np.ndarray) -> list[Cause]:
        """`observed` is one tensor's rate at each checked step: their row, then ours."""
        apart = ~np.isclose(observed[0], observed[1], rtol=1e-5, atol=0)
        if not apart.any():
            return []
        planned = np.array([self.theirs[0], self.ours[0]])
        theirs, ours = planned if np.allclose(planned[:, : len(apart)], observed) else observed
        return [self._cause(theirs, ours, int(apart.argmax()) + 1)]

    def _cause(self, theirs: np.ndarray, ours: np.ndarray, step: int) -> Cause:
        both = self.sides.both(float(theirs[step - 1]), float(ours[step - 1]))
        workers = self.sides.workers

        def cause(kind: str, words: str, fix: str) -> Cause:
            return Cause(kind, f"the learning rate{words}: at step {step} it is {both}", fix)

        def close(one: np.ndarray, other: np.ndarray) -> bool:
            return len(one) > 0 and np.allclose(one, other, rtol=1e-4, atol=0)

        if workers > 1 and (close(theirs, ours * workers) or close(theirs * workers, ours)):
            words = " is scaled by the number of workers on one side only"
            return cause("rate_scaling", words, "Scale it on both sides or on neither.")
        if close(theirs * ours[0], ours * theirs[0]) and (theirs[0] or ours[0]):
            return cause("rate", " differs", "Use the same rate.")
        if close(theirs[1:], ours[:-1]) or close(theirs[:-1], ours[1:]):
            fix = "Keras counts the first step as step 0."
            return cause("schedule", "'s schedule is one step out", fix)
        if step <= 2 and any(len(rates) > 1 and rates[1] > rates[0] for rates in (theirs, ours)):
            fix = "Warm up from the same rate, over as many steps."
            return cause("warm_up", "'s warm-up differs", fix)
        fix = (
            "Use the same schedule. A scheduler is stepped after each step, but Lightning's after "
            "each epoch unless its own dict says interval='step'."
        )
        return cause("schedule", "'s schedule differs", fix)
