"""`twinrun run`: train on one framework."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import NoneType

from runners import console, output
from runners.cli import KEYS_HELP, execute
from runners.experiment import Experiment, config_from
from runners.launch.launcher import Launcher
from runners.resume import PreviousRun, newest_checkpoint
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Config
from twinrun.shared.errors import ExitStatus, InputError, RunError, StoppedError
from twinrun.shared.train import checkpoints, run_folder
from twinrun.shared.train.results import RunResult

USAGE = f"""
usage: twinrun run [framework=NAME] [key=value ...]
       twinrun run resume=RUN_FOLDER [key=value ...]

Trains one experiment on one framework, and writes a run folder. The frameworks are tf and torch
(on Horovod), lightning and torch_ddp (on DDP), tf_mirrored, and tf_ps and torch_ps (asynchronous).

Examples:
  twinrun run framework=torch
  twinrun run framework=tf experiment=mnist_cnn layout.workers=2 out=runs/keras
  twinrun run resume=runs/keras framework=torch out=runs/handed-over
  horovodrun -np 2 -H localhost:2 python -m runners.run framework=lightning
{KEYS_HELP}"""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher, one_run=True)
    previous = PreviousRun.open(Path(config.resume)) if config.resume else None
    config = previous.continued(config) if previous else config
    experiment = Experiment.ready(config, [config.framework], launcher)
    if config.job_name and (config.job_name, config.task_index) != ("worker", 0):
        return _run_cluster_task(experiment, config)
    resumed = previous.folder if previous and not config.out else None
    folder = resumed or output.folder_for(config, config.framework)
    in_place = bool(previous and previous.folder.resolve() == folder.resolve())
    try:
        with output.claim(folder, config, resuming=in_place):
            experiment.announce("Training")
            checkpoint = _checkpoint(experiment, previous, folder, in_place) if previous else None
            if not checkpoint:
                experiment.verify_pairing(folder)
            result = experiment.train(config, folder, checkpoint, only_job=True)
    except (RunError, StoppedError) as error:
        if not checkpoints.in_folder(folder):
            raise
        resume = shlex.quote(f"resume={folder}")
        raise type(error)(f"{error}\nTo go on from the checkpoint: twinrun run {resume}") from None
    if result.resumed_from_step == result.steps:
        limited = config.train.max_steps == result.steps
        way = "raise train.max_steps or set it to null" if limited else "raise train.epochs"
        note = f"The run was at its last step already, so it took none. To train for longer, {way}."
        console.print_notes("note", [note])
    console.print_notes("note", (n for n in result.notes if n not in experiment.data.notes))
    console.out.print(f"{_summary(result)}\nRun folder: {folder}")
    return ExitStatus.OK


def _checkpoint(
    experiment: Experiment, previous: PreviousRun, folder: Path, in_place: bool
) -> Path | None:
    """Finds and validates the checkpoint to resume from, and sees that `folder` has it."""
    checkpoint = newest_checkpoint(previous.folder, set_damaged_aside=in_place)
    if not checkpoint and (previous.folder / run_folder.WEIGHTS).exists():
        raise InputError(
            f"{previous.folder} has lost its checkpoints, and with them the optimizer's state. "
            "Put them back, or start a new run."
        )
    if not checkpoint:
        console.out.print(f"note: {previous.folder} has no checkpoint, so it starts at step 1.")
        return None
    warnings = previous.validate(checkpoint, experiment.config, experiment.data)
    console.print_notes("warning", warnings)
    experiment.warnings.extend(warnings)
    console.out.print(f"Going on from {checkpoint}")
    return checkpoint if in_place else previous.copy_to(folder, checkpoint)


def _run_cluster_task(experiment: Experiment, config: Config) -> ExitStatus:
    """Runs a server or non-chief worker. It logs beside `out`, which is the chief's."""
    task = f"{config.job_name}-{config.task_index}"
    config = replace(config, out=config.out and f"{config.out}-{task}", overwrite=True)
    with output.claim(folder := output.folder_for(config, task), config):
        console.out.print(f"Running {task} until the job ends. Its log is in {folder}")
        experiment.launcher.run(experiment.job("train", config, folder), NoneType)
    return ExitStatus.OK


def _summary(result: RunResult) -> str:
    final = result.eval
    accuracy = "" if final.accuracy is None else f"accuracy {final.accuracy:.2%}, "
    summary = (
        f"After {result.steps:,} steps: {accuracy}loss {final.loss:.4g} on "
        f"{final.samples:,} evaluation samples; {result.samples_per_second:,.0f} samples/s."
    )
    if stats := result.asynchronous:
        shares = ", ".join(f"{share:.0%}" for share in stats.shares)
        summary += f"\nThe workers' shares: {shares}. Mean staleness: {stats.mean_staleness:.2f}."
    return summary


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
