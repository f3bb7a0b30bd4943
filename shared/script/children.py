"""The programs and processes that a script starts."""

import inspect
import re
import signal
import subprocess
import traceback
from contextlib import suppress

import psutil

from twinrun.shared.model.factories import users_line

START_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
"""The audit events of starting a program."""
_LAUNCHERS = re.compile(r"python|torchrun|horovodrun|mpirun|mpiexec")
_MPI_DAEMONS = ("orted", "prted")
"""Lightning starts one as it looks for MPI. This process would abort without it."""


def launches(command: str, script: str) -> bool:
    """Whether the command runs the script once more."""
    return script in command and bool(_LAUNCHERS.search(command.replace(script, "")))


def is_started_by_user(hook_file: str) -> bool:
    """Whether the script itself starts the program. A library may too, to learn of the machine."""
    between = (__file__, hook_file, subprocess.__file__)
    stack = traceback.walk_stack(inspect.currentframe())
    frames = [(frame.f_code.co_filename, line) for frame, line in stack]
    return bool(users_line([at for at in frames if at[0] not in between][:1]))


def kill_children() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A DataLoader raises if a worker dies.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() not in _MPI_DAEMONS:
                child.kill()
