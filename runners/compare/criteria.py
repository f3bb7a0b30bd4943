"""The statistical tests that decide the verdict of a comparison over several seeds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np

from runners.compare.equivalence import equivalence
from runners.compare.inspection import Inspection
from runners.compare.result import CompareResult, Criterion, EquivalenceCriterion
from twinrun.shared.config.schema import Config
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.errors import InputError
from twinrun.shared.train.results import Evaluation, RunResult
from twinrun.shared.train.run_folder import Run, command_of, read_result

Runs = dict[str, list[Run]]
"""By label, the reference first; each list has a run for each seed."""

_ACCURACY_MARGIN_POINTS = 0.5
_LOSS_MARGIN_PERCENT = 5.0
_BASELINES: dict[str, type[RunResult | CompareResult]] = {
    "run": RunResult,
    "compare": CompareResult,
}
_UNITS = {
    "accuracy": "points of accuracy",
    "loss": "percent less loss",
    "squared_error": "percent less squared error",
}


def read_baseline(name: str, data: Dataset) -> dict[int, Evaluation]:
    """The final evaluation by seed of the run that `parity.baseline` names, or of its reference."""
    folder = Path(name)
    command = command_of(folder)
    result = read_result(folder, _BASELINES[command]) if command in _BASELINES else None
    if isinstance(result, RunResult):
        evaluations = {result.seed: result.eval}
    elif result and result.frameworks[0] in result.runs:
        evaluations = dict(zip(result.seeds, result.runs[result.frameworks[0]].evals, strict=True))
    else:
        raise InputError(f"parity.baseline={name} must be a finished run or comparison.")
    if result.data_sha256 != data.sha256:
        raise InputError(f"parity.baseline={name} was trained on other data. Name another.")
    return evaluations


@dataclass(frozen=True)
class Context:
    """What a verdict needs besides the runs."""

    inspection: Inspection
    data: Dataset
    baseline: dict[int, Evaluation]


def apply_criteria(config: Config, runs: Runs, context: Context) -> Iterator[Criterion]:
    yield from context.inspection.tests
    judge = _Judge(config, runs, context.data)
    tests = judge.learning(), judge.equivalence(), judge.baseline(context.baseline), judge.floor()
    for test in chain(*tests):
        excused = context.inspection.has_stand_ins and test.framework != next(iter(runs))
        yield replace(test, verdict="inconclusive") if excused and test.verdict == "fail" else test


def step_losses(runs: list[Run]) -> np.ndarray:
    return np.array([[row.loss for row in run.steps] for run in runs])


class _Judge:
    """Runs the tests on accuracy, or on the loss for a regression."""

    def __init__(self, config: Config, runs: Runs, data: Dataset) -> None:
        self._config = config
        self._runs = runs
        self._reference = next(iter(runs))
        self._evals = {label: [run.result.eval for run in each] for label, each in runs.items()}
        self._targets = data.eval.targets[: self._evals[self._reference][0].samples]
        self._measure = "accuracy" if data.classes else "loss"
        default = _ACCURACY_MARGIN_POINTS if data.classes else _LOSS_MARGIN_PERCENT
        self._margin = config.parity.margin or default

    def learning(self) -> Iterator[Criterion]:
        """Inconclusive for runs that learned nothing, since those agree whatever the port does."""
        from scipy import stats  # Slow to import.

        losses = step_losses(self._runs[self._reference])
        quarter = max(1, losses.shape[1] // 4)
        first, last = losses[:, :quarter].ravel(), losses[:, -quarter:].ravel()
        reasons = dict(self._no_better_than_a_constant())
        if not stats.mannwhitneyu(first, last, alternative="greater").pvalue < 0.001:
            reasons = {self._reference: "training loss did not clearly fall"} | reasons
        for label, reason in reasons.items():
            words = f"{label}'s {reason}, so agreement proves nothing."
            yield Criterion(test="learning", framework=label, verdict="inconclusive", words=words)

    def equivalence(self) -> Iterator[Criterion]:
        for label in list(self._runs)[1:]:
            for measure in self._measures(label):
                yield self._tested("equivalence", label, self._evals[self._reference], measure)

    def baseline(self, baseline: dict[int, Evaluation]) -> Iterator[Criterion]:
        for label, runs in self._runs.items() if baseline else ():
            seeds = [run.config.seed for run in runs]
            paired = set(seeds) <= baseline.keys()
            others = [baseline[seed] for seed in seeds] if paired else [*baseline.values()]
            yield self._tested("baseline", label, others, self._measure, paired=paired)

    def floor(self) -> Iterator[Criterion]:
        if (floor := self._config.parity.floor) is None:
            return
        for label in self._runs:
            mean = self._mean(label, "accuracy")
            reached = round(mean, 12) >= floor
            words = (
                f"{label} reaches {mean:.2%}, {'above' if reached else 'below'} the floor of "
                f"{floor:.2%} (parity.floor)."
            )
            verdict = "pass" if reached else "fail"
            yield Criterion(test="floor", framework=label, verdict=verdict, words=words)

    def _no_better_than_a_constant(self) -> Iterator[tuple[str, str]]:
        for label in self._runs:
            if self._measure == "accuracy":
                share = np.bincount(self._targets).max() / len(self._targets)
                if 100 * (self._mean(label, "accuracy") - share) <= self._margin:
                    yield label, f"accuracy is not a margin above the majority class's {share:.2%}"
            elif self._all_have("squared_error", label):
                variance = self._targets.var(axis=0, dtype=np.float64).mean()
                gap = abs(self._mean(label, "squared_error") - variance)
                if 100 * gap <= self._margin * variance:
                    yield label, f"squared error is within the margin of the mean's, {variance:.4g}"

    def _measures(self, label: str) -> Iterator[str]:
        """What to test. Two custom losses may differ, so squared errors are then tested too."""
        yield self._measure
        pair = self._runs[self._reference][0], self._runs[label][0]
        squashed = {run.description.output.ends_in("sigmoid", "softmax") for run in pair}
        custom_loss = self._config.loss.tf or self._config.loss.torch
        if (
            custom_loss
            and len(squashed) == 1
            and self._all_have("squared_error", self._reference, label)
        ):
            yield "squared_error"

    def _all_have(self, measure: str, *labels: str) -> bool:
        return all(
            getattr(each, measure) is not None for label in labels for each in self._evals[label]
        )

    def _mean(self, label: str, measure: str) -> float:
        return fmean(getattr(each, measure) for each in self._evals[label])

    def _tested(
        self, kind: str, label: str, others: list[Evaluation], measure: str, paired: bool = True
    ) -> Criterion:
        reference, candidate = self._evals[self._reference], self._evals[label]
        # Weight decay adds no penalty to the loss, so drop it, unless an older run lacks the field.
        every = [*reference, *candidate, *others]
        drop = measure == "loss" and all(each.penalty is not None for each in every)

        def values(evaluations: list[Evaluation]) -> np.ndarray:
            found = np.array([getattr(each, measure) for each in evaluations])
            return found - [e.penalty for e in evaluations] if drop else found

        scale = 100 if measure == "accuracy" else -100 / (abs(values(reference).mean()) or 1.0)
        against = scale * values(others)
        one_sided = kind == "baseline"
        margin = self._margin
        found = equivalence(
            scale * values(candidate) - (against if paired else against.mean()),
            margin,
            resolution=100 / len(self._targets) if measure == "accuracy" else 0.0,
            better_is_fine=one_sided,
        )
        words = (
            f"{label} against {'the baseline' if one_sided else self._reference}: "
            f"{found.mean:+.2f} {_UNITS[measure]}, 90% interval {found.low:+.2f} to "
            f"{found.high:+.2f}, margin {'-' if one_sided else '±'}{margin:g}."
        )
        if found.verdict == "inconclusive":
            enough = f"About {found.seeds_needed}" if found.seeds_needed else "More than 1,000"
            words += f" {enough} seeds would decide it."
        return EquivalenceCriterion(
            test=kind, framework=label, margin=margin, words=words, **vars(found)
        )
