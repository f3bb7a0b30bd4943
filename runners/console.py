"""What the commands print. Markup is off, so that a user's text stays text."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runners.events import Events
from runners.launch.launcher import Launcher
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.results import StepRow
from twinrun.shared.train.run_folder import MetricsTail, parse_row

_SETTINGS: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
out = Console(**_SETTINGS, width=None if sys.stdout.isatty() else 160)
# A copy of stderr, since under MPI a worker in this process redirects stderr to its log.
status = Console(**_SETTINGS, file=os.fdopen(os.dup(2), "w", errors="backslashreplace"))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints `rows`, of which the first is the header."""
    table = Table(*rows[0], box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*row)
    out.print(table)


def print_notes(label: str, notes: Iterable[str]) -> None:
    for note in notes:
        out.print(f"{label}: {note}")


def print_verdict(summary: str, warnings: list[str], notes: list[str], report: Path) -> None:
    out.print(summary)
    print_notes("warning", warnings)
    print_notes("note", notes)
    out.print(f"Report: {report}")


class _Stages:
    """The progress line of a launcher's jobs. Rich renders it anew at each refresh."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def __rich__(self) -> Text:
        jobs = self._launcher.running
        return Text("; ".join(f"{each.job.config.framework}: {each.stage}" for each in jobs))


def showing_stages(launcher: Launcher) -> AbstractContextManager[object]:
    return status.status(_Stages(launcher), refresh_per_second=5)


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
    """Shows a run's progress. A thread reads its metrics file, so no worker spends time on it."""
    bar = progress_bar()
    task = bar.add_task(label, total=plan.steps, detail="starting")
    tail = MetricsTail(folder)
    events = Events(folder) if plan.config.tensorboard else None
    run_ended = threading.Event()

    def follow() -> None:
        finished = False
        while not finished:
            finished = run_ended.wait(0.5)
            lines = tail.new_lines()
            if events:
                for text in lines:
                    events.add(parse_row(text))
            for row in map(parse_row, lines[-2:]):
                if isinstance(row, StepRow):
                    samples = plan.samples_in(row.step) - plan.samples_in(1)
                    rate = samples / row.seconds if row.seconds else 0
                    detail = f"step {row.step}/{plan.steps}  loss {row.loss:.4f}  {rate:,.0f}/s"
                    bar.update(task, completed=row.step, detail=detail)

    reader = threading.Thread(target=follow, daemon=True)
    with bar, closing(events) if events else nullcontext():
        reader.start()
        try:
            yield
        finally:
            run_ended.set()
            reader.join()
