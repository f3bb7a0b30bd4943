"""The statistical tests that decide the verdict of a comparison over several seeds."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from runners.compare.equivalence import equivalence
from runners.compare.preflight import Preflight
from runners.compare.result import CompareResult, Criterion, EquivalenceCriterion
from runners.experiment import Experiment
from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Dataset, class_numbers
from twinrun.shared.errors import InputError
from twinrun.shared.train.results import Evaluation, RunResult
from twinrun.shared.train.run_folder import Run, command_of, read_result

Runs = dict[str, list[Run]]
"""By label, the reference first; each list has a run for each seed."""
Baseline = dict[int, Evaluation]

_ACCURACY_MARGIN_POINTS = 0.5
_LOSS_MARGIN_PERCENT = 5.0
_UNITS = {
    "accuracy": "points of accuracy",
    "loss": "percent less loss",
    "squared_error": "percent less squared error",
}


def read_baseline(name: str | None, data: Dataset) -> Baseline:
    """The final evaluation by seed of the run that `parity.baseline` names, or of its reference."""
    if not name:
        return {}
    command = command_of(folder := Path(name))
    result: RunResult | CompareResult
    if command == "run":
        result = read_result(folder, RunResult)
        evaluations = {result.seed: result.eval}
    elif command == "compare" and (result := read_result(folder, CompareResult)).runs:
        evaluations = dict(zip(result.seeds, next(iter(result.runs.values())).evals, strict=True))
    else:
        raise InputError(f"parity.baseline={name} must be a finished run or comparison.")
    if result.data_sha256 != data.sha256:
        raise InputError(f"parity.baseline={name} was trained on other data. Name another.")
    return evaluations


def step_losses(runs: list[Run]) -> np.ndarray:
    return np.array([[row.loss for row in run.steps] for run in runs])


class Criteria:
    """The tests of several seeds' runs: on their accuracy, or for a regression on their loss."""

    def __init__(self, experiment: Experiment, runs: Runs) -> None:
        data = experiment.data
        self._config = experiment.config
        self._runs = runs
        self._reference = next(iter(runs))
        self._evals = {label: [run.result.eval for run in each] for label, each in runs.items()}
        self._samples = self._evals[self._reference][0].samples
        self._targets = next(
            iter(members(data.eval.select(slice(self._samples)).targets)), np.empty(0)
        )
        accuracies = all(each.accuracy is not None for e in self._evals.values() for each in e)
        self._metric = "accuracy" if accuracies else "loss"
        default = _ACCURACY_MARGIN_POINTS if accuracies else _LOSS_MARGIN_PERCENT
        self._margin = self._config.parity.margin or default

    def apply(self, preflight: Preflight, baseline: Baseline) -> list[Criterion]:
        tests = [*self._learning(), *self._equivalence(), *self._baseline(baseline), *self._floor()]
        for index, test in enumerate(tests if preflight.replaced_loss_or_optimizer else ()):
            if test.verdict == "fail" and test.framework != self._reference:
                tests[index] = replace(test, verdict="inconclusive")
        return preflight.tests + tests

    def _learning(self) -> Iterator[Criterion]:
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

    def _equivalence(self) -> Iterator[Criterion]:
        """Two custom losses may differ, so with those the squared errors are tested too."""
        custom_loss = self._config.loss.tf or self._config.loss.torch
        reference = self._evals[self._reference]
        for label in list(self._runs)[1:]:
            yield self._tested("equivalence", label, reference, self._metric)
            outputs = (self._runs[each][0].description.output for each in (self._reference, label))
            alike = len({output.ends_in("sigmoid", "softmax") for output in outputs}) == 1
            if custom_loss and alike and self._have_squared_error(self._reference, label):
                yield self._tested("equivalence", label, reference, "squared_error")

    def _baseline(self, baseline: Baseline) -> Iterator[Criterion]:
        for label, runs in self._runs.items() if baseline else ():
            seeds = [run.config.seed for run in runs]
            paired = set(seeds) <= baseline.keys()
            others = [baseline[seed] for seed in seeds] if paired else [*baseline.values()]
            yield self._tested("baseline", label, others, self._metric, paired=paired)

    def _floor(self) -> Iterator[Criterion]:
        if (floor := self._config.parity.floor) is None:
            return
        if self._metric != "accuracy":
            raise InputError("parity.floor needs an accuracy, which these runs lack. Leave it out.")
        for label in self._runs:
            mean = self._mean(label, "accuracy")
            verdict, where = ("pass", "above") if round(mean, 12) >= floor else ("fail", "below")
            words = f"{label} reaches {mean:.2%}, {where} the floor of {floor:.2%} (parity.floor)."
            yield Criterion(test="floor", framework=label, verdict=verdict, words=words)

    def _no_better_than_a_constant(self) -> Iterator[tuple[str, str]]:
        for label in self._runs:
            if self._metric == "accuracy":
                share = np.bincount(class_numbers(self._targets)).max() / self._samples
                if 100 * (self._mean(label, "accuracy") - share) <= self._margin:
                    yield label, f"accuracy is not a margin above the majority class's {share:.2%}"
            elif self._have_squared_error(label):
                variance = self._targets.var(axis=0, dtype=np.float64).mean()
                gap = abs(self._mean(label, "squared_error") - variance)
                if 100 * gap <= self._margin * variance:
                    yield label, f"squared error is within the margin of the mean's, {variance:.4g}"

    def _have_squared_error(self, *labels: str) -> bool:
        return all(e.squared_error is not None for label in labels for e in self._evals[label])

    def _mean(self, label: str, metric: str) -> float:
        return fmean(getattr(each, metric) for each in self._evals[label])

    def _tested(
        self, kind: str, label: str, others: list[Evaluation], metric: str, paired: bool = True
    ) -> Criterion:
        """The equivalence test of `label` against `others`, which are the reference or baseline."""
        reference, candidate = self._evals[self._reference], self._evals[label]
        # Weight decay adds no penalty to the loss, so drop it, unless an older run lacks the field.
        every = [*reference, *candidate, *others]
        drop = metric == "loss" and all(each.penalty is not None for each in every)

        def values(evaluations: list[Evaluation]) -> np.ndarray:
            found = np.array([getattr(each, metric) for each in evaluations])
            return found - [e.penalty for e in evaluations] if drop else found

        scale = 100 if metric == "accuracy" else -100 / (abs(values(reference).mean()) or 1.0)
        against = scale * values(others)
        one_sided = kind == "baseline"
        margin = self._margin
        found = equivalence(
            scale * values(candidate) - (against if paired else against.mean()),
            margin,
            resolution=100 / self._samples if metric == "accuracy" else 0.0,
            better_is_fine=one_sided,
        )
        words = (
            f"{label} against {'the baseline' if one_sided else self._reference}: "
            f"{found.mean:+.2f} {_UNITS[metric]}, 90% interval {found.low:+.2f} to "
            f"{found.high:+.2f}, margin {'-' if one_sided else '±'}{margin:g}."
        )
        if found.verdict == "inconclusive":
            enough = f"About {found.seeds_needed}" if found.seeds_needed else "More than 1,000"
            words += f" {enough} seeds would decide it."
        return EquivalenceCriterion(
            test=kind, framework=label, margin=margin, words=words, **vars(found)
        )
