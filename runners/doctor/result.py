"""The record in the doctor's file. docs/gpus.md explains its fields."""

from dataclasses import dataclass, field
from typing import Literal

from twinrun.shared.config.schema import Framework, Side
from twinrun.shared.train.results import FORMAT_VERSION, Hardware, Layout, Performance


@dataclass(frozen=True)
class Card:
    """A GPU as nvidia-smi describes it. A MIG instance has only a name."""

    name: str
    compute_capability: str | None
    memory: str | None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The software and hardware of the host that ran the command."""

    versions: dict[Side, dict[str, str]]
    hardware: Hardware
    driver: str | None
    driver_problem: str | None
    gpus: list[Card]


@dataclass(frozen=True, kw_only=True)
class AllreduceFigures:
    """The sum of the ranks, counted from 1, and what carried it."""

    workers: int
    device: str
    transport: str
    sum: float

    @property
    def used_nccl(self) -> bool:
        return self.transport.endswith("-nccl")


@dataclass(frozen=True, kw_only=True)
class LossFigures:
    """Each step's loss and that of the run that it is held to, and the largest difference."""

    losses: list[float]
    expected_losses: list[float]
    relative_difference: float
    tolerance: float


@dataclass(frozen=True, kw_only=True)
class SpeedFigures:
    """What a `time` job measured, where, and what may have slowed it."""

    performance: Performance
    layout: Layout
    warnings: list[str]


Figures = AllreduceFigures | LossFigures | SpeedFigures


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one test of one framework ended."""

    framework: Framework
    test: str
    passed: bool
    summary: str
    """What it found, or the error that ended it."""
    figures: Figures | None = None
    logs: dict[str, str] = field(default_factory=dict)
    """After a failure, the end of each log, by file name."""


@dataclass(kw_only=True)
class DoctorResult:
    """All that the doctor has found so far."""

    format_version: int = FORMAT_VERSION
    command: str = "doctor"
    verdict: Literal["pass", "fail", "unfinished"] = "unfinished"
    device: str
    workers: int
    machine: Machine
    not_tested: dict[Framework, str]
    """The reason for each framework that was left out."""
    nccl_passed: list[Framework] = field(default_factory=list)
    """The frameworks whose allreduce went through NCCL and gave the right sum."""
    tests: list[Outcome] = field(default_factory=list)
