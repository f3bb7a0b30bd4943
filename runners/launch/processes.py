"""Child processes and scratch files that never outlive their parent."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

Process = subprocess.Popen[bytes]
_KILL_AND_REMOVE = 'for file in "$1"/pid-*; do kill -9 "$(cat "$file")"; done; rm -rf -- "$1"'


@contextmanager
def cleanup_on_exit(script: str, folder: Path, *, holding: int | None = None) -> Iterator[None]:
    """Runs `script`, with `folder` as `$1`, when the block ends or this process dies, even by
    SIGKILL. It keeps the descriptor `holding` open until then, and with it any lock on that."""
    with subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; read _; {script}", "twinrun-cleanup", folder],
        env={"PATH": f"{os.environ.get('PATH', '')}:{os.defpath}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        pass_fds=() if holding is None else (holding,),
    ):
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. On exit, each process that has a `pid-*` file in it is killed."""
    folder = Path(tempfile.mkdtemp(prefix="twinrun-"))
    with cleanup_on_exit(_KILL_AND_REMOVE, folder):
        yield folder


@contextmanager
def child_process(command: list[str], env: Mapping[str, str], log: Path) -> Iterator[Process]:
    """Runs `command` in a new session, out of Ctrl-C's reach. Kills its process tree on exit."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            for each in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def describe_exit(status: int) -> str:
    # A shell reports signal N as the status 128 + N, and Python as -N.
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        return "was killed (SIGKILL), as happens when memory runs out"
    if number in set(signal.Signals):
        return f"died of {signal.Signals(number).name}"
    return f"exited with status {status}"
