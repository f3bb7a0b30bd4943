"""`twinrun check`: compare training step by step; locate and explain a difference."""

import importlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from runners import console, output
from runners.check.running import run_check
from runners.check.scripts import check_scripts
from runners.cli import KEYS_HELP, execute
from runners.data_keys import has_default_data, names_no_data, without_data
from runners.experiment import Experiment, config_from
from runners.launch.launcher import Launcher
from runners.verdicts import STATUS
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.schema import Config, Framework, is_asynchronous, is_built_in, side_of
from twinrun.shared.errors import ExitStatus, InputError, UnfitDataError
from twinrun.shared.parity.tracing.tracer import DEFAULT_STEPS
from twinrun.shared.train import run_folder

USAGE = f"""
usage: twinrun check script.tf="FILE ARGUMENTS" script.torch="FILE ARGUMENTS" [key=value ...]
       twinrun check [frameworks=[tf,torch]] [key=value ...]

Takes {DEFAULT_STEPS} steps (or train.max_steps) on each framework in float64, from the same
state and on the same batches. Compares every layer's output, the loss, gradients, updates,
optimizer state and BatchNorm statistics. A failure says where it starts, why, and what to change.

Scripts run unedited, and their data, loops and workers are compared too. What they write goes
under out. One script alone is checked for what needs no twin.
Models without data get a sample of MNIST, or else data made up from the Keras model's input spec.

Examples:
  twinrun check script.tf="train_keras.py --epochs 50" script.torch="train_torch.py --cfg a.yaml"
  horovodrun -np 2 twinrun check script.tf=keras_hvd.py script.torch=torch_hvd.py
  twinrun check
  twinrun check model.tf=old.py:build model.torch=new.py:build data.path=digits.npz
  twinrun check experiment=alexnet_small semantics=native
  twinrun check layout.workers=2 frameworks=[tf,torch,lightning] parity.accept=[batchnorm_variance]
{KEYS_HELP}"""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher)
    if config.seeds > 1:
        raise InputError("check takes one seed=. For several, use compare.")
    frameworks = config.frameworks or ("tf", "torch")
    _refuse_what_has_no_exact_steps(config, frameworks)
    float32_asked = command_line.settings.get("precision") == "float32"
    if config.script.sides:
        return STATUS[check_scripts(config, launcher, float32_asked=float32_asked).verdict]
    config = config.with_recipe("own")
    may_make_up = "tf" in map(side_of, frameworks) and not is_built_in(config.model.tf)
    if not (may_make_up and names_no_data(config)):
        experiment = Experiment.ready(config, frameworks, launcher)
        default_data = may_make_up and has_default_data(config, command_line)
        try:
            return _check(replace(experiment, default_data=default_data), float32_asked)
        except UnfitDataError:
            console.out.print("MNIST does not fit the Keras model, so the check starts again.")
    experiment = Experiment.ready(without_data(config), frameworks, launcher, make_up="signature")
    return _check(experiment, float32_asked)


def _check(experiment: Experiment, float32_asked: bool) -> ExitStatus:
    config = experiment.config
    folder = output.folder_for(config, "check")
    with output.claim(folder, config):
        experiment.announce("Checking")
        with ThreadPoolExecutor(1) as thread:  # The charts' library loads while the workers run.
            pages = thread.submit(importlib.import_module, "runners.report.pages")
            result = run_check(experiment, folder, float32_asked=float32_asked)
        run_folder.write_result(folder, result)
        pages.result().write_check_report(folder, config, result)
    notes = [note for note in result.notes if note not in experiment.data.notes]
    console.print_verdict(result.summary, result.warnings, notes, folder / run_folder.REPORT)
    return STATUS[result.verdict]


def _refuse_what_has_no_exact_steps(config: Config, frameworks: Sequence[Framework]) -> None:
    if config.dropout == "native":
        raise InputError("check needs the same masks on both sides. Leave out dropout=native.")
    if name := next(filter(is_asynchronous, frameworks), None):
        raise InputError(
            f"{name} is asynchronous: which weights a step reads depends on timing, so no two runs "
            "share their steps.\nCheck the models with frameworks=[tf,torch], and the servers by "
            "convergence, with `compare seeds=5`."
        )
    for key, value in (("precision", "bfloat16"), ("layout.compression", "fp16")):
        if as_flat(config)[key] == value:
            raise InputError(
                f"{key}={value} rounds so coarsely that it would hide faults. Check without it, "
                "and test its effect with `compare seeds=5`."
            )


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
