"""`twinrun bench`: measure throughput and scaling."""

import sys
from dataclasses import replace
from pathlib import Path

from runners import console, output
from runners.bench import summary
from runners.bench.summary import Key, Row
from runners.bench.sweep import Case, cases_of, in_order
from runners.check.running import run_check
from runners.cli import KEYS_HELP, execute
from runners.experiment import Experiment, config_from
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Framework, is_asynchronous
from twinrun.shared.errors import ExitStatus, InputError, RunError
from twinrun.shared.files import write_text
from twinrun.shared.train import run_folder
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.results import Performance

USAGE = f"""
usage: twinrun bench [frameworks=[tf,torch,lightning]] [bench.workers=[1,2]] [key=value ...]
                     [bench.batch_sizes=[32,128]] [bench.precisions=[float32,bfloat16]]

Times each framework in each configuration: bench.repeats fresh processes, each warmed up and then
timed for bench.seconds. Runs the parity check for each layout too, unless bench.check=false. Writes
report.html, bench.csv and result.json.

Examples:
  twinrun bench
  twinrun bench experiment=mnist_cnn bench.workers=[1,2] bench.precisions=[float32,bfloat16]
  twinrun bench frameworks=[torch_ddp,lightning] layout.device=gpu compile=true
{KEYS_HELP}"""
_CHECKED_STEPS = 2


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher).with_recipe("config")
    if "seeds" in command_line.settings:
        raise InputError("bench takes one seed=. For several measurements, set bench.repeats.")
    frameworks = config.frameworks or ("tf", "torch", "lightning")
    if name := next(filter(is_asynchronous, frameworks), None):
        raise InputError(f"{name} has no common step to time. `compare` gives its throughput.")
    cases = cases_of(config)
    config = config.on(frameworks[0], workers=max(case.workers for case in cases))
    experiment = Experiment.ready(replace(config, timeline=False), frameworks, launcher)
    _refuse_batches_beyond_the_data(experiment, cases)
    # Scaling means something only if a worker has as many threads in every layout.
    threads = launcher.threads(config.on(frameworks[0], device=experiment.device))
    experiment = replace(experiment, config=experiment.config.on(frameworks[0], threads=threads))
    folder = output.folder_for(config, "bench")
    with output.claim(folder, config):
        experiment.announce("Benchmarking")
        experiment.read_keras_recipe(folder)
        parity, findings = _parity(experiment, cases if config.bench.check else [], folder)
        measurements, failures = _measure(experiment, cases, folder)
        if measurements:
            passes = config.train.backward_passes
            rows = list(summary.rows_of(measurements, parity, frameworks[0], passes))
            warnings = summary.unequal_settings(rows) + summary.execution_notes(measurements)
            _report(experiment, folder, rows, warnings, findings, failures)
    if failures:
        raise RunError("\n".join(failures))
    return ExitStatus.PARITY_FAILED if "fail" in parity.values() else ExitStatus.OK


def _refuse_batches_beyond_the_data(experiment: Experiment, cases: list[Case]) -> None:
    """Raises if the data cannot fill a batch, whose figures would then be for a smaller one."""
    for config in (case.config(experiment.config, experiment.frameworks[0]) for case in cases):
        plan = Plan(config, len(experiment.data.train))
        if len(plan.samples(1)) < plan.global_batch:
            raise InputError(
                f"A global batch of {plan.global_batch:,} is larger than the "
                f"{plan.train_samples:,} training samples. Lower train.batch_size or "
                "bench.batch_sizes, or give more data."
            )


def _parity(
    experiment: Experiment, cases: list[Case], folder: Path
) -> tuple[dict[Key, str], list[str]]:
    """Checks each layout. Returns each row's verdict, and the summaries that are not a pass."""
    reference, *others = experiment.frameworks
    findings = []
    verdicts: dict[Key, str] = {}
    for layout in dict.fromkeys(case._replace(precision="float64") for case in cases):
        config = layout.config(experiment.config, reference).on(reference, compression="none")
        train = replace(config.train, max_steps=_CHECKED_STEPS)
        exact = replace(experiment, config=replace(config, dropout="shared", train=train))
        found: dict[Framework, str] = {reference: "reference"}
        # A port that cannot run must not cost the others their verdict.
        for ports in [others, *([name] for name in others if len(others) > 1)]:
            try:
                if not found.keys() >= set(ports):
                    result = run_check(replace(exact, frameworks=[reference, *ports]), folder)
                    found |= {name: port.verdict for name, port in result.ports.items()}
                    findings += [result.summary] if result.verdict != "pass" else []
            except RunError as error:
                findings.append(f"The check of {', '.join(ports)} did not finish. {error}")
        verdicts |= {(c, name): found[name] for c in cases if c[:2] == layout[:2] for name in found}
    return verdicts, list(dict.fromkeys(findings))


def _measure(
    experiment: Experiment, cases: list[Case], folder: Path
) -> tuple[summary.Measurements, list[str]]:
    order = list(in_order(cases, experiment.frameworks, experiment.config.bench.repeats))
    measurements: summary.Measurements = {key: [] for key in order}
    failures: dict[Key, str] = {}
    with console.progress_bar(transient=True) as bar:
        task = bar.add_task("Timing", total=len(order), detail="")
        for case, framework in order:
            label = f"{framework}, {summary.case_label(case)}"
            bar.update(task, detail=label)
            config = case.config(experiment.config, framework)
            job = experiment.job("time", config, folder / framework)
            try:
                if (case, framework) not in failures:
                    measurements[case, framework].append(experiment.launcher.run(job, Performance))
            except RunError as error:
                failures[case, framework] = f"{label}: {error}"
            for name in (run_folder.METRICS, run_folder.MODEL):
                (job.folder / name).unlink(missing_ok=True)
            bar.advance(task)
    kept = {key: each for key, each in measurements.items() if key not in failures}
    return kept, list(failures.values())


def _report(
    experiment: Experiment,
    folder: Path,
    rows: list[Row],
    warnings: list[str],
    findings: list[str],
    failures: list[str],
) -> None:
    from runners.report.pages import write_bench_report  # Slow to import.

    result = summary.BenchResult(
        command="bench",
        experiment=experiment.config.name,
        frameworks=list(experiment.frameworks),
        rows=rows,
        findings=findings,
        failures=failures,
        warnings=experiment.warnings + warnings,
        environments={name: experiment.provenance(name) for name in experiment.frameworks},
    )
    run_folder.write_result(folder, result)
    write_text(folder / output.TABLE, summary.as_csv(rows))
    write_bench_report(folder, experiment.config, result)
    console.print_table(summary.table(result))
    console.print_notes("parity", findings)
    console.print_notes("warning", warnings)
    console.out.print(f"Report: {folder / run_folder.REPORT}")


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
