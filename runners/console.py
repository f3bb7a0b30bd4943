"""What the commands print. Markup is off, so that a user's text stays text."""

import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from runners.events import Events
from twinrun.shared.train.metrics import Tail
from twinrun.shared.train.plan import Plan

_SETTINGS: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
out = Console(**_SETTINGS, width=None if sys.stdout.isatty() else 160)
# A descriptor of its own, since under MPI a worker in this process turns stderr into its log.
status = Console(**_SETTINGS, file=os.fdopen(os.dup(2), "w", errors="backslashreplace"))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header."""
    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*row)
    out.print(table)


def print_notes(label: str, notes: Iterable[str]) -> None:
    for note in notes:
        out.print(f"{label}: {note}")


def progress_bar(*, transient: bool = False) -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=status,
        transient=transient,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
    )


@contextmanager
def following_run(label: str, folder: Path, plan: Plan) -> Iterator[None]:
    """One bar, fed from the run's metrics file, so that no worker spends time on drawing."""
    bar, over, tail = progress_bar(), threading.Event(), Tail(folder)
    task = bar.add_task(label, total=plan.steps, detail="starting")
    events = Events(folder) if plan.config.tensorboard else None

    def follow() -> None:
        finished = False
        while not finished:
            finished, lines = over.wait(0.5), tail.new_lines()
            if events:
                for text in lines:
                    events.add(json.loads(text))
            if steps := [text for text in lines[-2:] if b'"eval"' not in text]:
                line = json.loads(steps[-1])
                step, seconds = line["step"], line["seconds"]
                rate = (plan.samples_in(step) - plan.samples_in(1)) / seconds if seconds else 0
                detail = f"step {step}/{plan.steps}  loss {line['loss']:.4f}  {rate:,.0f}/s"
                bar.update(task, completed=step, detail=detail)

    reader = threading.Thread(target=follow, daemon=True)
    with bar:
        reader.start()
        try:
            yield
        finally:
            over.set()
            reader.join()
            if events:
                events.close()
