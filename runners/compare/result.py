"""The `result.json` of `twinrun compare`."""

from dataclasses import dataclass, field

from runners.compare.equivalence import Equivalence
from twinrun.shared.parity.findings import Accepted
from twinrun.shared.parity.scope import Scope
from twinrun.shared.train.results import AsyncStats, Evaluation, ResultHeader


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """The outcome of one test that counts towards the verdict. `words` says it in a sentence."""

    test: str
    framework: str
    verdict: str
    words: str


@dataclass(frozen=True, kw_only=True)
class EquivalenceCriterion(Equivalence, Criterion):
    """The outcome of an equivalence test, with its confidence interval."""

    margin: float


@dataclass(frozen=True, kw_only=True)
class FrameworkSummary:
    """One framework's runs: scores are means over the seeds, and times are medians."""

    framework: str
    workers: int
    threads: int
    transport: str
    steps: int
    folders: list[str]
    evals: list[Evaluation]
    accuracy: float | None
    accuracy_deviation: float | None
    loss: float
    samples_per_second: float
    startup_seconds: float
    communication_share: float | None
    asynchronous: AsyncStats | None
    reached_target: int
    steps_to_target: int | float | None
    seconds_to_target: float | None


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A framework's summary against the reference's."""

    accuracy_points: float | None
    loss: float
    largest_relative_step_loss: float | None
    speed_ratio: float


@dataclass(frozen=True, kw_only=True)
class CompareResult(ResultHeader):
    """A finished comparison. Older ones lack the fields that have defaults."""

    frameworks: list[str]
    failures: dict[str, str]
    verdict: str | None
    tests: list[EquivalenceCriterion | Criterion]
    target: float | None
    warnings: list[str]
    accepted: list[Accepted] = field(default_factory=list)
    scope: Scope | None = None
    seeds: list[int]
    runs: dict[str, FrameworkSummary]
    differences: dict[str, Difference]
    data_sha256: str
    summary: str = ""
