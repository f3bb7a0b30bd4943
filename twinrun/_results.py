"""A command's `result.json` as an object."""

from dataclasses import dataclass, field, fields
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


class RunResult(_Result):
    """The result of `run`."""

    @property
    def accuracy(self) -> float | None:
        """The last evaluation's accuracy, 0..1; None for regression."""
        accuracy: float | None = self.details["eval"]["accuracy"]
        return accuracy

    @property
    def loss(self) -> float:
        return float(self.details["eval"]["loss"])

    @property
    def samples_per_second(self) -> float:
        return float(self.details["samples_per_second"])


class _VerdictResult(_Result):
    """A result with a verdict."""

    @property
    def verdict(self) -> Verdict | None:
        """None for a comparison with one seed."""
        verdict: Verdict | None = self.details["verdict"]
        return verdict

    @property
    def summary(self) -> str:
        return str(self.details["summary"])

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
    """The result of `check`."""

    @property
    def divergence(self) -> Divergence | None:
        found = self.details["divergence"]
        return Divergence(*(found[each.name] for each in fields(Divergence))) if found else None

    @property
    def accepted(self) -> list[str]:
        return list(dict.fromkeys(each["name"] for each in self.details["accepted"]))

    @property
    def warnings(self) -> list[str]:
        return list(self.details["warnings"])


class CompareResult(_VerdictResult):
    """The result of `compare`."""

    @property
    def accuracy(self) -> dict[str, float | None]:
        """By framework, the mean over the seeds."""
        return {name: run["accuracy"] for name, run in self.details["runs"].items()}

    @property
    def samples_per_second(self) -> dict[str, float]:
        return {name: run["samples_per_second"] for name, run in self.details["runs"].items()}


def assert_parity(result: CheckResult | CompareResult) -> None:
    """The same as `result.assert_parity()`."""
    __tracebackhide__ = True
    result.assert_parity()
