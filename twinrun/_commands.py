"""Runs each command in a subprocess. It never imports `runners`, a name users may have too."""

import json
import numbers
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinrun._results import CheckResult, CompareResult, ConvertResult, PortResult, RunResult

_BAD_INPUT = 2
_ARGUMENT_BYTES = 2**17
"""Linux's limit on one argument."""
_FACTORY_KEYS = re.compile(r"(model|optimizer|loss)(\.(tf|torch)\b.*)?", re.IGNORECASE)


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


def convert(*arguments: str, **settings: Any) -> ConvertResult:
    """Writes a Keras model's weights for a PyTorch module, and proves its predictions."""
    return ConvertResult(*_execute("convert", arguments, settings))


def port(*arguments: str, **settings: Any) -> PortResult:
    """Writes a Keras model as PyTorch code in the result's folder, and checks it."""
    return PortResult(*_execute("port", arguments, settings))


def assert_parity(result: CheckResult | CompareResult | ConvertResult | PortResult) -> None:
    """The same as `result.assert_parity()`."""
    __tracebackhide__ = True
    result.assert_parity()


def _execute(
    command: str, arguments: tuple[str | Path, ...], settings: dict[str, Any]
) -> tuple[Path, dict[str, Any]]:
    argv = [*map(_as_argument, arguments), *_as_arguments(settings)]
    for argument in argv:
        if "\0" in argument or len(argument.encode(errors="replace")) >= _ARGUMENT_BYTES:
            raise InputError(
                f"{argument[:40]!r} cannot be a command's argument, which has under "
                f"{_ARGUMENT_BYTES:,} bytes and no NUL. Put large values in a file."
            )
    has_folder = any(argument.startswith(("out=", "resume=")) for argument in argv)
    made = None if has_folder else Path(tempfile.mkdtemp(prefix=f"twinrun-{command}-"))
    argv += [f"out={made}"] if made else []
    with tempfile.NamedTemporaryFile("r", prefix="twinrun-") as file:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", f"runners.{command}", *argv],
            env=os.environ | {"TWINRUN_ANSWER": file.name},
            capture_output=True,
            text=True,
            errors="replace",
        )
        answer = json.loads(file.read() or "{}")
    if made and made.exists() and not any(made.iterdir()):
        made.rmdir()
    if answer.get("result") is None:
        error = InputError if ended.returncode == _BAD_INPUT else RunError
        raise error(answer.get("error") or ended.stderr)
    return Path(answer["folder"]), answer["result"]


def _as_argument(argument: object) -> str:
    if not isinstance(argument, str | os.PathLike):
        raise InputError(
            f"A positional argument is of type {type(argument).__name__}. Pass strings such as "
            "'model.tf=file.py:function', or keywords such as model={'tf': 'file.py:function'}."
        )
    return os.fsdecode(argument)


def _as_arguments(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _as_arguments(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={_as_text(f'{prefix}{key}', value)}"


def _as_text(key: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{key} cannot reach the process that twinrun runs in: {error}. {_what_to_pass(key)}"
        ) from None


def _plain(value: object) -> str | float:
    """A path or a NumPy number as JSON can hold it."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(f"it holds an object of type {type(value).__name__}")


def _what_to_pass(key: str) -> str:
    if found := _FACTORY_KEYS.fullmatch(key):
        example = f"{found[1]}={{'{found[3] or 'tf'}': 'file.py:function'}}"
        return f"Name a function that builds it: {example}."
    if key.lower() == "data.load":
        return "Name the function: data={'load': 'file.py:function'}."
    if key.lower() in ("data", "data.path", "data.x", "data.y"):
        return (
            "Save arrays with numpy.savez('data.npz', x=x, y=y); pass data={'path': 'data.npz'}, "
            "or name a function that returns them: data={'load': 'file.py:function'}."
        )
    return "Pass text, a path, a number, a bool, None, or a list or dict of those."
