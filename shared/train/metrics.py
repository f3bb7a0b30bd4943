"""Writing `metrics.jsonl`, and reading it as it grows."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from twinrun.shared.errors import InputError
from twinrun.shared.files import replacing
from twinrun.shared.records import to_json
from twinrun.shared.train import run_folder
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.results import Row, StepRow


def open_metrics(path: Path, plan: Plan, after_step: int) -> TextIO:
    """Opens the file to append, cut to the lines that an unbroken run has at `after_step`."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as kept:
        steps = 0
        for row in read_rows(path) if after_step else ():
            between_epochs = plan.ends_epoch(row.step) and row.step < plan.steps
            if row.step <= after_step and (isinstance(row, StepRow) or between_epochs):
                write_row(kept, row)
                steps += isinstance(row, StepRow)
        if steps != after_step:
            raise InputError(
                f"{path} holds {steps:,} of the checkpoint's {after_step:,} steps. Put it back."
            )
    return path.open("a", buffering=1, encoding="utf-8")  # By line, for the progress bar.


def write_row(file: TextIO, row: Row) -> None:
    file.write(json.dumps(to_json(row)) + "\n")


class Tail:
    """Follows a run's metrics, as `tail -f` does, once a new file has replaced any earlier one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / run_folder.METRICS
        self._offset = 0
        self._old_inode = self._inode()

    def new_lines(self) -> list[bytes]:
        if self._inode() in (None, self._old_inode):
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, _ = file.read().split(b"\n")
        self._offset += sum(map(len, lines)) + len(lines)
        return lines

    def _inode(self) -> int | None:
        return self._path.stat().st_ino if self._path.exists() else None


def read_rows(path: Path) -> Iterator[Row]:
    """The file's rows, up to where a crash cut it off."""
    cut_off = FileNotFoundError, json.JSONDecodeError, UnicodeError
    with run_folder.reading(path), suppress(*cut_off), path.open(encoding="utf-8-sig") as file:
        for line in filter(str.strip, file):
            yield run_folder.parse_row(line)
