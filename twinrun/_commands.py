"""Runs the commands. Imports none of our other packages, whose names a user's may have too."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinrun._results import CheckResult, CompareResult, RunResult

_BAD_INPUT = 2


class InputError(ValueError):
    """Bad input or set-up: exit status 2."""


class RunError(RuntimeError):
    """A run began and could not finish: exit status 3."""


def run(*arguments: str, **settings: Any) -> RunResult:
    """Trains on one framework."""
    return RunResult(*_execute("run", arguments, settings))


def compare(*arguments: str | Path, **settings: Any) -> CompareResult:
    """Trains on several frameworks, or reads finished runs. A verdict needs `seeds` above 1."""
    return CompareResult(*_execute("compare", arguments, settings))


def check(*arguments: str, **settings: Any) -> CheckResult:
    """Compares training step by step."""
    return CheckResult(*_execute("check", arguments, settings))


def _execute(
    command: str, arguments: tuple[str | Path, ...], settings: dict[str, Any]
) -> tuple[Path, dict[str, Any]]:
    words = [*map(str, arguments), *_as_arguments(settings)]
    placed = [word for word in words if word.startswith(("out=", "resume="))]
    placed.sort(key=lambda word: word.startswith("out="))
    made = None if placed else Path(tempfile.mkdtemp(prefix=f"twinrun-{command}-"))
    with tempfile.NamedTemporaryFile("r", prefix="twinrun-") as file:
        ended = subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                f"runners.{command}",
                *words,
                *(placed or [f"out={made}"]),
            ],
            env=os.environ | {"TWINRUN_ANSWER": file.name},
            capture_output=True,
            text=True,
            errors="replace",
        )
        answer = json.loads(file.read() or "{}")
    if made and made.exists() and not any(made.iterdir()):
        made.rmdir()
    if "result" not in answer:
        error = InputError if ended.returncode == _BAD_INPUT else RunError
        raise error(answer.get("error") or ended.stderr)
    return Path(answer["folder"]), answer["result"]


def _as_arguments(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _as_arguments(value, f"{prefix}{key}.")
        else:
            text = os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value)
            yield f"{prefix}{key}={text}"
