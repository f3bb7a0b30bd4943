"""The learning rate over the whole run, which is known without training it."""

from dataclasses import dataclass

import numpy as np

from shared.parity.measures import SAFETY, Cause, Measure
from shared.parity.sides import Sides


@dataclass(frozen=True)
class Schedules:
    sides: Sides
    theirs: np.ndarray
    ours: np.ndarray
    """Each has a row for each group of parameters, and a column for each step."""

    @classmethod
    def of(cls, sides: Sides, theirs: np.ndarray, ours: np.ndarray) -> "Schedules":
        steps = min(theirs.shape[1], ours.shape[1])  # A scheduler may refuse to go past its end.
        return cls(sides, theirs[:, :steps], ours[:, :steps])

    def ends_by(self, step: int) -> bool:
        """Whether the reference's schedule has run its course, so that what follows is moot."""
        return bool(np.ptp(self.theirs[0, :step]) and not np.ptp(self.theirs[0, step:]))

    def compare(self, on_a_change: list[Cause]) -> tuple[Measure, list[Cause]]:
        """At the first step that differs, or else at the one that comes nearest to it.
        `on_a_change` are differences that wait for the first change of rate to show."""
        theirs = self.theirs if len(self.theirs) == len(self.ours) else self.theirs[:1]
        theirs, ours = np.broadcast_arrays(theirs, self.ours)
        # Keras computes schedules in float32, and a power's rounding grows with its exponent.
        steps = np.arange(1, ours.shape[1] + 1)
        tolerance = SAFETY * 2.0**-24 * (np.abs(theirs).max() + steps * np.abs(theirs))
        apart = np.abs(theirs - ours)
        outside, changes = ~(apart <= tolerance), np.flatnonzero(np.diff(theirs[0])) + 1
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
        fix = "Use the same schedule. A PyTorch scheduler is stepped after each step."
        return cause("schedule", "'s schedule differs", fix)
