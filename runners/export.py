"""`twinrun export`: save a trained run for the plain frameworks."""

import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from runners import console, output
from runners.cli import execute
from runners.experiment import Experiment
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Side
from twinrun.shared.errors import ExitStatus, InputError
from twinrun.shared.processes import scratch_folder
from twinrun.shared.train import checkpoints, run_folder
from twinrun.shared.train.run_folder import Run

USAGE = """
usage: twinrun export RUN_FOLDER [out=FOLDER] [overwrite=true] [key=value ...]

Saves a finished run's weights, whichever framework trained them, for each side that has a model:
model.keras and model.weights.h5 for Keras, and state_dict.pt for PyTorch. They go to out, by
default RUN_FOLDER/export.

Examples:
  twinrun export runs/keras
  twinrun export runs/keras model.torch=new.py:build out=release
"""
_FILES: dict[Side, tuple[str, ...]] = {
    "tf": ("model.keras", "model.weights.h5"),
    "torch": ("state_dict.pt",),
}


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    if len(command_line.folders) != 1:
        raise InputError("Name one run folder: twinrun export RUN_FOLDER.")
    run = Run.open(command_line.folders[0])
    weights = run.folder / run_folder.WEIGHTS
    resume = shlex.quote(f"resume={run.folder}")
    with run_folder.reading(weights, f"To write it anew from the checkpoint: twinrun run {resume}"):
        run_folder.load_tensors(weights)
    config = run_folder.read_config(run.folder, command_line.settings)
    config = replace(config, precision=config.dtype, model=replace(config.model, init="own"))
    config = config.on("tf", workers=1, hosts=None, device="cpu")
    sides = [side for side in _FILES if config.model.on(side)]
    folder = Path(config.out or run.folder / "export")
    files = [folder / name for side in sides for name in _FILES[side]]
    if not config.overwrite and (present := next(filter(Path.exists, files), None)):
        raise InputError(f"{present} exists. Choose another out, or add overwrite=true.")
    experiment = Experiment.ready(config, sides, launcher)
    console.print_notes("warning", run.description.warnings_for_keras if "tf" in sides else [])
    # The last checkpoint has the tensors that the weights file leaves out.
    checkpoint = checkpoints.path_of(run.folder, run.result.steps)
    sources = {"start_from": weights, "checkpoint": checkpoint, "guide": run.description}
    with scratch_folder() as scratch:
        for side in sides:
            with console.status.status(f"Exporting for {side}"):
                job = experiment.job("export", config.on(side), scratch, **sources)
                if unset := launcher.run(job, list[str]).reply:
                    message = f"The run has no values for {', '.join(unset)} of the {side} model"
                    console.print_notes("warning", [f"{message}, so they are exported as built."])
        with output.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            console.out.print(str(shutil.move(scratch / file.name, file)))
    return ExitStatus.OK


if __name__ == "__main__":
    sys.exit(execute(command, USAGE, takes_folders=True))
