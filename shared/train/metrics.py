"""Writing `metrics.jsonl`, and reading it as it grows."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from twinrun.shared.errors import InputError
from twinrun.shared.files import replacing
from twinrun.shared.train import run_folder


class MetricsFile:
    """Appends a line at a time, unbuffered, so that a reader is never a step behind."""

    def __init__(self, folder: Path, after_step: int, evaluated_at: Callable[[int], bool]) -> None:
        """Keeps the lines up to `after_step`, less the evaluations that a whole run would lack."""
        path = folder / run_folder.METRICS
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as kept:
            steps = 0
            for text, line in lines_of(path) if after_step else ():
                if line["step"] <= after_step and (
                    "eval" not in line or evaluated_at(line["step"])
                ):
                    kept.write(text)
                    steps += "eval" not in line
            if steps != after_step:
                raise InputError(
                    f"{path} holds {steps:,} of the checkpoint's {after_step:,} steps. Put it back."
                )
        self._file = path.open("a", buffering=1, encoding="utf-8")

    def write(self, **line: Any) -> None:
        self._file.write(json.dumps(line) + "\n")

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Tail:
    """Waits for the next `MetricsFile`, since that drops the lines after its checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._path, self._read = folder / run_folder.METRICS, 0
        self._earlier = self._inode()

    def new_lines(self) -> list[bytes]:
        if self._inode() in (None, self._earlier):
            return []
        with self._path.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        self._read += sum(map(len, lines)) + len(lines)
        return lines

    def _inode(self) -> int | None:
        return self._path.stat().st_ino if self._path.exists() else None


def lines_of(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """As text and as read, up to where a crash cut the file off."""
    with suppress(FileNotFoundError, ValueError), path.open(encoding="utf-8-sig") as file:
        for text in filter(str.strip, file):
            yield text.rstrip() + "\n", json.loads(text)
