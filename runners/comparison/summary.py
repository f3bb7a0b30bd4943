"""What a set of runs says: each framework's figures, their differences, and the verdict."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from scipy import stats

from runners.comparison.equivalence import equivalence
from runners.verdicts import overall
from shared.config.schema import Config, ParityConfig
from shared.data.dataset import Dataset
from shared.errors import InputError
from shared.initializers import initializer_warnings
from shared.run_folder import Run, read_result

Runs = dict[str, list[Run]]
"""By label, the reference first; each list has a run for each seed."""

_ACCURACY_MARGIN_POINTS, _LOSS_MARGIN_PERCENT = 0.5, 5.0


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


def summarize(config: Config, runs: Runs, baseline: Baseline | None) -> dict[str, Any]:
    parity, (reference, *others) = config.parity, runs
    target = parity.floor if parity.target is None else parity.target
    tests = list(_tests(parity, runs, baseline)) if len(runs[reference]) > 1 else []
    figures = {label: _figures(each, target) for label, each in runs.items()}
    return {
        "verdict": overall(test["verdict"] for test in tests) if tests else None,
        "tests": tests,
        "target": target,
        "warnings": _warnings(runs),
        "seeds": [run.config.seed for run in runs[reference]],
        "runs": figures,
        "differences": {
            label: _differences(runs[reference], runs[label], figures[reference], figures[label])
            for label in others
        },
        "data_sha256": runs[reference][0].result["data_sha256"],
    }


def _warnings(runs: Runs) -> list[str]:
    """Of a user's initializers, where twinrun's weights took their place."""
    firsts = {label: each[0] for label, each in runs.items()}
    for config in (run.config for run in firsts.values()):
        if config.model.init != "seeded" or config.semantics == "native":
            return []
    if all(run.config.model.built_in for run in firsts.values()):
        return []
    return initializer_warnings(
        {label: run.result["initializers"] for label, run in firsts.items()}
    )


def _learned(runs: list[Run]) -> bool:
    """Whether the training loss is clearly lower in the last quarter than in the first."""
    losses = step_losses(runs)
    quarter = max(1, losses.shape[1] // 4)
    first, last = losses[:, :quarter].ravel(), losses[:, -quarter:].ravel()
    return bool(stats.mannwhitneyu(first, last, alternative="greater").pvalue < 0.001)


def _figures(runs: list[Run], target: float | None) -> dict[str, Any]:
    evals = [run.result["eval"] for run in runs]
    accuracies = [each["accuracy"] for each in evals if each["accuracy"] is not None]
    arrivals = [
        next((line for line in run.evaluations if line["eval"]["accuracy"] >= target), None)
        for run in (runs if accuracies and target is not None else ())
        if target is not None
    ]
    reached = [line for line in arrivals if line]
    first = runs[0].result
    return {
        **{key: first[key] for key in ("framework", "workers", "threads", "transport", "steps")},
        "folders": [str(run.folder) for run in runs],
        "evals": evals,
        "accuracy": fmean(accuracies) if accuracies else None,
        "accuracy_deviation": stdev(accuracies) if len(accuracies) > 1 else None,
        "loss": fmean(each["loss"] for each in evals),
        "samples_per_second": median(run.result["samples_per_second"] for run in runs),
        "startup_seconds": median(run.result["startup_seconds"] for run in runs),
        "communication_share": first["communication_share"],
        "asynchronous": first.get("asynchronous"),
        "reached_target": len(reached),
        "steps_to_target": median(line["step"] for line in reached) if reached else None,
        "seconds_to_target": median(line["seconds"] for line in reached) if reached else None,
    }


def _differences(
    reference: list[Run], runs: list[Run], theirs: dict[str, Any], ours: dict[str, Any]
) -> dict[str, Any]:
    accuracy = None if ours["accuracy"] is None else 100 * (ours["accuracy"] - theirs["accuracy"])
    largest = float(step_differences(reference, runs).max()) if in_step(reference, runs) else None
    return {
        "accuracy_points": accuracy,
        "loss": ours["loss"] - theirs["loss"],
        "largest_relative_step_loss": largest,
        "speed_ratio": ours["samples_per_second"] / theirs["samples_per_second"],
    }


def in_step(*sides: list[Run]) -> bool:
    """An asynchronous step has one worker's batch, so such a run has more steps than another."""
    return len({tuple(line["step"] for line in runs[0].evaluations) for runs in sides}) == 1


def step_losses(runs: list[Run]) -> np.ndarray:
    return np.array([[line["loss"] for line in run.steps] for run in runs])


def step_differences(reference: list[Run], runs: list[Run]) -> np.ndarray:
    """In the training loss, relative to the larger of the two; a row for each seed."""
    theirs, ours = step_losses(reference), step_losses(runs)
    larger = np.maximum(np.abs(theirs), np.abs(ours))
    return np.asarray(np.abs(theirs - ours) / np.where(larger > 0, larger, 1))


