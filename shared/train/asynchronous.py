"""A worker of a parameter-server job.

A worker asks the servers for a ticket, which is the number of the next batch, pulls the weights
and pushes its gradients. The chief, worker 0, also logs, evaluates and saves checkpoints.
"""

import math
import time
from collections import Counter
from dataclasses import astuple, dataclass, replace
from typing import Literal, Protocol, get_args

from twinrun.shared.distributed.group import SingleWorker
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.signals import Signals
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import TwinrunError
from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.model.optimizer import AVERAGE
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.recorder import Recorder
from twinrun.shared.train.replica import ReplicaSpec, Trainable
from twinrun.shared.train.results import AsyncStats, TrainReply
from twinrun.shared.train.step import StepMetrics

Tally = Literal["arrived", "left", "stopped"]
"""The counts that the servers keep: workers that are ready, are done, or got a stop signal."""
TALLIES: tuple[Tally, ...] = get_args(Tally)
_MIN_WAIT_SECONDS = 10.0


@dataclass(frozen=True)
class LoggedUpdate:
    """The servers' log entry for one applied update."""

    worker: float
    ticket: float
    samples: float
    loss: float
    penalty: float
    correct: float
    rate: float
    """The plan's learning rate, which the servers replace with their optimizer's."""
    staleness: float
    """Sent as the global step at which the weights were pulled; logged as the steps since."""


class Servers(Protocol):
    """A worker's client of the parameter servers."""

    transport: str

    def compute_gradients(self, batch: Batch) -> tuple[Tensors, StepMetrics]:
        """Runs the batch locally. Returns gradients and new BatchNorm statistics, for `push`."""

    def initialize(self, state: TrainingState) -> None: ...

    def tally(self, name: Tally, add: int = 0) -> int:
        """Adds to a shared count of workers and returns it. Blocks until `initialize` has run."""

    def ticket(self) -> int | None:
        """The number of the next batch, or None once any worker has counted itself `stopped`."""

    def pull(self) -> tuple[int, Tensors]:
        """The global step, and the weights."""

    def push(self, changes: Tensors, update: list[float]) -> None:
        """Applies the changes, advances the global step and logs a `LoggedUpdate`."""

    def updates(self) -> list[list[float]]:
        """The `LoggedUpdate`s logged since the last call."""

    def state(self, step: int) -> TrainingState: ...

    def close(self) -> None: ...


def shards(description: Description, servers: int) -> list[list[str]]:
    """The names of each server's tensors. Largest first, each goes to the emptiest server."""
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
    """Pulls weights and pushes gradients, until the servers have no more batches to give out."""

    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Trainable, servers: Servers, rank: int
    ) -> None:
        self._job = job
        self._spec = spec
        self._replica = replica
        self._servers = servers
        self._rank = rank
        self._workers = job.config.layout.workers
        self._watchdog = Watchdog(job.config.layout.timeout_seconds)
        self._signals = Signals(job, rank)
        self._taken = 0
        self._slowest_step = 0.0

    def run(self) -> TrainReply | None:
        # Compile first, then wait for the others, or the quickest to start could finish alone.
        weights = self._replica.weights()
        self._servers.compute_gradients(self._batch(1))
        self._replica.set_weights(weights)
        self._prepare()
        self._servers.tally("arrived", 1)
        self._signals.listen()
        while self._servers.tally("arrived") < self._workers:
            time.sleep(0.01)
        while (ticket := self._servers.ticket()) and ticket <= self._spec.plan.steps:
            self._step(ticket)
            if self._signals.received:
                self._servers.tally("stopped", 1)
        self._servers.tally("left", 1)
        return None

    def _prepare(self) -> None:
        """Runs after compiling, before the workers wait for each other."""

    def _batch(self, ticket: int) -> Batch:
        dropouts = self._replica.description.dropouts
        return self._spec.plan.batch(ticket, 0, self._spec.data, dropouts, self._replica.divisor)

    def _pull(self) -> int:
        """Gives the replica the servers' weights. Returns their global step."""
        step, weights = self._servers.pull()
        self._replica.set_weights(weights)
        return step

    def _step(self, ticket: int) -> None:
        self._watchdog.feed()
        began = time.monotonic()
        batch = self._batch(ticket)
        read_at = self._pull()
        changes, metrics = self._servers.compute_gradients(batch)
        figures = metrics.loss, metrics.penalty, metrics.correct, batch.rate, read_at
        update = LoggedUpdate(self._rank, ticket, batch.global_size, *figures)
        self._servers.push(changes, list(astuple(update)))
        self._taken += 1
        self._slowest_step = max(self._slowest_step, time.monotonic() - began)


