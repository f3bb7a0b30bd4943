"""The files of a run folder: writing them, and reading them back."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import safetensors.numpy

from twinrun.shared.config.loading import HEADER, load_settings
from twinrun.shared.config.schema import Config
from twinrun.shared.errors import InputError, RunError
from twinrun.shared.files import read_json, replacing, write_json
from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.records import T, from_json, to_json
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.results import FORMAT_VERSION, EvalRow, ResultHeader, RunResult, StepRow

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULT = "result.json"
REPORT = "report.html"
WEIGHTS = "weights.safetensors"
MODEL = "model.json"
CHECKPOINTS = "checkpoints"
TIMELINE = "timeline.json"
EVENTS = "tensorboard"


def save_tensors(path: Path, tensors: Tensors, **metadata: object) -> None:
    header = {key: str(v) for key, v in {"format_version": FORMAT_VERSION, **metadata}.items()}
    with replacing(path) as scratch:
        scratch.touch()
        default_mode = scratch.stat().st_mode
        _write_tensors(scratch, tensors, header, shown_as=path)
        scratch.chmod(default_mode)  # safetensors leaves a file that only its owner can read.


def save_scratch_tensors(path: Path, tensors: Tensors) -> None:
    """For a file that ends with the command, and so need not wait for the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _write_tensors(path, tensors, None, shown_as=path)


def _write_tensors(
    path: Path, tensors: Tensors, header: dict[str, str] | None, shown_as: Path
) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    dense = {name: np.require(value, requirements="C") for name, value in tensors.items()}
    try:
        safetensors.numpy.save_file(dense, path, header)
    except safetensors.SafetensorError as error:
        raise RunError(f"Cannot write {shown_as}: {error}. Make room on that disk.") from None


def load_tensors(path: Path) -> Tensors:
    return safetensors.numpy.load_file(path)


@contextmanager
def reading(path: Path, fix: str = "Put it back, or run it again.") -> Iterator[None]:
    """Turns the block's errors from a missing or damaged file into an error that names it."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {fix}") from None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise
        raise InputError(f"Cannot read {path}: {error.strerror or error}. {fix}") from None
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}. {fix}") from None
    except (ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        cause = str(error).removesuffix(".") if path.stat().st_size else "it is empty"
        raise InputError(f"{path} is damaged: {cause}. {fix}") from None


def parse_row(line: str | bytes) -> StepRow | EvalRow:
    """Validates a line of `metrics.jsonl`."""
    row = json.loads(line)
    if isinstance(row, dict) and "eval" in row:
        return from_json(EvalRow, row, "a line", strict=True)
    return from_json(StepRow, row, "a line", strict=True)


def read_rows(path: Path) -> Iterator[StepRow | EvalRow]:
    """The file's rows, up to where a crash cut it off."""
    cut_off = FileNotFoundError, json.JSONDecodeError, UnicodeError
    with reading(path), suppress(*cut_off), path.open(encoding="utf-8-sig") as file:
        for line in filter(str.strip, file):
            yield parse_row(line)


def open_metrics(folder: Path, plan: Plan, after_step: int) -> TextIO:
    """Opens the metrics to append, cut to the lines that an unbroken run has at `after_step`."""
    path = folder / METRICS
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


def write_row(file: TextIO, row: StepRow | EvalRow) -> None:
    file.write(json.dumps(to_json(row)) + "\n")


class MetricsTail:
    """Follows a run's metrics, as `tail -f` does, once a new file has replaced any earlier one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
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


def read_config(folder: Path, overrides: dict[str, str] | None = None) -> Config:
    with reading(folder / CONFIG):
        text = (folder / CONFIG).read_bytes()
        # Cut off at a line's end it is still YAML, and defaults would stand in for the rest.
        if HEADER.encode().startswith(text[: len(HEADER)]) and b"\npython:" not in text:
            raise ValueError("it is cut short")
    return load_settings({"experiment": str(folder / CONFIG)} | (overrides or {}))


def read_description(folder: Path) -> Description:
    with reading(folder / MODEL):
        return from_json(Description, read_json(folder / MODEL), "its content")


def write_result(folder: Path, result: ResultHeader) -> None:
    write_json(folder / RESULT, to_json(result))


def read_result(folder: Path, kind: type[T]) -> T:
    """The folder's `result.json`, validated as a `kind`."""
    with reading(folder / RESULT):
        if not (folder / RESULT).exists():
            raise InputError(f"{folder} holds no finished run: it has no {RESULT}.")
        saved = from_json(dict[str, Any], read_json(folder / RESULT), "its content")
        require_known_format(folder, saved["format_version"])
        return from_json(kind, saved, "its content", strict=True)


def command_of(folder: Path) -> str:
    """The command that wrote the folder's `result.json`."""
    return read_result(folder, ResultHeader).command


def require_known_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this twinrun reads up to "
            f"{FORMAT_VERSION}. Upgrade twinrun."
        )


@dataclass(frozen=True)
class Run:
    """The files of a finished `twinrun run`, read and checked against each other."""

    folder: Path
    config: Config
    result: RunResult
    description: Description
    steps: list[StepRow]
    evaluations: list[EvalRow]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if command_of(folder) != "run":
            raise InputError(f"{folder} is not a single run. Name the run folders inside it.")
        result = read_result(folder, RunResult)
        with reading(folder / METRICS):
            text = (folder / METRICS).read_text(encoding="utf-8-sig")
            rows = [parse_row(line) for line in text.splitlines() if line.strip()]
            steps = [row for row in rows if isinstance(row, StepRow)]
            evaluations = [row for row in rows if isinstance(row, EvalRow)]
            if [row.step for row in steps] != list(range(1, result.steps + 1)):
                raise ValueError(f"it does not hold steps 1 to {result.steps}")
            if not evaluations or evaluations[-1].eval != result.eval:
                raise ValueError(f"it does not end with the evaluation in {RESULT}")
        description = read_description(folder)
        return cls(folder, read_config(folder), result, description, steps, evaluations)
