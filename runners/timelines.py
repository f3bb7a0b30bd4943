"""Completes a run's trace, and copies it to where `horovodrun --timeline-filename` asks."""

import functools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from twinrun.shared.files import write_text
from twinrun.shared.train import run_folder


@functools.cache  # Under MPI the command is a worker too, and a worker changes the variable.
def asked_by_horovodrun() -> Path | None:
    name = os.environ.get("HOROVOD_TIMELINE", "")
    return None if name in ("", "DYNAMIC") else Path(name)


def finish(folder: Path) -> None:
    trace = folder / run_folder.TIMELINE
    if not trace.exists():
        return
    if (text := trace.read_text()).startswith("["):
        write_text(trace, json.dumps(closed(text)))
    if copy := asked_by_horovodrun():
        shutil.copyfile(trace, copy)


def closed(text: str) -> list[object]:
    """The whole events in a trace of Horovod's, which may end in the middle of one."""
    events = []
    end = 0
    with suppress(ValueError):
        while True:
            event, end = json.JSONDecoder().raw_decode(text, text.index("{", end))
            events.append(event)
    return events
