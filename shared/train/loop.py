"""A synchronous run apart from its steps: every worker does the same at the same step."""

import dataclasses
import time
from typing import Any

from twinrun.shared.distributed.group import Group, equal_on_all_workers
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.signals import Signals
from twinrun.shared.errors import RunError, StoppedError
from twinrun.shared.train.clock import WARMUP_STEPS, Window
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.recorder import Recorder
from twinrun.shared.train.replica import ReplicaSpec, Trainable
from twinrun.shared.train.start import Start
from twinrun.shared.train.step import Intercept, PendingMetrics

_STEPS_AHEAD = 32
"""How many steps a GPU is given before their losses are read."""


class Training:
    intercept: Intercept | None = None

    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Trainable, group: Group, start: Start
    ) -> None:
        self._job, self._spec, self._replica, self._group = job, spec, replica, group
        self._plan, self._recorder = spec.plan, Recorder(job, spec, replica, group, start)
        self.steps = range(start.step + 1, self._plan.steps + 1)
        self._signals = Signals(job, group.rank)
        self._unread: list[tuple[PendingMetrics, int]] = []

    def batch(self, step: int) -> Batch:
        dropouts = self._replica.description.dropouts
        return self._plan.batch(step, self._group.rank, self._spec.data, dropouts)

    def begin(self, step: int) -> Batch:
        recorder = self._recorder
        if step == self.steps.start:
            self._signals.listen()  # Only now: Lightning's handlers stop each worker alone.
            recorder.clock.start()
        recorder.before_step(step - self.steps.start)
        began, batch, votes = time.perf_counter(), self.batch(step), self._votes()
        recorder.clock.window.input_seconds += time.perf_counter() - began
        return dataclasses.replace(batch, votes=votes) if any(votes) else batch

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        recorder, step = self._recorder, batch.step
        self._unread.append((metrics, batch.global_size))
        due = recorder.evaluates_at(step) or recorder.saves_at(step)
        if not due and not recorder.logs_weights_at(step) and self._may_run_ahead():
            return True
        stop, save = self._read()
        evaluates, saves = recorder.evaluates_at(step), recorder.saves_at(step) or stop or save
        if evaluates:
            recorder.evaluate()
        if saves:
            recorder.checkpoint(self._replica.state)
        if evaluates or saves:
            recorder.clock.start()
        return not stop and step < self.steps[-1]

    def finish(self) -> dict[str, Any]:
        self._recorder.end_loop()
        if not equal_on_all_workers(self._replica.weights(), self._group):
            raise RunError(
                "The workers ended with different weights, so they did not train one model. "
                "Look for an optimizer or a layer that changes weights by itself."
            )
        return self._result()

    def _result(self) -> dict[str, Any]:
        return self._recorder.finish()

    def _votes(self) -> tuple[bool, bool]:
        return self._signals.received, self._recorder.checkpoint_is_old

    def _may_run_ahead(self) -> bool:
        warm = self._recorder.clock.steps > WARMUP_STEPS
        return self._spec.on_gpu and warm and len(self._unread) < _STEPS_AHEAD

    def _read(self) -> tuple[bool, bool]:
        """Records the steps taken so far. Gives whether any worker voted to stop, and to save."""
        recorder, read = self._recorder, [(metrics(), size) for metrics, size in self._unread]
        self._unread.clear()
        began = time.perf_counter()
        for metrics, size in read:
            logs = recorder.logs_weights_at(recorder.step + 1)
            recorder.record(metrics, size, self._replica.weights() if logs else None)
        recorder.clock.window.input_seconds += time.perf_counter() - began
        return any(t.stop_votes for t, _ in read), any(t.checkpoint_votes for t, _ in read)


class Timing(Training):
    """A run's steps, records and all, for a warm-up and then one window. It saves nothing."""

    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Trainable, group: Group, start: Start
    ) -> None:
        super().__init__(job, spec, replica, group, start)
        self.steps = range(1, 2**31)
        self._warm = False

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        self._unread.append((metrics, batch.global_size))
        if self._may_run_ahead():
            return True
        stop, warm = self._read()
        if warm and not self._warm:
            self._warm, self._recorder.clock.window = True, Window()
            self._recorder.clock.start()
        return not stop

    def _votes(self) -> tuple[bool, bool]:
        """The second vote ends the warm-up here, so that all workers time the same steps."""
        bench, clock = self._spec.config.bench, self._recorder.clock
        if self._signals.received:
            raise StoppedError("Stopped by a signal.")
        if self._warm:
            return clock.window.seconds >= bench.seconds, False
        return False, clock.steps >= WARMUP_STEPS and clock.train_seconds >= bench.warmup_seconds

    def _result(self) -> dict[str, Any]:
        return self._recorder.measured() | {"steps": self._recorder.clock.window.steps}
