"""Turns a comparison's runs into its result, and that into text."""

import dataclasses
from statistics import fmean, median, stdev
from typing import cast

import numpy as np

from runners.compare.criteria import Runs, step_losses
from runners.compare.preflight import Preflight
from runners.compare.result import CompareResult, Criterion, Difference, FrameworkSummary
from runners.verdicts import overall
from twinrun.shared.config.schema import Config
from twinrun.shared.model.initializers import Spreads, initializer_warnings
from twinrun.shared.train.run_folder import Run


def summarize(
    config: Config,
    runs: Runs,
    failures: dict[str, str],
    preflight: Preflight | None,
    tests: list[Criterion],
) -> CompareResult:
    """One seed has no `tests`, and run folders that the user named have no `preflight`."""
    reference, *others = runs
    target = config.parity.floor if config.parity.target is None else config.parity.target
    warnings = preflight.warnings if preflight else _initializer_warnings(runs)
    if preflight and not tests:
        warnings = [test.words for test in preflight.tests] + warnings
    summaries = {label: _over_seeds(each, target) for label, each in runs.items()}
    result = CompareResult(
        command="compare",
        experiment=config.name,
        frameworks=[*runs, *failures],
        failures=failures,
        verdict=overall(test.verdict for test in tests) if tests and not failures else None,
        tests=tests,
        target=target,
        warnings=warnings,
        accepted=preflight.accepted if preflight else [],
        scope=preflight.scope if preflight else None,
        seeds=[run.config.seed for run in runs[reference]],
        runs=summaries,
        differences={label: _difference(runs, summaries, reference, label) for label in others},
        data_sha256=runs[reference][0].result.data_sha256,
    )
    return dataclasses.replace(result, summary=_verdict_text(result))


def _verdict_text(result: CompareResult) -> str:
    if result.failures:
        return f"No verdict: {', '.join(result.failures)} did not finish."
    if not (result.verdict and result.scope):
        return "One seed shows differences and gives no verdict. For one, use seeds=5, or check."
    lines = [f"{result.verdict.upper()} over {len(result.seeds)} seeds."]
    lines += [f"  {test.verdict}: {test.words}" for test in result.tests]
    lines += [f"  accepted: {each.name}: {each.difference}" for each in result.accepted]
    return "\n".join(lines + result.scope.lines())


def _initializer_warnings(runs: Runs) -> list[str]:
    """Warns if the user's initializers differ and twinrun's seeded weights hid that."""
    configs = [each[0].config for each in runs.values()]
    seeded = all(c.model.init == "seeded" and c.semantics != "native" for c in configs)
    if not seeded or all(config.model.built_in for config in configs):
        return []
    spreads = {label: cast(Spreads, each[0].result.initializers) for label, each in runs.items()}
    return initializer_warnings(spreads)


def _over_seeds(runs: list[Run], target: float | None) -> FrameworkSummary:
    evals = [run.result.eval for run in runs]
    accuracies = [each.accuracy for each in evals if each.accuracy is not None]
    reached = []  # Each run's first evaluation at the target accuracy.
    if accuracies and target is not None:
        for run in runs:
            reached += [row for row in run.evaluations if (row.eval.accuracy or 0) >= target][:1]
    first = runs[0].result
    return FrameworkSummary(
        framework=first.framework,
        workers=first.workers,
        threads=first.threads,
        transport=first.transport,
        steps=first.steps,
        folders=[str(run.folder) for run in runs],
        evals=evals,
        accuracy=fmean(accuracies) if accuracies else None,
        accuracy_deviation=stdev(accuracies) if len(accuracies) > 1 else None,
        loss=fmean(each.loss for each in evals),
        samples_per_second=median(run.result.samples_per_second for run in runs),
        startup_seconds=median(run.result.startup_seconds for run in runs),
        communication_share=first.communication_share,
        asynchronous=first.asynchronous,
        reached_target=len(reached),
        steps_to_target=median(row.step for row in reached) if reached else None,
        seconds_to_target=median(row.seconds for row in reached) if reached else None,
    )


def _difference(runs: Runs, summaries: dict[str, FrameworkSummary], *labels: str) -> Difference:
    reference, candidate = (summaries[label] for label in labels)
    pair = [runs[label] for label in labels]
    accuracy = candidate.accuracy
    return Difference(
        accuracy_points=None if accuracy is None else 100 * (accuracy - (reference.accuracy or 0)),
        loss=candidate.loss - reference.loss,
        largest_relative_step_loss=step_differences(*pair).max() if same_steps(*pair) else None,
        speed_ratio=candidate.samples_per_second / reference.samples_per_second,
    )


def same_steps(*sides: list[Run]) -> bool:
    """Whether all were evaluated at the same steps. An asynchronous run takes more steps."""
    return len({tuple(row.step for row in runs[0].evaluations) for runs in sides}) == 1


def step_differences(reference: list[Run], candidate: list[Run]) -> np.ndarray:
    """Each step's difference in loss, relative to the larger of the two; a row for each seed."""
    losses = np.stack([step_losses(reference), step_losses(candidate)])
    larger = np.abs(losses).max(axis=0)
    return np.asarray(np.abs(losses[0] - losses[1]) / np.where(larger > 0, larger, 1))


def table(result: CompareResult) -> list[list[str]]:
    """A header and a row for each framework, for the terminal and the report."""
    seeds = len(result.seeds)
    rows = []
    for label, run in result.runs.items():
        difference = result.differences.get(label)
        row = {"framework": label}
        if run.accuracy is not None:
            deviation = run.accuracy_deviation
            spread = "" if deviation is None else f" ± {100 * deviation:.2f}"
            row["accuracy"] = f"{run.accuracy:.2%}{spread}"
            row["Δ points"] = f"{difference.accuracy_points:+.2f}" if difference else "-"
        row["loss"] = f"{run.loss:.4g}"
        row["samples/s"] = f"{run.samples_per_second:,.0f}"
        row["speed"] = f"{difference.speed_ratio if difference else 1:.2f}x"
        row["start-up"] = f"{run.startup_seconds:.1f} s"
        if run.workers > 1 and run.asynchronous:
            row["shares"] = " ".join(f"{share:.0%}" for share in run.asynchronous.shares)
            row["staleness"] = f"{run.asynchronous.mean_staleness:.2f}"
        elif run.workers > 1:
            row["communication"] = f"{run.communication_share:.0%}"
        if run.accuracy is not None and result.target is not None:
            arrival = "not reached"
            if count := run.reached_target:
                arrival = f"{run.steps_to_target:,.0f} steps, {run.seconds_to_target:.1f} s"
                arrival += f" ({count} of {seeds})" if count < seeds else ""
            row[f"to {100 * result.target:g}%"] = arrival
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return [columns, *([row.get(column, "-") for column in columns] for row in rows)]
