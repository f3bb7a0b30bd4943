"""`twinrun doctor`: what works in this environment, and the fix for what does not."""

import shutil
import sys
import tempfile
from itertools import filterfalse
from pathlib import Path
from typing import get_args

from runners import console
from runners.cli import execute
from runners.experiment import config_from, device_for, hardware
from runners.launch import requirements
from runners.launch.host_info import visible_gpus
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Config, Framework, Side, is_asynchronous
from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import ExitStatus, RunError, TwinrunError
from twinrun.shared.files import cache_folder
from twinrun.shared.train.results import AllreduceReply

USAGE = """
usage: twinrun doctor [python.tf=PYTHON] [python.torch=PYTHON] [layout.KEY=VALUE ...]

Reports versions, devices and transports, and has two real workers of each synchronous framework
add two numbers by allreduce. Exit status 0 if all of that works, else 2.

Examples:
  twinrun doctor
  twinrun doctor python.tf=/envs/keras/bin/python
"""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher)
    launcher.connect(config)
    console.print_table([("Environment", ""), *_environment(config).items()])
    rows = [("Framework", "Allreduce")]
    problems = []
    for framework in filterfalse(is_asynchronous, config.frameworks or get_args(Framework)):
        try:
            rows.append((framework, _allreduce(config, framework, launcher)))
        except TwinrunError as error:
            rows.append((framework, "FAILED"))
            problems.append(str(error))
    console.print_table(rows)
    console.print_notes("problem", problems)
    return ExitStatus.BAD_INPUT if problems else ExitStatus.OK


def _environment(config: Config) -> dict[str, str]:
    machine = hardware()
    facts: dict[str, str] = {}
    for side in get_args(Side):
        for name, version in requirements.installed_for(config, side).versions.items():
            facts[name if facts.get(name, version) == version else f"{name} ({side})"] = version
    horovod = facts.setdefault("horovod", "not installed")
    transports = ["gloo", *(name for name in ("openmpi", "mpich", "nccl") if name in horovod)]
    return facts | {
        "cpu": f"{machine.cpu}, {machine.cores} cores, {machine.memory_gib} GiB",
        "gpu": ", ".join(gpu.name for gpu in visible_gpus()) or "none found",
        "Horovod's transports": ", ".join(transports) if horovod[0].isdigit() else "none",
        "mpirun": shutil.which("mpirun") or "not found (optional)",
        "cache": str(cache_folder()),
    }


def _allreduce(config: Config, framework: Framework, launcher: Launcher) -> str:
    workers = max(config.layout.workers, 2)
    device = device_for(config, [framework], launcher)[0]
    # Two ranks share a single GPU only if the user asks for it.
    device = "cpu" if config.layout.device == "auto" and len(visible_gpus()) < 2 else device
    config = config.on(framework, workers=workers, device=device)
    requirements.require(config, framework)
    launcher.validate_layout(config)
    logs = Path(tempfile.mkdtemp(prefix=f"{framework}-", dir=cache_folder("doctor")))
    with console.status.status(f"Testing {framework}"):
        job = Job(task="allreduce", config=config, folder=logs)
        found = launcher.run(job, AllreduceReply).reply
    terms = range(1, workers + 1)
    if found.sum != sum(terms):
        raise RunError(f"{framework}: the workers' sum was {found.sum}. The logs are in {logs}")
    shutil.rmtree(logs)
    addition = " + ".join(map(str, terms))
    return f"ok: {addition} = {found.sum:g} over {workers} ranks, on {found.transport}"


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
