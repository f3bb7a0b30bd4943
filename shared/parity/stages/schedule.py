"""The schedule stage: the learning rate over the whole run, which is known without training."""

from dataclasses import dataclass

import numpy as np

from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.tolerances import NOISE_FACTOR

LATE_STEP = 1000
"""From this step on, a rate that differs for one step alone changes nothing."""
_SMOOTH = 10
"""A schedule that changes more often than this is a curve, not a list of drops."""


@dataclass(frozen=True)
class Schedules:
    """The two sides' planned learning rates: a row a parameter group, and a column a step."""

    sides: Sides
    rates: Pair[np.ndarray]
    planned_steps: int
    """How many steps the longer one had to begin with."""

    @classmethod
    def of(cls, sides: Sides, rates: Pair[np.ndarray]) -> "Schedules":
        """Makes them equally long. A rate that has stopped changing holds from there on."""
        changing = [r.shape[1] for r in rates if r.shape[1] < 2 or np.ptp(r[:, -2:], axis=1).any()]
        steps = min(changing, default=max(LATE_STEP, *(each.shape[1] for each in rates)))
        columns = np.arange(steps)
        padded = rates.map(lambda each: each.take(columns, axis=1, mode="clip"))
        return cls(sides, padded, max(each.shape[1] for each in rates))

    def compare(
        self,
        evidence: Evidence,
        momentum_causes: list[Finding],
        *,
        checked_steps: int,
        run_length: int,
        updates_differ: bool,
        update_rtol: float,
    ) -> np.ndarray:
        """Returns the reference's rates, up to the step at which the sides part.

        Rates within `update_rtol` of each other give updates that agree.
        """
        measure, causes = self._measure(momentum_causes)
        rates = self.rates.reference[0]
        end = end_of_decay(rates)
        # A cosine needs some steps to rise out of the tolerance again.
        if measure.differs and max(run_length, end) < measure.step <= 1.1 * end + 2:
            words = "After the config's {steps:,} steps, {cause}."
            fix = "" if end <= run_length else "Set train.epochs to the length of your real run."
            late = Finding("schedule", words, fix, steps=run_length, cause=causes[0])
            (evidence.doubts if fix else evidence.warnings).append(late)
        elif not measure.differs or measure.step > checked_steps:
            evidence.add([measure], lambda: causes)
        elif not updates_differ and (cause := self._slow_parting(checked_steps, update_rtol)):
            evidence.add([measure], lambda: [cause])
        elif not updates_differ:
            words = (
                "The optimizers' schedules differ within the checked steps and yet their updates "
                "do not, so the rest of the run could not be compared."
            )
            evidence.doubts.append(Finding("schedule", words))
        if measure.differs:
            return np.asarray(rates[: measure.step - 1])
        from_config = all(info.recipe.follows_plan for info in self.sides.infos)
        if np.ptp(rates) and not from_config and "schedule" not in evidence.excused:
            words = "The rates agree over {steps:,} steps."
            evidence.note(Finding("schedule", words, steps=min(len(rates), self.planned_steps)))
        return np.asarray(rates)

    def causes_of(self, observed: np.ndarray) -> list[Finding]:
        """`observed` is one tensor's rate at each checked step, in a row for each side."""
        apart = ~np.isclose(observed[0], observed[1], rtol=1e-5, atol=0)
        if not apart.any():
            return []
        planned = np.array([each[0] for each in self.rates])
        rates = planned if np.allclose(planned[:, : len(apart)], observed) else observed
        return [self._cause(rates[0], rates[1], int(apart.argmax()) + 1)]

    def _slow_parting(self, checked_steps: int, update_rtol: float) -> Finding | None:
        """Names, where they are furthest apart, rates that begin too close for updates to show."""
        expected, actual = self._by_group()
        checked = np.s_[:, :checked_steps]
        if not np.allclose(actual[checked], expected[checked], rtol=update_rtol, atol=0):
            return None
        group, column = np.unravel_index(np.abs(expected - actual).argmax(), expected.shape)
        return self._cause(expected[group], actual[group], int(column) + 1)

    def _by_group(self) -> Pair[np.ndarray]:
        expected, actual = self.rates
        same_groups = len(expected) == len(actual)
        return Pair(*np.broadcast_arrays(expected if same_groups else expected[:1], actual))

    def _measure(self, momentum_causes: list[Finding]) -> tuple[Measure, list[Finding]]:
        """At the first step that differs, or else at the one that comes nearest to it.

        `momentum_causes` are differences that show at the first change of rate.
        """
        expected, actual = self._by_group()
        # Keras computes schedules in float32, and a power's rounding grows with its exponent.
        exponent = 1 + np.cumsum(np.diff(expected, prepend=expected[:, :1]) != 0, axis=1)
        tolerance = NOISE_FACTOR * 2.0**-24 * (np.abs(expected).max() + exponent * np.abs(expected))
        apart = np.abs(expected - actual)
        outside = ~(apart <= tolerance)
        # Keras's float32 can put a restart one step out.
        alone = outside & ~np.roll(outside, 1, axis=1) & ~np.roll(outside, -1, axis=1)
        alone[:, :LATE_STEP] = False
        outside &= ~alone
        apart[alone] = 0
        changes = np.flatnonzero(np.diff(expected[0])) + 1
        if momentum_causes and len(changes) and not outside.any():
            step = int(changes[0]) + 1
            old, new = map(float, expected[0, step - 2 : step])
            measure = Measure(step, "schedule", "optimizer", "momentum", abs(new - old), 0, old)
            return measure, momentum_causes
        column = int(np.argmax(outside.any(axis=0) if outside.any() else apart.max(axis=0)))
        group = int(np.argmax(apart[:, column]))
        off, allowed, size = (float(each[group, column]) for each in (apart, tolerance, expected))
        measure = Measure(column + 1, "schedule", "optimizer", "learning rate", off, allowed, size)
        causes = [self._cause(expected[group], actual[group], column + 1)] if outside.any() else []
        return measure, causes

    def _cause(self, expected: np.ndarray, actual: np.ndarray, step: int) -> Finding:
        def cause(kind: str, words: str, fix: str) -> Finding:
            rates = Pair(float(expected[step - 1]), float(actual[step - 1]))
            words = "the learning rate" + words + ": at step {step} it is {rates}"
            at = int(np.abs(expected - actual).argmax())
            widest = Pair(float(expected[at]), float(actual[at]))
            if np.isclose(*rates, rtol=0.01, atol=0) and not np.isclose(*widest, rtol=0.01, atol=0):
                words += ", and at step {later} {widest}"  # The first gap looks like rounding.
            return Finding(kind, words, fix, step=step, rates=rates, later=at + 1, widest=widest)

        def close(one: np.ndarray, other: np.ndarray) -> bool:
            return len(one) > 0 and np.allclose(one, other, rtol=1e-4, atol=0)

        config = self.sides.config
        workers = config.train.schedule_workers or config.layout.workers
        if workers > 1 and (close(expected, actual * workers) or close(expected * workers, actual)):
            words = " is scaled by the number of workers on one side only"
            return cause("rate_scaling", words, "Scale it on both sides or on neither.")
        if close(expected * actual[0], actual * expected[0]) and (expected[0] or actual[0]):
            return cause("rate", " differs", "Use the same rate.")
        if close(expected[1:], actual[:-1]) or close(expected[:-1], actual[1:]):
            fix = "Keras counts the first step as step 0."
            return cause("schedule", "'s schedule is one step out", fix)
        epoch = config.train.steps_per_epoch or 1
        sides = zip(self.sides.names, (expected, actual), (actual, expected), strict=True)
        for side, rates, others in sides if epoch > 1 else ():
            by_epoch = others[::epoch]
            if np.ptp(by_epoch) and close(by_epoch, rates[: len(by_epoch)]):
                words = f"'s schedule moves on after each batch in {side}, and not each epoch"
                return cause("schedule", words, "Step both schedules at the same interval.")
        if step <= 2 and any(len(each) > 1 and each[1] > each[0] for each in (expected, actual)):
            fix = "Warm up from the same rate, over as many steps."
            return cause("warm_up", "'s warm-up differs", fix)
        fix = (
            "Use the same schedule. A scheduler is stepped after each step, but Lightning's after "
            "each epoch unless its own dict says interval='step'."
        )
        return cause("schedule", "'s schedule differs", fix)


def end_of_decay(rates: np.ndarray) -> float:
    """The step after which a smooth decay holds its rate. PyTorch's cosine rises again there."""
    changes = np.flatnonzero(np.diff(rates))
    ended = len(changes) > _SMOOTH and rates[changes[-1] + 1] < rates[changes[-1]]
    return float(changes[-1] + 1) if ended else np.inf
