"""`twinrun compare`: train on several frameworks in one layout, and set them side by side."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runners import console, output
from runners.cli import KEYS_HELP, execute
from runners.compare.comparable import (
    first_difference,
    require_comparable,
    require_one_code,
    require_one_device,
    why_stale,
)
from runners.compare.inspection import inspect
from runners.experiment import Experiment, config_from, refuse_misplaced_keys
from runners.launch.launcher import Launcher
from runners.resuming import unspoilt_checkpoint
from runners.verdicts import STATUS
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.loading import load_settings
from twinrun.shared.config.schema import Config, Framework
from twinrun.shared.errors import ExitStatus, InputError, RunError
from twinrun.shared.files import write_json
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.parity.scope import Scope
from twinrun.shared.train import run_folder
from twinrun.shared.train.run_folder import Run

if TYPE_CHECKING:
    from runners.compare.testing import Context, Runs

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
    config = _with_its_recipe(config_from(command_line, launcher))
    experiment = Experiment.ready(
        config, config.frameworks or ("tf", "torch", "lightning"), launcher
    )
    if config.parity.floor is not None and not experiment.data.classes:
        raise InputError("parity.floor is an accuracy, and this is a regression. Set it to null.")
    from runners.compare.testing import Baseline, Context

    baseline = (
        Baseline.open(config.parity.baseline, experiment.data) if config.parity.baseline else None
    )
    folder = output.folder_for(config, "compare")
    finished = _finished_runs(experiment, folder)
    with output.claim(folder, config, going_on=finished is not None):
        experiment.announce("Comparing")
        for stale in (run_folder.RESULT, run_folder.REPORT):
            (folder / stale).unlink(missing_ok=True)
        context = Context(inspect(experiment, folder), experiment.data, baseline)
        runs, failures = _train_all(experiment, folder, finished or {})
        return _conclude(folder, config, runs, failures, context)


def _with_its_recipe(config: Config) -> Config:
    """A comparison that was begun with none named goes on as it began, with the config's."""
    begun = config.out and not config.overwrite and output.holds_our_work(Path(config.out))
    if begun and not run_folder.read_config(Path(str(config.out))).model.recipe:
        return config
    return config.with_recipe("own")


def _each_run(experiment: Experiment, folder: Path) -> dict[Path, Config]:
    config, planned = experiment.config, {}
    for seed in range(config.seed, config.seed + config.seeds):
        for framework in experiment.frameworks:
            place = folder / f"seed-{seed}" if config.seeds > 1 else folder
            planned[place / framework] = dataclasses.replace(
                config, framework=framework, frameworks=None, seed=seed, seeds=1, overwrite=True
            )
    return planned


def _finished_runs(experiment: Experiment, folder: Path) -> dict[Path, Run] | None:
    """The runs to keep, if `folder` holds this comparison unfinished, or with fewer seeds."""
    config = experiment.config
    if (
        config.overwrite
        or not output.holds_our_work(folder)
        or (folder / run_folder.METRICS).exists()
    ):
        return None
    earlier = run_folder.read_config(folder)
    done = (folder / run_folder.RESULT).exists() and not run_folder.read_result(folder).get(
        "failures"
    )
    if (done and earlier.seeds >= config.seeds) or (earlier.seeds > 1) != (config.seeds > 1):
        return None
    planned = _each_run(experiment, folder)
    runs = {place: Run.open(place) for place in planned if (place / run_folder.RESULT).exists()}
    reasons = [
        why_stale(run, planned[place], experiment.data.sha256) for place, run in runs.items()
    ]
    if changed := first_difference(earlier, config):
        reasons.append(f"{changed[0]} has changed from {changed[1]} to {changed[2]}")
    if reason := next(filter(None, reasons), None):
        raise InputError(
            f"{folder} holds runs that cannot be continued, since {reason}. "
            "Choose another out, or add overwrite=true."
        )
    return runs


def _train_all(
    experiment: Experiment, folder: Path, finished: dict[Path, Run]
) -> tuple["Runs", dict[Framework, str]]:
    if finished:
        console.out.print(f"Going on from {len(finished)} finished run(s).")
    runs: Runs = {framework: [] for framework in experiment.frameworks}
    failures: dict[Framework, str] = {}
    for place, config in _each_run(experiment, folder).items():
        if config.framework in failures:
            continue
        try:
            if place not in finished:
                checkpoint = unspoilt_checkpoint(place, experiment.data)
                with output.claim(place, config, going_on=bool(checkpoint)):
                    experiment.train(config, place, checkpoint=checkpoint)
            runs[config.framework].append(finished.get(place) or Run.open(place))
        except (RunError, InputError) as error:
            if isinstance(error, InputError) and not (finished or any(runs.values())):
                raise  # Which clears the folder, so only while it holds nothing to lose.
            failures[config.framework] = str(error)
            del runs[config.framework]
    if not runs:
        raise RunError("\n".join(f"{name}: {message}" for name, message in failures.items()))
    require_paired({label: each[0].description for label, each in runs.items()})
    require_one_device(run for each in runs.values() for run in each)
    require_one_code(run for each in runs.values() for run in each)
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
    runs = dict(zip(labels, opened, strict=True))
    require_comparable(runs)
    asked = load_settings(settings)
    config = dataclasses.replace(opened[0].config, out=asked.out, overwrite=asked.overwrite)
    folder = output.folder_for(config, "compare")
    if any(each.resolve().is_relative_to(folder.resolve()) for each in folders) and (
        output.holds_our_work(folder)
    ):
        raise InputError(f"{folder} holds the runs themselves. Choose another out.")
    with output.claim(folder, config):
        return _conclude(folder, config, {label: [run] for label, run in runs.items()}, {}, None)


def _conclude(
    folder: Path,
    config: Config,
    runs: "Runs",
    failures: dict[Framework, str],
    context: "Context | None",
) -> ExitStatus:
    from runners.compare.summary import summarize, table
    from runners.report.pages import write_compare_report

    result: dict[str, Any] = {
        "format_version": run_folder.FORMAT_VERSION,
        "command": "compare",
        "experiment": config.name,
        "frameworks": [*runs, *failures],
        "failures": failures,
        **summarize(config, runs, context),
    }
    if failures:
        result["verdict"] = None
    result["summary"] = _summary(result)
    write_json(folder / run_folder.RESULT, result)
    write_compare_report(folder, config, runs, result)
    console.print_table(table(result))
    console.out.print(result["summary"])
    console.print_notes("warning", result["warnings"])
    console.out.print(f"Report: {folder / run_folder.REPORT}")
    if failures:
        raise RunError("\n".join(f"{name}: {message}" for name, message in failures.items()))
    return STATUS[result["verdict"]] if result["verdict"] else ExitStatus.OK


def _summary(result: dict[str, Any]) -> str:
    if result["failures"]:
        return f"No verdict: {', '.join(result['failures'])} did not finish."
    if not result["verdict"]:
        return "One seed shows differences and gives no verdict. For one, use seeds=5, or check."
    lines = [f"  {test['verdict']}: {test['words']}" for test in result["tests"]]
    lines += [f"  accepted: {each['name']}: {each['difference']}" for each in result["accepted"]]
    lines += Scope(**result["scope"]).lines()
    return "\n".join([f"{result['verdict'].upper()} over {len(result['seeds'])} seeds.", *lines])


if __name__ == "__main__":
    sys.exit(execute(command, USAGE, takes_folders=True))
