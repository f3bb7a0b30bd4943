"""What a set of runs says: each framework's figures, their differences, and the verdict."""

import dataclasses
from statistics import fmean, median, stdev
from typing import Any

import numpy as np

from runners.compare.testing import Context, Runs, step_losses, tests_of
from runners.verdicts import overall
from twinrun.shared.config.schema import Config
from twinrun.shared.model.initializers import initializer_warnings
from twinrun.shared.train.run_folder import Run


def summarize(config: Config, runs: Runs, context: Context | None) -> dict[str, Any]:
    """Runs that were finished beforehand have no `context`, and get no verdict."""
    parity, (reference, *others) = config.parity, runs
    target = parity.floor if parity.target is None else parity.target
    tests = tests_of(config, runs, context) if context and len(runs[reference]) > 1 else []
    warnings = context.inspection.warnings if context else _warnings(runs)
    if context and not tests:
        warnings = [test["words"] for test in context.inspection.tests] + warnings
    figures = {label: _figures(each, target) for label, each in runs.items()}
    return {
        "verdict": overall(test["verdict"] for test in tests) if tests else None,
        "tests": tests,
        "target": target,
        "warnings": warnings,
        "accepted": context.inspection.accepted if context else [],
        "scope": dataclasses.asdict(context.inspection.scope) if context else None,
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


def step_differences(reference: list[Run], runs: list[Run]) -> np.ndarray:
    """In the training loss, relative to the larger of the two; a row for each seed."""
    theirs, ours = step_losses(reference), step_losses(runs)
    larger = np.maximum(np.abs(theirs), np.abs(ours))
    return np.asarray(np.abs(theirs - ours) / np.where(larger > 0, larger, 1))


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
