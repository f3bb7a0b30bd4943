"""The bookkeeping that the synchronous and asynchronous training loops share."""

import math
import os
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from twinrun.shared.distributed.group import Group, equal_on_all_workers
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import RunError, StoppedError
from twinrun.shared.files import write_json
from twinrun.shared.model.initializers import spreads
from twinrun.shared.model.losses import classifies, regresses
from twinrun.shared.model.state import TrainingState
from twinrun.shared.records import to_json
from twinrun.shared.train import results, run_folder
from twinrun.shared.train.checkpoints import Checkpoint, Progress
from twinrun.shared.train.clock import Clock, Window
from twinrun.shared.train.initial_state import initialize
from twinrun.shared.train.plan import evaluation_batch
from twinrun.shared.train.replica import ReplicaSpec, Trainable
from twinrun.shared.train.step import StepMetrics

_EVAL_BATCH = 250
_TRACED_STEPS = 30
_AVERAGED = "The final weights and their evaluation are the optimizer's averages (use_ema)."
_NOT_AVERAGED = "train.max_steps cut the run short, so its weights are not the averages (use_ema)."


class Recorder:
    """Initializes, times, logs, evaluates and checkpoints a replica. Only rank 0 writes files."""

    def __init__(self, job: Job, spec: ReplicaSpec, replica: Trainable, group: Group) -> None:
        self._job = job
        self._spec = spec
        self._replica = replica
        self._group = group
        self._classifies = classifies(replica.description.outputs, spec.data)
        native = replica.weights()
        self._initializers = spreads(native)
        saved = initialize(job, replica, group, native)
        self.step = self._start_step = self._saved_step = saved.state.step if saved else 0
        self.clock = Clock(job.launched_at, saved.progress.train_seconds if saved else 0.0)
        self.watchdog = Watchdog(spec.config.layout.timeout_seconds)
        self._epoch_sums = np.array(saved.progress.epoch_sums if saved else [0.0] * 3)
        self._saved_throughput = saved.progress.samples_per_second if saved else 0.0
        self._saved_at = time.monotonic()
        self._tracing = ExitStack()
        self._metrics = None
        if group.rank == 0:
            self._metrics = run_folder.open_metrics(job.folder, spec.plan, self.step)
            for stale in (run_folder.RESULT, run_folder.WEIGHTS):
                (job.folder / stale).unlink(missing_ok=True)
            write_json(job.folder / run_folder.MODEL, to_json(replica.description))

    @property
    def checkpoint_is_old(self) -> bool:
        seconds = self._spec.config.train.checkpoint_seconds
        return seconds is not None and time.monotonic() - self._saved_at > seconds

    def before_step(self, taken: int) -> None:
        """Feeds the watchdog, and starts or ends the timeline after `taken` local steps."""
        if taken:
            self.watchdog.feed()
        else:
            self.watchdog.allow_set_up()
        if self._spec.config.timeline and self._job.is_process(self._group.rank):
            trace = self._job.folder / run_folder.TIMELINE
            if taken == min(2, self._spec.plan.steps - self._start_step - 1):
                if timeline := getattr(self._group, "timeline", None):  # Horovod has its own.
                    self._tracing.enter_context(timeline(trace))
                elif self._group.rank == 0:
                    self._tracing.enter_context(self._replica.profiled(trace))
                self.clock.start()
            elif taken == 2 + _TRACED_STEPS:
                self.watchdog.rest()
                self._tracing.close()
                self.clock.start()

    def record(self, metrics: StepMetrics, samples: int, **extra: Any) -> None:
        """Logs the next step. `extra` has an asynchronous step's further `StepRow` fields."""
        if self._spec.plan.ends_epoch(self.step):
            self._epoch_sums[:] = 0
        self.step += 1
        loss = metrics.loss + metrics.penalty
        if not math.isfinite(loss):
            raise RunError(
                f"The loss became {loss} at step {self.step}. "
                "Lower the learning rate, or normalize the data."
            )
        self.clock.step_done(samples, metrics)
        sums = loss * samples, metrics.correct, samples
        self._epoch_sums += sums
        if self._spec.plan.logs_weights_at(self.step):
            weights = self._replica.weights()
            extra["weights"] = {name: w.item() for name, w in weights.items() if w.size == 1}
        self._write(results.StepRow, **vars(self._scores(*sums)), lr=metrics.rate, **extra)

    def evaluate(self) -> None:
        """Evaluates and logs, unless `finish` is about to do so with the averaged weights."""
        if not self._ends_with_averages():
            self._evaluate()

    def _ends_with_averages(self) -> bool:
        return self.step == self._spec.plan.full_steps and self._replica.info().averages_weights

    def _evaluate(self) -> None:
        """The batches are the same in every layout; the workers take turns."""
        config = self._spec.config
        data = self._spec.data
        count = min(len(data.eval), config.eval.max_samples or len(data.eval))
        model = self._replica.description
        sums = np.zeros(5)
        self.watchdog.allow_set_up()
        for start in range(0, count, _EVAL_BATCH)[self._group.rank :: self._group.size]:
            rows = np.arange(start, min(start + _EVAL_BATCH, count))
            found = self._replica.evaluate(evaluation_batch(config, data, data.eval, rows, model))
            means = np.array([found.loss + found.penalty, found.penalty, found.squared_error])
            sums += (*means * len(rows), found.correct, len(rows))
            self.watchdog.feed()
        self.watchdog.rest()
        loss, penalty, squares, correct, samples = np.sum(self._group.gather(sums.tolist()), axis=0)
        if not math.isfinite(loss):
            raise RunError(f"The evaluation loss is {loss} after step {self.step}. Lower the rate.")
        self._evaluation = results.Evaluation(
            **vars(self._scores(loss, correct, samples)),
            samples=int(samples),
            penalty=None if self._classifies else float(penalty / samples),
            squared_error=float(squares / samples) if regresses(model.outputs, data) else None,
        )
        epoch = math.ceil(self.step / self._spec.plan.steps_per_epoch)
        train = self._scores(*self._epoch_sums)
        self._write(results.EvalRow, epoch=epoch, eval=self._evaluation, train=train)

    def checkpoint(self, state: Callable[[int], TrainingState]) -> None:
        if self.step == self._saved_step:
            return
        self.watchdog.rest()
        if self._metrics:
            os.fsync(self._metrics.fileno())
            progress = Progress(
                epoch_sums=self._epoch_sums.tolist(),
                train_seconds=self.clock.train_seconds,
                samples_per_second=self._throughput(self.clock.window),
                data_sha256=self._spec.data.sha256,
                code_sha256=self._spec.factories.hashes(),
            )
            Checkpoint(state(self.step), progress).save(self._job.folder)
        self._group.gather(None)  # Else the others' next step would include the wait.
        self._saved_step = self.step
        self._saved_at = time.monotonic()

    def end_loop(self) -> None:
        self.watchdog.rest()
        self._tracing.close()
        if self._group.size > 1 and not equal_on_all_workers(self._replica.weights(), self._group):
            raise RunError(
                "The workers ended with different weights, so they did not train one model. "
                "Look for an optimizer or a layer that changes weights by itself."
            )

    def finish(self, finalize: Callable[[], None]) -> results.TrainReply:
        """Saves the replica's weights as the final ones, or raises if the run was stopped.

        `finalize` gives the replica the averages of its weights, if its optimizer keeps them.
        """
        if averaged := self._ends_with_averages():
            finalize()  # After the last checkpoint, from which a longer run goes on exactly.
            self._group.gather(None)  # Mirrored replicas share their weights.
            self._evaluate()
        elif self.step == self._spec.plan.steps and not self.clock.steps:
            self.evaluate()  # The run was resumed at its last step.
        if self._metrics:
            self._metrics.close()
        if self.step < self._spec.plan.steps:
            raise StoppedError(f"Stopped by a signal after step {self.step}, with a checkpoint.")
        info = self._replica.info()
        averaging = [_AVERAGED if averaged else _NOT_AVERAGED] if info.averages_weights else []
        if self._group.rank == 0:
            weights = self._replica.weights()
            run_folder.save_tensors(self._job.folder / run_folder.WEIGHTS, weights, step=self.step)
        return results.TrainReply(
            **vars(self.performance(self.step)),
            resumed_from_step=self._start_step or None,
            eval=self._evaluation,
            train_seconds=self.clock.train_seconds,
            initializers=self._initializers,
            notes=info.notes + averaging + [*filter(None, [self._replica.execution.note])],
        )

    def performance(self, steps: int) -> results.Performance:
        """Combines all workers' timings and memory peaks, so every worker must call it."""
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        local = self.clock.window, memory, self._replica.peak_device_bytes() or 0
        windows, memories, device_memories = zip(*self._group.gather(local), strict=True)
        seconds = sum(window.seconds for window in windows) or math.inf
        return results.Performance(
            workers=self._group.size,
            transport=self._group.transport,
            parameters=self._replica.description.weight_count,
            samples_per_second=min(map(self._throughput, windows)),
            input_share=sum(window.input_seconds for window in windows) / seconds,
            communication_share=sum(window.communication_seconds for window in windows) / seconds,
            startup_seconds=self.clock.startup_seconds,
            first_step_seconds=self.clock.first_step_seconds,
            peak_memory_bytes=max(memories),
            peak_device_bytes=max(device_memories) or None,
            batches_made_on="device" if self._replica.data_on_device else "host",
            code_sha256=self._spec.factories.hashes(),
            steps=steps,
            execution=self._replica.execution.mode,
            execution_note=self._replica.execution.note,
        )

    def _throughput(self, window: Window) -> float:
        return window.samples / window.seconds if window.steps else self._saved_throughput

    def _scores(self, loss_sum: float, correct: float, samples: float) -> results.Scores:
        accuracy = float(correct / samples) if self._classifies else None
        return results.Scores(loss=float(loss_sum / samples), accuracy=accuracy)

    def _write(self, kind: type[results.StepRow | results.EvalRow], **fields: Any) -> None:
        if self._metrics:
            seconds = round(self.clock.train_seconds, 4)
            run_folder.write_row(self._metrics, kind(step=self.step, seconds=seconds, **fields))
