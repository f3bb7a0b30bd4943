"""`twinrun doctor`: what works in this environment, and the fix for what does not."""

import shutil
import sys
from contextlib import suppress
from itertools import filterfalse
from typing import get_args

from runners import console
from runners.cli import execute
from runners.doctor import acceptance, allreduce, environment
from runners.doctor.subject import Subject, new_log_folder
from runners.experiment import config_from, device_for
from runners.launch.host_info import visible_gpus
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Config, Framework, is_asynchronous
from twinrun.shared.errors import ExitStatus, RunError, TwinrunError

USAGE = """
usage: twinrun doctor [python.tf=PYTHON] [python.torch=PYTHON] [layout.KEY=VALUE ...]
       twinrun doctor layout.device=gpu [out=FILE] [frameworks=[a,b]] [the same keys]

Reports versions, devices and transports, and has two real workers of each synchronous framework
add two numbers by allreduce. Exit status 0 if all of that works, else 2.

With layout.device=gpu it tests each installed framework on all the GPUs: an allreduce over NCCL,
float64 losses against the CPU's, a short benchmark, and capture=true. It trains the quickstart
experiment, whatever other you name, and writes all that it found to twinrun-doctor.json, or to out.

Examples:
  twinrun doctor
  twinrun doctor python.tf=/envs/keras/bin/python
  twinrun doctor layout.device=gpu python.tf=.venv-tf/bin/python
"""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher)
    launcher.connect(config)
    console.print_table([("Environment", ""), *environment.facts(config).items()])
    if config.layout.device == "gpu":
        config = _on_all_gpus(config, command_line, launcher)
        passed = acceptance.accept(config, launcher).verdict == "pass"
    else:
        passed = _allreduce_on_each(config, launcher)
        if config.out:
            console.print_notes("note", ["Only layout.device=gpu writes a file to out."])
    return ExitStatus.OK if passed else ExitStatus.BAD_INPUT


def _on_all_gpus(config: Config, command_line: CommandLine, launcher: Launcher) -> Config:
    """Gives each GPU a worker, unless the user or a launcher has set their number."""
    layout = config.layout
    typed = "layout.workers" in (key.strip().lower() for key in command_line.settings)
    if typed or layout.workers > 1 or layout.hosts or launcher.external_size:
        return config
    fewest = 2 if layout.share_gpus else 1
    return config.on(config.framework, workers=max(len(visible_gpus()), fewest))


def _allreduce_on_each(config: Config, launcher: Launcher) -> bool:
    rows = [("Framework", "Allreduce")]
    problems = []
    for framework in filterfalse(is_asynchronous, config.frameworks or get_args(Framework)):
        try:
            rows.append((framework, f"ok: {_allreduce(config, framework, launcher)}"))
        except TwinrunError as error:
            rows.append((framework, "FAILED"))
            problems.append(str(error))
    console.print_table(rows)
    console.print_notes("problem", problems)
    return not problems


def _allreduce(config: Config, framework: Framework, launcher: Launcher) -> str:
    device = device_for(config, [framework], launcher)[0]
    # Two ranks share a single GPU only if the user asks for it.
    device = "cpu" if config.layout.device == "auto" and len(visible_gpus()) < 2 else device
    logs = new_log_folder(framework)
    subject = Subject(config.on(framework, device=device), launcher, logs)
    try:
        with console.status.status(f"Testing {framework}"):
            found = allreduce.add_ranks(subject)
    finally:
        with suppress(OSError):  # Unless a worker has started and left a log.
            logs.rmdir()
    if not found.passed:
        raise RunError(f"{framework}: {found.summary}. The logs are in {logs}")
    shutil.rmtree(logs, ignore_errors=True)
    return found.summary


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
