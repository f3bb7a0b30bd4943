"""`twinrun compare`: train on several frameworks in one layout, and set them side by side."""

import sys
from dataclasses import replace
from pathlib import Path

from runners import console, output
from runners.cli import KEYS_HELP, execute
from runners.compare import compatibility
from runners.compare.criteria import Criteria, Runs, read_baseline
from runners.compare.preflight import run_preflight
from runners.compare.result import CompareResult
from runners.compare.summary import summarize, table
from runners.experiment import Experiment, config_from, refuse_misplaced_keys
from runners.launch.launcher import Launcher
from runners.resume import reusable_checkpoint
from runners.verdicts import STATUS
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.loading import load_settings
from twinrun.shared.config.schema import Config
from twinrun.shared.errors import ExitStatus, InputError, RunError
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.train import run_folder
from twinrun.shared.train.run_folder import Run

USAGE = f"""
usage: twinrun compare [frameworks=[tf,torch,lightning]] [seeds=N] [key=value ...]
       twinrun compare RUN_FOLDER RUN_FOLDER ... [out=FOLDER]

Trains the frameworks one after another, or reads finished runs, and writes report.html. With
several seeds it tests whether the final accuracies are equivalent (parity.margin, parity.floor,
parity.baseline). Given the same out again, it goes on from where it stopped.

Examples:
  twinrun compare layout.workers=2
  twinrun compare frameworks=[tf,torch] seeds=5 out=runs/parity
  twinrun compare runs/keras runs/pytorch
{KEYS_HELP}"""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    if command_line.folders:
        refuse_misplaced_keys(command_line)
        return _compare_finished(command_line.folders, command_line.settings)
    config = _with_default_recipe(config_from(command_line, launcher))
    frameworks = config.frameworks or ("tf", "torch", "lightning")
    experiment = Experiment.ready(config, frameworks, launcher)
    if config.parity.floor is not None and not experiment.data.classes:
        raise InputError("parity.floor is an accuracy, and this is a regression. Set it to null.")
    baseline = read_baseline(config.parity.baseline, experiment.data)
    folder = output.folder_for(config, "compare")
    finished = _finished_runs(experiment, folder)
    with output.claim(folder, config, resuming=finished is not None):
        experiment.announce("Comparing")
        for stale in (run_folder.RESULT, run_folder.REPORT):
            (folder / stale).unlink(missing_ok=True)
        preflight = run_preflight(experiment, folder)
        runs, failures = _train_all(experiment, folder, finished or {})
        tests = Criteria(experiment, runs).apply(preflight, baseline) if config.seeds > 1 else []
        return _report(folder, config, runs, summarize(config, runs, failures, preflight, tests))


def _with_default_recipe(config: Config) -> Config:
    """Defaults `model.recipe` to `own`, unless this continues a comparison that had none."""
    begun = config.out and not config.overwrite and output.is_twinrun_folder(Path(config.out))
    if begun and not run_folder.read_config(Path(str(config.out))).model.recipe:
        return config
    return config.with_recipe("own")


def _planned_runs(experiment: Experiment, folder: Path) -> dict[Path, Config]:
    """The folder and config of each run, in the order of training."""
    config = experiment.config
    single = replace(config, frameworks=None, seeds=1, overwrite=True)
    planned = {}
    for seed in range(config.seed, config.seed + config.seeds):
        parent = folder / f"seed-{seed}" if config.seeds > 1 else folder
        for framework in experiment.frameworks:
            planned[parent / framework] = replace(single, framework=framework, seed=seed)
    return planned


