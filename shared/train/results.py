"""Workers' replies, and a run's metrics and result. docs/run-folders.md explains the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from pydantic import Field

FORMAT_VERSION = 1

T = TypeVar("T")
Omittable = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A field that is left out of the JSON when it is None."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Mean loss, penalties included, and accuracy, which is None for regression."""

    loss: float
    accuracy: float | None


@dataclass(frozen=True, kw_only=True)
class Evaluation(Scores):
    """Scores on the evaluation set. Only a regression has `penalty` and `squared_error`."""

    samples: int
    penalty: Omittable[float] = None
    squared_error: Omittable[float] = None


@dataclass(frozen=True, kw_only=True)
class Row:
    """A line of `metrics.jsonl`. `seconds` is the training time so far."""

    step: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class StepRow(Scores, Row):
    """The line of a training step. Only an asynchronous one has `worker` and `staleness`."""

    lr: float
    worker: Omittable[int] = None
    staleness: Omittable[int] = None
    weights: Omittable[dict[str, float]] = None


@dataclass(frozen=True, kw_only=True)
class EvalRow(Row):
    """The line of an evaluation. `train` has the means of the epoch so far."""

    epoch: int
    eval: Evaluation
    train: Scores


@dataclass(frozen=True, kw_only=True)
class Performance:
    """Speed and memory of a training loop. It is the reply to a `time` job."""

    workers: int
    transport: str
    parameters: int
    samples_per_second: float
    input_share: float | None
    communication_share: float | None
    startup_seconds: float
    first_step_seconds: float
    peak_memory_bytes: int
    peak_device_bytes: int | None
    batches_made_on: str
    code_sha256: dict[str, str]
    steps: int
    execution: str | None = None
    """Rank 0's `Execution.mode`. An older result has none."""
    execution_note: Omittable[str] = None


@dataclass(frozen=True, kw_only=True)
class AsyncStats:
    """How a parameter-server job's updates were divided among its workers, and how stale."""

    servers: int
    shares: list[float]
    mean_staleness: float
    max_staleness: int
    lost_workers: int


@dataclass(frozen=True, kw_only=True)
class TrainReply(Performance):
    """The reply to a `train` job."""

    resumed_from_step: int | None
    eval: Evaluation
    train_seconds: float
    initializers: Mapping[str, Sequence[int | float | None]]
    notes: list[str]
    asynchronous: Omittable[AsyncStats] = None


@dataclass(frozen=True)
class AllreduceReply:
    """The reply to an `allreduce` job, in which each worker adds its rank plus one."""

    sum: float
    transport: str


@dataclass(frozen=True, kw_only=True)
class GpuUsage:
    """Rank 0's GPU model, and the load that was sampled on the job's GPUs."""

    name: str
    shared: bool
    utilization_percent: float | None
    peak_used_mb: int | float | None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a job actually ran."""

    threads: int
    cores_bound: bool
    hosts: list[str]
    device: str
    gpu: GpuUsage | None


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The machine that ran the command."""

    cpu: str
    cores: int | None
    memory_gib: float
    system: str


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The software, machine and data that a result came from."""

    versions: dict[str, str]
    hardware: Hardware
    launcher: str
    data_sha256: str


@dataclass(frozen=True, kw_only=True)
class ResultHeader:
    """The fields that every command's `result.json` starts with."""

    format_version: int = FORMAT_VERSION
    command: str
    experiment: str


@dataclass(frozen=True, kw_only=True)
class RunResult(Provenance, Layout, TrainReply, ResultHeader):
    """The `result.json` of `twinrun run`."""

    framework: str
    seed: int
    precision: str
    restarts: int
    warnings: list[str]
