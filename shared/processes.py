"""Child processes and scratch files that never outlive their parent."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import psutil

Process = Popen[bytes]
_KILL_AND_REMOVE = 'for file in "$1"/pid-*; do kill -9 "$(cat "$file")"; done; rm -rf -- "$1"'


def cleanup_on_exit(script: str, folder: Path, *, holding: int | None = None) -> Process:
    """Runs `script`, with `folder` as `$1`, when a `with` block ends or this process dies, even by
    SIGKILL. It keeps the descriptor `holding` open until then, and with it any lock on that."""
    return Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; read _; {script}", "twinrun-cleanup", folder],
        env={"PATH": f"{os.environ.get('PATH', '')}:{os.defpath}"},
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=DEVNULL,
        start_new_session=True,
        pass_fds=() if holding is None else (holding,),
    )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. On exit, each process that has a `pid-*` file in it is killed."""
    folder = Path(tempfile.mkdtemp(prefix="twinrun-"))
    with cleanup_on_exit(_KILL_AND_REMOVE, folder):
        yield folder


@contextmanager
def child_process(
    argv: list[str], env: dict[str, str], log: Path, pid: Path, cwd: Path | None = None
) -> Iterator[Process]:
    """Runs `argv` out of Ctrl-C's reach, with `pid` as its pid file. Kills its tree on exit."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        pid.write_text(str(process.pid))
        yield process
    finally:
        pid.unlink(missing_ok=True)
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            for each in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        with suppress(ProcessLookupError):  # What it left behind, if it ended by itself.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def describe_exit(status: int) -> str:
    # A shell reports signal N as the status 128 + N, and Python as -N.
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        return "was killed (SIGKILL), as happens when memory runs out"
    if number in set(signal.Signals):
        return f"died of {signal.Signals(number).name}"
    return f"exited with status {status}"
