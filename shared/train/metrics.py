"""Writing `metrics.jsonl`, and reading it as it grows."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from twinrun.shared.errors import InputError
from twinrun.shared.files import replacing
from twinrun.shared.records import to_json
from twinrun.shared.train import run_folder
from twinrun.shared.train.results import Row, StepRow


class MetricsFile:
    """Appends a line at a time, unbuffered, so that a reader is never a step behind."""

    def __init__(self, folder: Path, after_step: int, evaluated_at: Callable[[int], bool]) -> None:
        """Keeps the lines up to `after_step`, less evaluations that an unbroken run would lack."""
        path = folder / run_folder.METRICS
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as kept:
            steps = 0
            for row in read_rows(path) if after_step else ():
                if row.step <= after_step and (isinstance(row, StepRow) or evaluated_at(row.step)):
                    print(json.dumps(to_json(row)), file=kept)
                    steps += isinstance(row, StepRow)
            if steps != after_step:
                raise InputError(
                    f"{path} holds {steps:,} of the checkpoint's {after_step:,} steps. Put it back."
                )
        self._file = path.open("a", buffering=1, encoding="utf-8")

    def write(self, row: Row) -> None:
        self._file.write(json.dumps(to_json(row)) + "\n")

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Tail:
    """Follows a run's metrics, once a new `MetricsFile` has replaced any earlier attempt's."""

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
            yield run_folder.parse_row(json.loads(line))
