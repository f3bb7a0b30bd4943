"""twinrun from Python, for regression tests:

    def test_port():
        twinrun.check("model.tf=old.py:build", "model.torch=new.py:build").assert_parity()

Each function runs the command of its name in a process of its own, so a test's process loads no
framework. Settings are `key=value` strings, or keywords: `layout={"workers": 2}`.
"""

import json
import numbers
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Literal

__all__ = [
    "CheckResult",
    "CompareResult",
    "Divergence",
    "InputError",
    "ParityError",
    "RunError",
    "RunResult",
    "assert_parity",
    "check",
    "compare",
    "run",
]

Verdict = Literal["pass", "fail", "inconclusive"]
_BAD_INPUT = 2
_ARGUMENT_BYTES = 2**17
"""Linux's limit on one argument."""
_FACTORY_KEYS = re.compile(r"(model|optimizer|loss)(\.(tf|torch)\b.*)?", re.IGNORECASE)


class InputError(ValueError):
    """Bad input or set-up: exit status 2."""


class RunError(RuntimeError):
    """A run began and could not finish: exit status 3."""


class ParityError(AssertionError):
    """Raised by `assert_parity`, with the diagnosis as its message."""


@dataclass(frozen=True)
class _Result:
    """A finished command's output folder and result."""

    folder: Path
    details: dict[str, Any] = field(repr=False)
    """All of `result.json`."""


def _detail(*keys: str) -> Any:
    """A property that reads the value at `keys` in `details`."""
    return property(lambda self: reduce(getitem, keys, self.details))


class RunResult(_Result):
    """The last evaluation's scores and the throughput of one training run."""

    accuracy: float | None = _detail("eval", "accuracy")
    """From 0 to 1; None for regression."""
    loss: float = _detail("eval", "loss")
    samples_per_second: float = _detail("samples_per_second")


class _VerdictResult(_Result):
    """The result of a command that passes or fails a port."""

    verdict: Verdict | None = _detail("verdict")
    """None for a comparison with one seed."""
    summary: str = _detail("summary")

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def assert_parity(self) -> None:
        """Raises `ParityError` unless the verdict is `pass`."""
        __tracebackhide__ = True
        if not self:
            raise ParityError(f"{self.summary}\nReport: {self.report}")

    def __bool__(self) -> bool:
        """True only for a pass, so that `assert result` is a real test."""
        return self.verdict == "pass"


@dataclass(frozen=True)
class Divergence:
    """Where a failed check first differs, and why."""

    framework: str
    step: int
    stage: str
    layer: str
    tensor: str
    difference: float | None
    tolerance: float | None
    """This and `difference` are None if NaN or infinite."""
    cause: str
    fix: str


class CheckResult(_VerdictResult):
    """The verdict of a step-by-step check, and where the frameworks first differ."""

    warnings: list[str] = _detail("warnings")

    @property
    def divergence(self) -> Divergence | None:
        found = self.details["divergence"]
        return Divergence(*(found[each.name] for each in fields(Divergence))) if found else None

    @property
    def accepted(self) -> list[str]:
        return list(dict.fromkeys(each["name"] for each in self.details["accepted"]))


class CompareResult(_VerdictResult):
    """The verdict of training on several frameworks, and each one's accuracy and throughput."""

    @property
    def accuracy(self) -> dict[str, float | None]:
        """By framework, the mean over the seeds."""
        return {name: run["accuracy"] for name, run in self.details["runs"].items()}

    @property
    def samples_per_second(self) -> dict[str, float]:
        return {name: run["samples_per_second"] for name, run in self.details["runs"].items()}


def run(*arguments: str, **settings: Any) -> RunResult:
    """Trains on one framework."""
    return RunResult(*_execute("run", arguments, settings))


def compare(*arguments: str | Path, **settings: Any) -> CompareResult:
    """Trains on several frameworks, or reads finished runs. A verdict needs `seeds` above 1."""
    return CompareResult(*_execute("compare", arguments, settings))


def check(*arguments: str, **settings: Any) -> CheckResult:
    """Compares training step by step."""
    return CheckResult(*_execute("check", arguments, settings))


def assert_parity(result: CheckResult | CompareResult) -> None:
    """The same as `result.assert_parity()`."""
    __tracebackhide__ = True
    result.assert_parity()


def _execute(
    command: str, arguments: tuple[str | Path, ...], settings: dict[str, Any]
) -> tuple[Path, dict[str, Any]]:
    if others := [each for each in arguments if not isinstance(each, str | os.PathLike)]:
        raise InputError(
            f"A positional argument is of type {type(others[0]).__name__}. Pass strings such as "
            "'model.tf=file.py:function', or keywords such as model={'tf': 'file.py:function'}."
        )
    argv = [*map(os.fsdecode, arguments), *_as_arguments(settings)]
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
        ended = subprocess.run(  # Never import `runners`, a name that users may have too.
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
    if key.lower() in ("data", "data.path", "data.x", "data.y"):
        return "Save arrays with numpy.savez('data.npz', x=x, y=y); pass data={'path': 'data.npz'}."
    return "Pass text, a path, a number, a bool, None, or a list or dict of those."
