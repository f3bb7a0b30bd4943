"""`twinrun check`: compare training step by step; locate and explain a difference."""

import sys
from collections.abc import Sequence

from runners import console, output
from runners.check.running import run_check
from runners.cli import KEYS_HELP, execute
from runners.experiment import Experiment, config_from
from runners.launch.launcher import Launcher
from runners.verdicts import STATUS
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.schema import Config, Framework, is_asynchronous
from twinrun.shared.errors import ExitStatus, InputError
from twinrun.shared.parity.tracing.tracer import DEFAULT_STEPS
from twinrun.shared.train import run_folder

USAGE = f"""
usage: twinrun check [frameworks=[tf,torch]] [key=value ...]

Takes {DEFAULT_STEPS} steps (or train.max_steps) on each framework in float64, from the same
state and on the same batches. Compares every layer's output, the loss, gradients, updates,
optimizer state and BatchNorm statistics. A failure says where it starts, why, and what to change.

Examples:
  twinrun check
  twinrun check model.tf=old.py:build model.torch=new.py:build data.path=digits.npz
  twinrun check experiment=alexnet_small semantics=native
  twinrun check layout.workers=2 frameworks=[tf,torch,lightning] parity.accept=[batchnorm_variance]
{KEYS_HELP}"""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher).with_recipe("own")
    if config.seeds > 1:
        raise InputError("check takes one seed=. For several, use compare.")
    frameworks = config.frameworks or ("tf", "torch")
    _refuse_what_has_no_exact_steps(config, frameworks)
    experiment = Experiment.ready(config, frameworks, launcher)
    folder = output.folder_for(config, "check")
    with output.claim(folder, config):
        experiment.announce("Checking")
        float32_asked = command_line.settings.get("precision") == "float32"
        result = run_check(experiment, folder, float32_asked=float32_asked)
        run_folder.write_result(folder, result)
        from runners.report.pages import write_check_report

        write_check_report(folder, config, result)
    console.out.print(result.summary)
    console.print_notes("warning", result.warnings)
    console.print_notes("note", (n for n in result.notes if n not in experiment.data.notes))
    console.out.print(f"Report: {folder / run_folder.REPORT}")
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
