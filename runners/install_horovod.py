"""`twinrun install_horovod`: build Horovod against the installed frameworks."""

import sys

from runners import console
from runners.cli import execute
from runners.horovod_build import wheel
from runners.horovod_build.installed import installed_here
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.errors import ExitStatus, InputError

USAGE = """
usage: twinrun install_horovod [layout.device=gpu]

Fetches Horovod 0.28.1 through pip, edits it for today's frameworks, compiles it with Gloo (and
with MPI where mpicxx works) and installs it. Needs make and a C++20 compiler. The first build takes
some minutes; the wheel is cached for the framework versions that it was built against.
layout.device=gpu adds NCCL, and needs the CUDA toolkit.

Examples:
  twinrun install_horovod
  twinrun install_horovod layout.device=gpu
  HOROVOD_WITHOUT_MPI=1 CXX=g++-12 twinrun install_horovod
"""


def command(command_line: CommandLine, _: Launcher) -> ExitStatus:
    if command_line.settings not in ({}, {"layout.device": "cpu"}, {"layout.device": "gpu"}):
        raise InputError(
            "install_horovod takes nothing but layout.device=cpu or layout.device=gpu."
        )
    target = wheel.Target.for_this_interpreter(command_line.settings.get("layout.device") == "gpu")
    libraries = " and ".join(f"{name} {version}" for name, version in target.libraries.items())
    transports = "Gloo" + " and MPI" * bool(target.mpi) + " and NCCL" * bool(target.nccl)
    what = f"Horovod {wheel.VERSION} for {libraries}, with {transports}"
    if installed_here().versions.get("horovod") != f"{wheel.VERSION}+{target.label}":
        console.out.print(f"Installing {what}. A first build takes some minutes.")
        with console.progress_bar(transient=True) as bar:
            task = bar.add_task("", total=100, detail="")
            shown = set()

            def show(stage: str, percent: int | None) -> None:
                bar.update(task, description=stage, completed=percent)
                step = stage, (percent or 0) // 20
                if not console.status.is_terminal and step not in shown:
                    shown.add(step)
                    console.status.print(f"{stage} {percent}%" if percent else stage)

            wheel.install(target, show)
    console.out.print(f"{what}, is installed.")
    return ExitStatus.OK


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
