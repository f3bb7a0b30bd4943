"""The reference's trace as it grows, so that the candidate can follow one step behind."""

import resource
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from twinrun.shared.config.schema import Framework
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.memory import available_bytes
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.parity.trace import Probes, TensorMap, Trace, TraceStep
from twinrun.shared.records import load_record, save_record

T = TypeVar("T")
_POLL_SECONDS = 0.02
_MAX_WEIGHTS_TOGETHER = 2**25
_MEMORY_MARGIN = 2


@dataclass(frozen=True)
class TraceStart:
    """What is known before the first step."""

    framework: Framework
    info: ModelInfo
    steps: int
    weights: TensorMap


@dataclass(frozen=True)
class _SavedStep:
    step: TraceStep
    probes: Probes | None
    peak_memory_bytes: int


class TraceStream:
    """One rank's files. A read waits for its file for as long as the reference's job runs."""

    def __init__(self, job: Job, rank: int) -> None:
        self._job = job
        self._rank = rank

    def save_start(self, start: TraceStart) -> None:
        save_record(self._path("start"), start)

    def save_step(self, step: TraceStep, probes: Probes | None) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        save_record(self._path(f"step-{step.number}"), _SavedStep(step, probes, peak))

    def save_whole(self, trace: Trace) -> None:
        save_record(self._path("trace"), trace)

    def start(self) -> TraceStart:
        """For a large model, waits for the reference to end: its weights are held many times."""
        start = self._read(TraceStart, "start")
        if start.info.description.weight_count > _MAX_WEIGHTS_TOGETHER:
            self._wait(None)
        return start

    def step(self, number: int) -> tuple[TraceStep, Probes | None]:
        """Waits for the reference to end if its first step shows that both might not fit."""
        saved = self._read(_SavedStep, f"step-{number}")
        needed = saved.peak_memory_bytes * len(self._job.places) * _MEMORY_MARGIN
        if number == 1 and needed > available_bytes():
            self._wait(None)
        return saved.step, saved.probes

    def whole(self) -> Trace:
        return self._read(Trace, "trace")

    def _path(self, name: str) -> Path:
        assert self._job.reference
        return self._job.reference / f"{name}-rank-{self._rank}.json"

    def _read(self, kind: type[T], name: str) -> T:
        self._wait(self._path(name))
        return load_record(kind, self._path(name))

    def _wait(self, file: Path | None) -> None:
        running = self._job.reference_scratch
        watchdog = Watchdog(self._job.config.layout.timeout_seconds)

        def must_wait() -> bool:
            return bool(running and running.exists() and not (file and file.exists()))

        if must_wait():
            self._job.report("waiting", self._rank)
            watchdog.rest()  # The reference has its own.
            while must_wait():
                time.sleep(_POLL_SECONDS)
            watchdog.allow_set_up()
