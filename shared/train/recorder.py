"""What every training loop keeps: timings, metrics, evaluations, checkpoints and the result."""

import dataclasses
import math
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import RunError, StoppedError
from twinrun.shared.files import write_json
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train import run_folder
from twinrun.shared.train.checkpoints import Checkpoint, Progress
from twinrun.shared.train.clock import Clock, Window
from twinrun.shared.train.metrics import MetricsFile
from twinrun.shared.train.replica import ReplicaSpec, Trainable
from twinrun.shared.train.start import Start
from twinrun.shared.train.step import StepMetrics

_EVAL_BATCH = 250
_TRACED_STEPS = 30


class Recorder:
    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Trainable, group: Group, start: Start
    ) -> None:
        self._job, self._spec, self._replica, self._group = job, spec, replica, group
        self._plan, self._start, earlier = spec.plan, start, start.progress
        self.step, self.last_step = start.step, self._plan.steps
        self.clock = Clock(job.launched_at, earlier.train_seconds if earlier else 0.0)
        self.watchdog = Watchdog(spec.config.layout.timeout_seconds)
        self._epoch_sums = np.array(earlier.epoch_sums if earlier else [0.0] * 3)
        self._evaluation: dict[str, Any] = {}
        self._saved_step, self._saved_at = start.step, time.monotonic()
        self._tracing = ExitStack()
        self._metrics = None
        if group.rank == 0:
            self._metrics = MetricsFile(
                job.folder, start.step, lambda step: self.ends_epoch(step) and step < self.last_step
            )
            for stale in (run_folder.RESULT, run_folder.WEIGHTS):
                (job.folder / stale).unlink(missing_ok=True)
            write_json(job.folder / run_folder.MODEL, dataclasses.asdict(replica.description))

    def ends_epoch(self, step: int) -> bool:
        return step % self._plan.steps_per_epoch == 0

    def evaluates_at(self, step: int) -> bool:
        return self.ends_epoch(step) or step == self.last_step

    def saves_at(self, step: int) -> bool:
        every = self._spec.config.train.checkpoint_every or self._plan.steps_per_epoch
        return step % every == 0 or step == self.last_step

    def logs_weights_at(self, step: int) -> bool:
        every = self._spec.config.train.log_weights_every
        return every is not None and step % every == 0

    @property
    def checkpoint_is_old(self) -> bool:
        seconds = self._spec.config.train.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at > seconds

    def before_step(self, taken: int) -> None:
        """`taken` counts this worker's steps since its start."""
        if taken:
            self.watchdog.feed()
        else:
            self.watchdog.allow_set_up()
        if self._spec.config.timeline and self._job.is_process(self._group.rank):
            if taken == min(2, self.last_step - self._start.step - 1):
                self._start_trace()
            elif taken == 2 + _TRACED_STEPS:
                self.watchdog.rest()
                self._tracing.close()
                self.clock.start()

    def record(
        self, metrics: StepMetrics, samples: int, weights: Tensors | None = None, **more: Any
    ) -> None:
        """The next step."""
        if self.ends_epoch(self.step):
            self._epoch_sums[:] = 0
        self.step, loss = self.step + 1, metrics.loss + metrics.penalty
        if not math.isfinite(loss):
            raise RunError(
                f"The loss became {loss} at step {self.step}. "
                "Lower the learning rate, or normalize the data."
            )
        self.clock.step_done(samples, metrics)
        sums = loss * samples, metrics.correct, samples
        self._epoch_sums += sums
        if weights is not None:
            more["weights"] = {
                name: value.item() for name, value in weights.items() if value.size == 1
            }
        self._write(**self._figures(*sums), lr=metrics.rate, **more)

    def evaluate(self) -> None:
        """Batches are cut the same way in every layout, and dealt out to the workers."""
        config, data, group = self._spec.config, self._spec.data, self._group
        count = min(len(data.eval), config.eval.max_samples or len(data.eval))
        sums = np.zeros(5)
        self.watchdog.allow_set_up()
        for start in range(0, count, _EVAL_BATCH)[group.rank :: group.size]:
            rows = np.arange(start, min(start + _EVAL_BATCH, count))
            found = self._replica.evaluate(*data.take(data.eval, rows, config.dtype))
            means = np.array([found.loss + found.penalty, found.penalty, found.squared_error])
            sums += (*means * len(rows), found.correct, len(rows))
            self.watchdog.feed()
        self.watchdog.rest()
        loss, penalty, squares, correct, samples = np.sum(group.gather(sums.tolist()), axis=0)
        if not math.isfinite(loss):
            raise RunError(f"The evaluation loss is {loss} after step {self.step}. Lower the rate.")
        self._evaluation = self._figures(loss, correct, samples) | {"samples": int(samples)}
        if not data.classes:
            self._evaluation |= {"penalty": penalty / samples, "squared_error": squares / samples}
        epoch = math.ceil(self.step / self._plan.steps_per_epoch)
        self._write(epoch=epoch, eval=self._evaluation, train=self._figures(*self._epoch_sums))

    def checkpoint(self, state: Callable[[int], TrainingState]) -> None:
        if self.step == self._saved_step:
            return
        self.watchdog.rest()
        if self._metrics:
            self._metrics.sync()
            progress = Progress(
                epoch_sums=self._epoch_sums.tolist(),
                train_seconds=self.clock.train_seconds,
                samples_per_second=self._rate(self.clock.window),
                data_sha256=self._spec.data.sha256,
                code_sha256=self._spec.factories.hashes(),
            )
            Checkpoint(state(self.step), progress).save(self._job.folder)
        self._group.gather(None)  # Else the others' next step would include the wait.
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def end_loop(self) -> None:
        self.watchdog.rest()
        self._tracing.close()

    def finish(self) -> dict[str, Any]:
        """The replica holds the final weights."""
        if self.step == self.last_step and not self.clock.steps:
            self.evaluate()
        if self._metrics:
            self._metrics.close()
        if self.step < self.last_step:
            raise StoppedError(f"Stopped by a signal after step {self.step}, with a checkpoint.")
        if self._group.rank == 0:
            weights = self._replica.weights()
            run_folder.save_tensors(self._job.folder / run_folder.WEIGHTS, weights, step=self.step)
        return self.measured() | {
            "steps": self.step,
            "resumed_from_step": self._start.step or None,
            "eval": self._evaluation,
            "train_seconds": self.clock.train_seconds,
            "initializers": self._start.own_spreads,
            "notes": self._replica.info().notes,
        }

    def measured(self) -> dict[str, Any]:
        own = {
            "window": vars(self.clock.window),
            "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "device": self._replica.peak_device_bytes() or 0,
        }
        every = self._group.gather(own)
        windows = [Window(**each["window"]) for each in every]

        def share(part: str) -> float:
            seconds = sum(window.seconds for window in windows)
            return sum(getattr(window, part) for window in windows) / seconds if seconds else 0.0

        return {
            "workers": self._group.size,
            "transport": self._group.transport,
            "parameters": self._replica.description.values,
            "samples_per_second": min(map(self._rate, windows)),
            "input_share": share("input_seconds"),
            "communication_share": share("communication_seconds"),
            "startup_seconds": self.clock.startup_seconds,
            "first_step_seconds": self.clock.first_step_seconds,
            "peak_memory_bytes": max(each["memory"] for each in every),
            "peak_device_bytes": max(each["device"] for each in every) or None,
            "batches_made_on": "device" if self._replica.data_on_device else "host",
            "code_sha256": self._spec.factories.hashes(),
        }

    def _rate(self, window: Window) -> float:
        earlier = self._start.progress
        if not window.steps:
            return earlier.samples_per_second if earlier else 0.0
        return window.samples / window.seconds

    def _start_trace(self) -> None:
        trace = self._job.folder / run_folder.TIMELINE
        if timeline := getattr(self._group, "timeline", None):
            self._tracing.enter_context(timeline(trace))
        elif self._group.rank == 0:
            self._tracing.enter_context(self._replica.profiled(trace))
        self.clock.start()

    def _figures(self, loss_sum: float, correct: float, samples: float) -> dict[str, Any]:
        accuracy = float(correct / samples) if self._spec.data.classes else None
        return {"loss": float(loss_sum / samples), "accuracy": accuracy}

    def _write(self, **line: Any) -> None:
        if self._metrics:
            self._metrics.write(step=self.step, **line, seconds=round(self.clock.train_seconds, 4))
