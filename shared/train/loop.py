"""The `StepLoop`s of synchronous jobs. All workers evaluate, save and stop at the same step."""

import dataclasses
import time

from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.signals import Signals
from twinrun.shared.errors import StoppedError
from twinrun.shared.train.clock import WARMUP_STEPS, Window
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.recorder import Recorder
from twinrun.shared.train.replica import ReplicaSpec, Trainable
from twinrun.shared.train.results import Performance
from twinrun.shared.train.step import Intercept, PendingMetrics

_STEPS_AHEAD = 32
"""How many steps are queued on a GPU before their metrics are read."""


class TrainingLoop:
    """Trains until the last step or a stop signal, with metrics, evaluations and checkpoints."""

    intercept: Intercept | None = None

    def __init__(self, job: Job, spec: ReplicaSpec, replica: Trainable, group: Group) -> None:
        self._spec = spec
        self._replica = replica
        self._rank = group.rank
        self._recorder = Recorder(job, spec, replica, group)
        self.steps = range(self._recorder.step + 1, spec.plan.steps + 1)
        self._signals = Signals(job, group.rank)
        self._unread: list[tuple[PendingMetrics, int]] = []

    def batch(self, step: int) -> Batch:
        dropouts = self._replica.description.dropouts
        return self._spec.plan.batch(
            step, self._rank, self._spec.data, dropouts, self._replica.divisor
        )

    def begin(self, step: int) -> Batch:
        recorder = self._recorder
        if step == self.steps.start:
            self._signals.listen()  # Only now: Lightning's handlers stop each worker alone.
            recorder.clock.start()
        recorder.before_step(step - self.steps.start)
        began = time.perf_counter()
        batch = self.batch(step)
        votes = self._votes()
        recorder.clock.window.input_seconds += time.perf_counter() - began
        return dataclasses.replace(batch, votes=votes) if any(votes) else batch

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        recorder = self._recorder
        plan = self._spec.plan
        step = batch.step
        self._unread.append((metrics, batch.global_size))
        due = plan.evaluates_at(step) or plan.saves_at(step)
        if not due and not plan.logs_weights_at(step) and self._may_run_ahead():
            return True
        stop, save = self._read()
        if plan.evaluates_at(step):
            recorder.evaluate()
        if plan.saves_at(step) or stop or save:
            recorder.checkpoint(self._replica.state)
        if due or stop or save:
            recorder.clock.start()
        return not stop and step < self.steps[-1]

    def finish(self) -> Performance:
        self._recorder.end_loop()
        return self._recorder.finish(self._replica.finalize)

    def _votes(self) -> tuple[bool, bool]:
        return self._signals.received, self._recorder.checkpoint_is_old

    def _may_run_ahead(self) -> bool:
        warm = self._recorder.clock.steps > WARMUP_STEPS
        return self._spec.on_gpu and warm and len(self._unread) < _STEPS_AHEAD

    def _read(self) -> tuple[bool, bool]:
        """Records the steps taken so far. Returns whether any worker voted to stop, and to save."""
        read = [(metrics(), size) for metrics, size in self._unread]
        self._unread.clear()
        began = time.perf_counter()
        for metrics, size in read:
            self._recorder.record(metrics, size)
        self._recorder.clock.window.input_seconds += time.perf_counter() - began
        return any(m.stop_votes for m, _ in read), any(m.checkpoint_votes for m, _ in read)


class TimingLoop(TrainingLoop):
    """The benchmark's loop: a warm-up, then timed steps. It does not evaluate or save."""

    def __init__(self, job: Job, spec: ReplicaSpec, replica: Trainable, group: Group) -> None:
        super().__init__(job, spec, replica, group)
        self.steps = range(1, 2**31)
        self._warm = False

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        self._unread.append((metrics, batch.global_size))
        if self._may_run_ahead():
            return True
        stop, warm = self._read()
        if warm and not self._warm:
            self._warm = True
            self._recorder.clock.window = Window()
            self._recorder.clock.start()
        return not stop

    def _votes(self) -> tuple[bool, bool]:
        """Votes to stop and to end the warm-up, so that all workers time the same steps."""
        bench = self._spec.config.bench
        clock = self._recorder.clock
        if self._signals.received:
            raise StoppedError("Stopped by a signal.")
        if self._warm:
            return clock.window.seconds >= bench.seconds, False
        return False, clock.steps >= WARMUP_STEPS and clock.train_seconds >= bench.warmup_seconds

    def finish(self) -> Performance:
        self._recorder.end_loop()
        return self._recorder.performance(self._recorder.clock.window.steps)
