"""A worker of a parameter-server job.

The servers hand out tickets, the numbers of the plan's batches. A worker takes a ticket with the
present weights, and sends back its gradients. The chief, worker 0, also keeps the records.
"""

import math
import time
from collections import Counter
from dataclasses import astuple, dataclass
from typing import Any, Literal, Protocol

from twinrun.shared.distributed.group import SingleWorker
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.signals import Signals
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import TwinrunError
from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.recorder import Recorder
from twinrun.shared.train.replica import ReplicaSpec, Trainable
from twinrun.shared.train.start import start
from twinrun.shared.train.step import StepMetrics

Tally = Literal["arrived", "left", "stopped"]
TALLIES: tuple[Tally, ...] = ("arrived", "left", "stopped")
_LEAST_PATIENCE_SECONDS = 10.0


@dataclass(frozen=True)
class Update:
    """What the servers note of an update."""

    worker: float
    ticket: float
    samples: float
    loss: float
    penalty: float
    correct: float
    rate: float
    """Of the plan; the servers put the optimizer's own in its place."""
    staleness: float
    """Sent as the global step at which the weights were read, and noted as the steps since."""


class Servers(Protocol):
    """A worker's line to the parameter servers."""

    transport: str

    def step_alone(self, batch: Batch) -> tuple[Tensors, StepMetrics]:
        """The changes for `push`: each weight's gradient, and each statistic's new value."""

    def initialize(self, state: TrainingState) -> None: ...

    def tally(self, name: Tally, add: int = 0) -> int:
        """A count shared by the workers. It waits for the chief to have initialized."""

    def ticket(self) -> int | None:
        """None once a worker has added to `stopped`."""

    def pull(self) -> tuple[int, Tensors]:
        """The global step, and the weights."""

    def push(self, changes: Tensors, update: list[float]) -> None:
        """Applies gradients and statistics, then counts the global step and notes the update."""

    def updates(self) -> list[list[float]]:
        """Those noted since the last call."""

    def state(self, step: int) -> TrainingState: ...

    def close(self) -> None: ...


def shards(description: Description, servers: int) -> list[list[str]]:
    """The tensors of each server: the largest first, each to the server that has least."""
    sizes = {
        f"{layer.name}/{role}": math.prod(shape)
        for layer in description.layers
        for role, shape in layer.shapes.items()
    }
    held: list[list[str]] = [[] for _ in range(servers)]
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        min(held, key=lambda names: sum(map(sizes.__getitem__, names))).append(name)
    return held


class Worker:
    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Trainable, servers: Servers, rank: int
    ) -> None:
        self._job, self._spec, self._replica, self._servers = job, spec, replica, servers
        self._rank, self._plan, self._workers = rank, spec.plan, job.config.layout.workers
        self._watchdog = Watchdog(job.config.layout.timeout_seconds)
        self._signals = Signals(job, rank)
        self._taken, self._slowest_step = 0, 0.0

    def run(self) -> object:
        # Compile first, then wait for the others, or the quickest to start could finish alone.
        weights = self._replica.weights()
        self._servers.step_alone(self._batch(1))
        self._replica.set_weights(weights)
        self._prepare()
        self._servers.tally("arrived", 1)
        self._signals.listen()
        while self._servers.tally("arrived") < self._workers:
            time.sleep(0.01)
        while (ticket := self._servers.ticket()) and ticket <= self._plan.steps:
            self._step(ticket)
            if self._signals.received:
                self._servers.tally("stopped", 1)
        self._servers.tally("left", 1)
        self._finish()
        return None

    def _prepare(self) -> None:
        pass

    def _finish(self) -> None:
        pass

    def _batch(self, ticket: int) -> Batch:
        return self._plan.batch(ticket, 0, self._spec.data, self._replica.description.dropouts)

    def _step(self, ticket: int) -> None:
        self._watchdog.feed()
        began, batch = time.monotonic(), self._batch(ticket)
        read_at, weights = self._servers.pull()
        self._replica.set_weights(weights)
        changes, metrics = self._servers.step_alone(batch)
        figures = metrics.loss, metrics.penalty, metrics.correct, batch.rate, read_at
        update = Update(self._rank, ticket, batch.global_size, *figures)
        self._servers.push(changes, list(astuple(update)))
        self._taken += 1
        self._slowest_step = max(self._slowest_step, time.monotonic() - began)


class Chief(Worker):
    def run(self) -> dict[str, Any]:
        try:
            super().run()
        except TwinrunError:
            if self._job.config.job_name:  # Nothing else would end servers started by hand.
                self._servers.close()
            raise
        return self._result()

    def _prepare(self) -> None:
        group = SingleWorker()
        begun = start(self._job, self._spec, self._replica, group)
        self._servers.initialize(self._replica.state(begun.step))
        self._recorder = Recorder(self._job, self._spec, self._replica, group, begun)
        self._watchdog = self._recorder.watchdog
        self._missing = set(range(begun.step + 1, self._plan.steps + 1))
        self._by_worker: Counter[int] = Counter()
        self._by_staleness: Counter[int] = Counter()

    def _step(self, ticket: int) -> None:
        if not self._taken:
            self._recorder.clock.start()
        self._recorder.before_step(self._taken)
        super()._step(ticket)
        self._keep_records()

    def _keep_records(self) -> int:
        """The clock runs through evaluations and checkpoints, since the other workers do."""
        recorder, updates = self._recorder, [Update(*each) for each in self._servers.updates()]
        for update in (each for each in updates if each.ticket in self._missing):
            self._missing.remove(int(update.ticket))
            step, worker, staleness = recorder.step + 1, int(update.worker), int(update.staleness)
            self._by_worker[worker] += 1
            self._by_staleness[staleness] += 1
            metrics = StepMetrics(update.loss, update.penalty, update.correct, 0, 0, update.rate)
            logged = self._servers.pull()[1] if recorder.logs_weights_at(step) else None
            recorder.record(
                metrics, int(update.samples), logged, worker=worker, staleness=staleness
            )
            if recorder.evaluates_at(step):
                self._replica.set_weights(self._servers.pull()[1])
                recorder.evaluate()
            if recorder.saves_at(step) or recorder.checkpoint_is_old:
                recorder.checkpoint(self._servers.state)
        return len(updates)

    def _finish(self) -> None:
        self._watchdog.rest()
        heard_at, patience = time.monotonic(), max(_LEAST_PATIENCE_SECONDS, 5 * self._slowest_step)
        while (
            self._servers.tally("left") < self._workers and time.monotonic() < heard_at + patience
        ):
            heard_at = time.monotonic() if self._keep_records() else heard_at
            time.sleep(0.01)
        self._keep_records()
        while self._missing and not self._servers.tally("stopped"):  # A lost worker's tickets.
            self._step(min(self._missing))
        self._recorder.end_loop()
        self._recorder.checkpoint(self._servers.state)
        if not self._by_worker:
            self._replica.set_weights(self._servers.pull()[1])

    def _result(self) -> dict[str, Any]:
        lost = self._workers - self._servers.tally("left")
        self._servers.close()
        steps = max(self._by_worker.total(), 1)
        return self._recorder.finish() | {
            "workers": self._workers,
            "transport": self._servers.transport,
            "input_share": None,
            "communication_share": None,
            "asynchronous": {
                "servers": self._job.config.layout.servers,
                "shares": [self._by_worker[rank] / steps for rank in range(self._workers)],
                "mean_staleness": sum(k * n for k, n in self._by_staleness.items()) / steps,
                "max_staleness": max(self._by_staleness, default=0),
                "lost_workers": lost,
            },
        }
