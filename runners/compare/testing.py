"""The tests that make a comparison's verdict."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from runners.compare.equivalence import equivalence
from runners.compare.inspection import Inspection
from twinrun.shared.config.schema import Config
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.errors import InputError
from twinrun.shared.train.run_folder import Run, read_result

Runs = dict[str, list[Run]]
"""By label, the reference first; each list has a run for each seed."""
Test = dict[str, Any]

_ACCURACY_MARGIN_POINTS, _LOSS_MARGIN_PERCENT = 0.5, 5.0
_UNITS = {
    "accuracy": "points of accuracy",
    "loss": "percent less loss",
    "squared_error": "percent less squared error",
}


@dataclass(frozen=True)
class Baseline:
    folder: str
    evaluations: dict[int, dict[str, Any]]
    """By seed."""

    @classmethod
    def open(cls, folder: str, data: Dataset) -> "Baseline":
        result = read_result(Path(folder))
        if result.get("command") == "run":
            evaluations = {result["seed"]: result["eval"]}
        elif result.get("command") == "compare" and result["frameworks"][0] in result["runs"]:
            reference = result["runs"][result["frameworks"][0]]
            evaluations = dict(zip(result["seeds"], reference["evals"], strict=True))
        else:
            raise InputError(f"parity.baseline={folder} must be a finished run or comparison.")
        if result["data_sha256"] != data.sha256:
            raise InputError(f"parity.baseline={folder} was trained on other data. Name another.")
        return cls(folder, evaluations)


@dataclass(frozen=True)
class Context:
    """What a verdict needs besides the runs."""

    inspection: Inspection
    data: Dataset
    baseline: Baseline | None


def tests_of(config: Config, runs: Runs, context: Context) -> list[Test]:
    judge = _Judge(config, runs, context.data)
    tests = [
        *judge.learning(),
        *judge.equivalence(),
        *judge.baseline(context.baseline),
        *judge.floor(),
    ]
    if context.inspection.has_stand_ins:
        for test in tests:
            if test["verdict"] == "fail" and test["framework"] != next(iter(runs)):
                test["verdict"] = "inconclusive"
    return context.inspection.tests + tests


def step_losses(runs: list[Run]) -> np.ndarray:
    return np.array([[line["loss"] for line in run.steps] for run in runs])


class _Judge:
    def __init__(self, config: Config, runs: Runs, data: Dataset) -> None:
        self._config, self._runs, self._reference = config, runs, next(iter(runs))
        self._evals = {label: [run.result["eval"] for run in each] for label, each in runs.items()}
        self._targets = data.eval.targets[: self._evals[self._reference][0]["samples"]]
        self._measure = "accuracy" if data.classes else "loss"
        usual = _ACCURACY_MARGIN_POINTS if data.classes else _LOSS_MARGIN_PERCENT
        self._margin = config.parity.margin or usual

    def learning(self) -> Iterator[Test]:
        """Sides that have learned nothing agree, and that proves nothing."""
        losses = step_losses(self._runs[self._reference])
        quarter = max(1, losses.shape[1] // 4)
        first, last = losses[:, :quarter].ravel(), losses[:, -quarter:].ravel()
        reasons = dict(self._no_better_than_a_constant())
        if not stats.mannwhitneyu(first, last, alternative="greater").pvalue < 0.001:
            reasons = {self._reference: "training loss did not clearly fall"} | reasons
        for label, reason in reasons.items():
            words = f"{label}'s {reason}, so agreement proves nothing."
            yield {
                "test": "learning",
                "framework": label,
                "words": words,
                "verdict": "inconclusive",
            }

    def equivalence(self) -> Iterator[Test]:
        for label in list(self._runs)[1:]:
            for measure in self._measures(label):
                yield self._tested("equivalence", label, self._evals[self._reference], measure)

    def baseline(self, baseline: Baseline | None) -> Iterator[Test]:
        for label, runs in self._runs.items() if baseline else ():
            assert baseline
            seeds, earlier = [run.config.seed for run in runs], baseline.evaluations
            paired = set(seeds) <= earlier.keys()
            others = [earlier[seed] for seed in seeds] if paired else [*earlier.values()]
            yield self._tested("baseline", label, others, self._measure, paired=paired)

    def floor(self) -> Iterator[Test]:
        floor = self._config.parity.floor
        for label in self._runs if floor is not None else ():
            assert floor is not None
            mean = self._mean(label, "accuracy")
            reached = round(mean, 12) >= floor
            words = (
                f"{label} reaches {mean:.2%}, {'above' if reached else 'below'} the floor of "
                f"{floor:.2%} (parity.floor)."
            )
            verdict = "pass" if reached else "fail"
            yield {"test": "floor", "framework": label, "words": words, "verdict": verdict}

    def _no_better_than_a_constant(self) -> Iterator[tuple[str, str]]:
        for label in self._runs:
            if self._measure == "accuracy":
                share = np.bincount(self._targets).max() / len(self._targets)
                if 100 * (self._mean(label, "accuracy") - share) <= self._margin:
                    yield label, f"accuracy is not a margin above the majority class's {share:.2%}"
            elif self._all_have("squared_error", label):
                variance = self._targets.var(axis=0, dtype=np.float64).mean()
                if (
                    100 * abs(self._mean(label, "squared_error") - variance)
                    <= self._margin * variance
                ):
                    yield label, f"squared error is within the margin of the mean's, {variance:.4g}"

    def _measures(self, label: str) -> Iterator[str]:
        """Two losses that a user wrote may not measure the same, so the errors are compared too."""
        yield self._measure
        pair = self._runs[self._reference][0], self._runs[label][0]
        squashed = {run.description.output.ends_in("sigmoid", "softmax") for run in pair}
        users = self._config.loss.tf or self._config.loss.torch
        if users and len(squashed) == 1 and self._all_have("squared_error", self._reference, label):
            yield "squared_error"

    def _all_have(self, figure: str, *labels: str) -> bool:
        return all(figure in each for label in labels for each in self._evals[label])

    def _mean(self, label: str, figure: str) -> float:
        return fmean(each[figure] for each in self._evals[label])

    def _tested(
        self, kind: str, label: str, others: list[dict[str, Any]], measure: str, paired: bool = True
    ) -> Test:
        reference, own = self._evals[self._reference], self._evals[label]
        # Weight decay adds no penalty to the loss. An older run does not give its penalty apart.
        apart = measure == "loss" and all("penalty" in e for e in [*reference, *own, *others])

        def figures(evaluations: list[dict[str, Any]]) -> np.ndarray:
            return np.array([e[measure] - (e["penalty"] if apart else 0) for e in evaluations])

        scale = 100 if measure == "accuracy" else -100 / (abs(figures(reference).mean()) or 1.0)
        against = scale * figures(others)
        one_sided, margin = kind == "baseline", self._margin
        found = equivalence(
            scale * figures(own) - (against if paired else against.mean()),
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
        about = {"test": kind, "framework": label, "margin": margin, "words": words}
        return about | dataclasses.asdict(found)
