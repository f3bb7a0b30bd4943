"""A command's `result.json` as an object."""

from dataclasses import dataclass, field, fields
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Literal

Verdict = Literal["pass", "fail", "inconclusive"]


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

    def assert_parity(self) -> None:
        """Raises `ParityError` unless the verdict is `pass`."""
        __tracebackhide__ = True
        if not self:
            raise ParityError(self._diagnosis())

    def _diagnosis(self) -> str:
        return self.summary

    def __bool__(self) -> bool:
        """True only for a pass, so that `assert result` is a real test."""
        return self.verdict == "pass"


class _ReportedResult(_VerdictResult):
    """A verdict that comes with a report."""

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def _diagnosis(self) -> str:
        return f"{self.summary}\nReport: {self.report}"


@dataclass(frozen=True)
class Divergence:
    """Where a failed check or conversion first differs, and why."""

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


def _divergence(details: dict[str, Any]) -> Divergence | None:
    found = details["divergence"]
    return Divergence(*(found[each.name] for each in fields(Divergence))) if found else None


class CheckResult(_ReportedResult):
    """The verdict of a step-by-step check, and where the frameworks first differ."""

    warnings: list[str] = _detail("warnings")

    @property
    def divergence(self) -> Divergence | None:
        return _divergence(self.details)

    @property
    def accepted(self) -> list[str]:
        return list(dict.fromkeys(each["name"] for each in self.details["accepted"]))


class ConvertResult(_VerdictResult):
    """The verdict on a converted module's predictions, and its file of weights."""

    warnings: list[str] = _detail("warnings")

    @property
    def divergence(self) -> Divergence | None:
        return _divergence(self.details)

    @property
    def state_dict(self) -> Path | None:
        """The file for `torch.load`. None unless the verdict is `pass`."""
        return self.folder / self.details["file"] if self else None


class PortResult(_VerdictResult):
    """The verdict on a written port. It is `incomplete` if something could not be ported."""

    warnings: list[str] = _detail("warnings")
    not_ported: list[str] = _detail("not_ported")


class CompareResult(_ReportedResult):
    """The verdict of training on several frameworks, and each one's accuracy and throughput."""

    @property
    def accuracy(self) -> dict[str, float | None]:
        """By framework, the mean over the seeds."""
        return {name: run["accuracy"] for name, run in self.details["runs"].items()}

    @property
    def samples_per_second(self) -> dict[str, float]:
        return {name: run["samples_per_second"] for name, run in self.details["runs"].items()}