def _finished_runs(experiment: Experiment, folder: Path) -> dict[Path, Run] | None:
    """The runs to keep, if `folder` holds this comparison unfinished, or with fewer seeds."""
    config = experiment.config
    is_single_run = (folder / run_folder.METRICS).exists()
    if config.overwrite or is_single_run or not output.is_twinrun_folder(folder):
        return None
    earlier = run_folder.read_config(folder)
    done = (folder / run_folder.RESULT).exists()
    if done and run_folder.command_of(folder) == "compare":
        done = not run_folder.read_result(folder, CompareResult).failures
    if (done and earlier.seeds >= config.seeds) or (earlier.seeds > 1) != (config.seeds > 1):
        return None
    planned = _planned_runs(experiment, folder)
    runs = {path: Run.open(path) for path in planned if (path / run_folder.RESULT).exists()}
    reasons = [compatibility.why_stale(runs[path], planned[path], experiment.data) for path in runs]
    reasons.append(str(compatibility.first_change(earlier, config) or ""))
    if reason := next(filter(None, reasons), None):
        raise InputError(
            f"{folder} holds runs that cannot be continued, since {reason}. "
            "Choose another out, or add overwrite=true."
        )
    return runs


def _train_all(
    experiment: Experiment, folder: Path, finished: dict[Path, Run]
) -> tuple[Runs, dict[str, str]]:
    if finished:
        console.out.print(f"Going on from {len(finished)} finished run(s).")
    runs: Runs = {framework: [] for framework in experiment.frameworks}
    failures: dict[str, str] = {}
    for run_path, config in _planned_runs(experiment, folder).items():
        if config.framework in failures:
            continue
        try:
            if run_path not in finished:
                checkpoint = reusable_checkpoint(run_path, experiment.data)
                with output.claim(run_path, config, resuming=bool(checkpoint)):
                    experiment.train(config, run_path, checkpoint)
            runs[config.framework].append(finished.get(run_path) or Run.open(run_path))
        except (RunError, InputError) as error:
            if isinstance(error, InputError) and not (finished or any(runs.values())):
                raise  # This clears the folder, which has no finished run yet.
            failures[config.framework] = str(error)
            del runs[config.framework]
    if not runs:
        raise _failed(failures)
    require_paired({label: each[0].description for label, each in runs.items()})
    compatibility.require_same_device_and_code([run for each in runs.values() for run in each])
    return runs, failures


def _compare_finished(folders: list[Path], settings: dict[str, str]) -> ExitStatus:
    if other := [f"{key}={settings[key]}" for key in settings if key not in ("out", "overwrite")]:
        raise InputError(f"Finished runs keep their own config, so {other[0]} cannot apply.")
    opened = [Run.open(folder) for folder in folders]
    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise InputError("Name two or more different run folders, or none.")
    frameworks = [run.config.framework for run in opened]
    labels = [
        name if frameworks.count(name) == 1 else f"{name} {frameworks[:index].count(name) + 1}"
        for index, name in enumerate(frameworks)
    ]
    runs = {label: [run] for label, run in zip(labels, opened, strict=True)}
    compatibility.require_comparable(opened)
    require_paired({label: each[0].description for label, each in runs.items()})
    asked = load_settings(settings)
    config = replace(opened[0].config, out=asked.out, overwrite=asked.overwrite)
    folder = output.folder_for(config, "compare")
    holds_runs = any(each.resolve().is_relative_to(folder.resolve()) for each in folders)
    if holds_runs and output.is_twinrun_folder(folder):
        raise InputError(f"{folder} holds the runs themselves. Choose another out.")
    with output.claim(folder, config):
        return _report(folder, config, runs, summarize(config, runs, {}, None, []))


def _report(folder: Path, config: Config, runs: Runs, result: CompareResult) -> ExitStatus:
    from runners.report.pages import write_compare_report  # Slow to import.

    run_folder.write_result(folder, result)
    write_compare_report(folder, config, runs, result)
    console.print_table(table(result))
    console.out.print(result.summary)
    console.print_notes("warning", result.warnings)
    console.out.print(f"Report: {folder / run_folder.REPORT}")
    if result.failures:
        raise _failed(result.failures)
    return STATUS[result.verdict] if result.verdict else ExitStatus.OK


def _failed(failures: dict[str, str]) -> RunError:
    return RunError("\n".join(f"{name}: {message}" for name, message in failures.items()))


if __name__ == "__main__":
    sys.exit(execute(command, USAGE, takes_folders=True))