def _tests(parity: ParityConfig, runs: Runs, baseline: Baseline | None) -> Iterator[dict[str, Any]]:
    reference = next(iter(runs))
    evals = {label: [run.result["eval"] for run in each] for label, each in runs.items()}
    classifies = evals[reference][0]["accuracy"] is not None
    margin = parity.margin or (_ACCURACY_MARGIN_POINTS if classifies else _LOSS_MARGIN_PERCENT)
    unit = "points of accuracy" if classifies else "percent less loss"
    resolution = 100 / evals[reference][0]["samples"] if classifies else 0.0

    def scores(evaluations: list[dict[str, Any]]) -> np.ndarray:
        """Higher is better."""
        if classifies:
            return 100 * np.array([each["accuracy"] for each in evaluations])
        usual = abs(fmean(each["loss"] for each in evals[reference])) or 1.0
        return -100 * np.array([each["loss"] for each in evaluations]) / usual

    def tested(kind: str, label: str, against: str, others: np.ndarray) -> dict[str, Any]:
        one_sided = kind == "baseline"
        differences = scores(evals[label]) - others
        found = equivalence(differences, margin, resolution=resolution, better_is_fine=one_sided)
        words = (
            f"{label} against {against}: {found.mean:+.2f} {unit}, 90% interval "
            f"{found.low:+.2f} to {found.high:+.2f}, margin {'-' if one_sided else '±'}{margin:g}."
        )
        if found.verdict == "inconclusive":
            enough = f"About {found.seeds_needed}" if found.seeds_needed else "More than 1,000"
            words += f" {enough} seeds would decide it."
        about = {"test": kind, "framework": label, "margin": margin, "words": words}
        return about | dataclasses.asdict(found)

    if not _learned(runs[reference]):
        words = f"{reference}'s training loss did not clearly fall, so agreement proves nothing."
        yield {
            "test": "learning",
            "framework": reference,
            "words": words,
            "verdict": "inconclusive",
        }
    for label in list(runs)[1:]:
        yield tested("equivalence", label, reference, scores(evals[reference]))
    for label in runs if baseline else ():
        assert baseline
        seeds, earlier = [run.config.seed for run in runs[label]], baseline.evaluations
        if set(seeds) <= earlier.keys():
            yield tested("baseline", label, "the baseline", scores([earlier[s] for s in seeds]))
        else:
            yield tested("baseline", label, "the baseline", scores([*earlier.values()]).mean())
    for label in runs if parity.floor is not None else ():
        assert parity.floor is not None
        mean = fmean(each["accuracy"] for each in evals[label])
        reached = round(mean, 12) >= parity.floor
        words = (
            f"{label} reaches {mean:.2%}, {'above' if reached else 'below'} the floor of "
            f"{parity.floor:.2%} (parity.floor)."
        )
        verdict = "pass" if reached else "fail"
        yield {"test": "floor", "framework": label, "words": words, "verdict": verdict}


def table(result: dict[str, Any]) -> list[list[str]]:
    """The short table, for the terminal and the report alike."""

    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    seeds, rows = len(result["seeds"]), []
    for label, run in result["runs"].items():
        apart = result["differences"].get(label, {})
        row = {"framework": label}
        if run["accuracy"] is not None:
            spread = f" ± {100 * run['accuracy_deviation']:.2f}" if seeds > 1 else ""
            row["accuracy"] = f"{run['accuracy']:.2%}{spread}"
            row["Δ points"] = shown(apart.get("accuracy_points"), "+.2f")
        row["loss"] = f"{run['loss']:.4g}"
        row["samples/s"] = f"{run['samples_per_second']:,.0f}"
        row["speed"] = f"{apart.get('speed_ratio', 1):.2f}x"
        row["start-up"] = f"{run['startup_seconds']:.1f} s"
        if run["workers"] > 1 and run["communication_share"] is not None:
            row["communication"] = f"{run['communication_share']:.0%}"
        elif run["workers"] > 1:
            row["shares"] = " ".join(f"{share:.0%}" for share in run["asynchronous"]["shares"])
            row["staleness"] = f"{run['asynchronous']['mean_staleness']:.2f}"
        if run["accuracy"] is not None and result["target"] is not None:
            arrival = "not reached"
            if count := run["reached_target"]:
                arrival = f"{run['steps_to_target']:,.0f} steps, {run['seconds_to_target']:.1f} s"
                arrival += f" ({count} of {seeds})" if count < seeds else ""
            row[f"to {100 * result['target']:g}%"] = arrival
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return [columns, *([row.get(column, "-") for column in columns] for row in rows)]
