"""Child processes and scratch files that never outlive their parent."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

Process = subprocess.Popen[bytes]
_KILL_AND_SWEEP = 'for file in "$1"/pid-*; do kill -9 "$(cat "$file")"; done; rm -rf -- "$1"'


@contextmanager
def janitor(script: str, folder: Path, *, holding: int | None = None) -> Iterator[None]:
    """Runs `script`, with `folder` as `$1`, when the block ends or this process dies, even by
    SIGKILL. It keeps the descriptor `holding` open until then, and with it any lock on that."""
    with subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; read _; {script}", "twinrun-janitor", folder],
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
    """The processes whose numbers are in its `pid-*` files go with it."""
    folder = Path(tempfile.mkdtemp(prefix="twinrun-"))
    with janitor(_KILL_AND_SWEEP, folder):
        yield folder


@contextmanager
def child(command: list[str], variables: Mapping[str, str], log: Path) -> Iterator[Process]:
    """In a session of its own, so that Ctrl-C reaches only the command, which passes it on."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=variables,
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


def how_it_ended(status: int) -> str:
    """A shell reports a signal as 128 and its number; Python, as the number below zero."""
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        return "was killed (SIGKILL), as happens when memory runs out"
    if number in set(signal.Signals):
        return f"died of {signal.Signals(number).name}"
    return f"exited with status {status}"


@contextmanager
def on_stop_signals(handler: Any) -> Iterator[None]:
    before = {each: signal.signal(each, handler) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