class Chief(Worker):
    """Worker 0, which also initializes the servers and records every worker's updates."""

    def run(self) -> TrainReply:
        try:
            super().run()
            self._finish()
        except TwinrunError:
            if self._job.config.job_name:  # Nothing else would end servers started by hand.
                self._servers.close()
            raise
        averages = self._averages()
        lost = self._workers - self._servers.tally("left")
        self._servers.close()
        steps = max(self._by_worker.total(), 1)
        stats = AsyncStats(
            servers=self._job.config.layout.servers,
            shares=[self._by_worker[rank] / steps for rank in range(self._workers)],
            mean_staleness=sum(k * n for k, n in self._by_staleness.items()) / steps,
            max_staleness=max(self._by_staleness, default=0),
            lost_workers=lost,
        )
        return replace(
            self._recorder.finish(lambda: self._replica.set_weights(averages)),
            workers=self._workers,
            transport=self._servers.transport,
            input_share=None,
            communication_share=None,
            asynchronous=stats,
        )

    def _averages(self) -> Tensors:
        """The weights, each replaced with the servers' average of it. Empty if they keep none."""
        if not self._replica.info().averages_weights:
            return {}
        state = self._servers.state(self._recorder.step)
        return {n: state.optimizer.get(f"{n}/{AVERAGE}", w) for n, w in state.weights.items()}

    def _prepare(self) -> None:
        self._recorder = Recorder(self._job, self._spec, self._replica, SingleWorker())
        self._servers.initialize(self._replica.state(self._recorder.step))
        self._recorder.clock.start()  # The others may take every step before it gets one.
        self._watchdog = self._recorder.watchdog
        self._missing = set(range(self._recorder.step + 1, self._spec.plan.steps + 1))
        self._by_worker: Counter[int] = Counter()
        self._by_staleness: Counter[int] = Counter()

    def _step(self, ticket: int) -> None:
        if not self._taken:
            self._recorder.clock.start()
        self._recorder.before_step(self._taken)
        super()._step(ticket)
        self._record_updates()

    def _record_updates(self) -> int:
        """Returns how many were new. The clock runs on in evaluations, as the other workers do."""
        recorder = self._recorder
        plan = self._spec.plan
        updates = [LoggedUpdate(*each) for each in self._servers.updates()]
        for update in (each for each in updates if each.ticket in self._missing):
            self._missing.remove(int(update.ticket))
            worker = int(update.worker)
            staleness = int(update.staleness)
            self._by_worker[worker] += 1
            self._by_staleness[staleness] += 1
            step = recorder.step + 1
            if plan.evaluates_at(step) or plan.logs_weights_at(step):
                self._pull()
            metrics = StepMetrics(update.loss, update.penalty, update.correct, 0, 0, update.rate)
            recorder.record(metrics, int(update.samples), worker=worker, staleness=staleness)
            if plan.evaluates_at(step):
                recorder.evaluate()
            if plan.saves_at(step) or recorder.checkpoint_is_old:
                recorder.checkpoint(self._servers.state)
        return len(updates)

    def _finish(self) -> None:
        """Waits for the other workers until they fall silent, then takes the steps they left."""
        self._watchdog.rest()
        wait = max(_MIN_WAIT_SECONDS, 5 * self._slowest_step)
        deadline = time.monotonic() + wait
        while self._servers.tally("left") < self._workers and time.monotonic() < deadline:
            if self._record_updates():
                deadline = time.monotonic() + wait
            time.sleep(0.01)
        self._record_updates()
        while self._missing and not self._servers.tally("stopped"):  # A lost worker's tickets.
            self._step(min(self._missing))
        self._recorder.end_loop()
        self._recorder.checkpoint(self._servers.state)
        if not self._by_worker:
            self._pull()
