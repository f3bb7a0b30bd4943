"""The loop that both sides of a check run: it chooses the batches and writes a `Trace`."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from twinrun.shared.data.arrays import named
from twinrun.shared.distributed.group import Group, equal_on_all_workers
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.model.recipe import MIN_SCHEDULE_STEPS
from twinrun.shared.parity.observer import Checkable, HasGradientHooks, HasTrainerHooks
from twinrun.shared.parity.trace import BackwardPass, Probes, TensorFile, Trace, TraceStep, Update
from twinrun.shared.parity.tracing.batches import samples_of_steps
from twinrun.shared.parity.tracing.stream import TraceStream
from twinrun.shared.parity.verdict import Verdict
from twinrun.shared.train.plan import Batch, evaluation_batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.run_folder import save_scratch_tensors
from twinrun.shared.train.step import PendingMetrics

DEFAULT_STEPS = 5
GRADIENT_SCALE = 2.0**12
"""The last update gets gradients this much larger, to set off any clipping. Of four steps or
more, the one before it gets them this much smaller, so that a running maximum shows."""
_EVAL_SAMPLES = 16


@dataclass(frozen=True)
class CheckReply:
    """A worker's reply to a `record` or `replay` job. Only the latter has a verdict."""

    code_sha256: dict[str, str]
    transport: str
    steps: int
    samples: int
    """How many different training samples the steps hold."""
    info: ModelInfo
    verdict: Verdict | None


class TraceFiles:
    """Saves a trace's tensors in a folder that the workers of one host share."""

    def __init__(self, folder: Path, group: Group, is_writer: bool) -> None:
        self.folder = folder.absolute()
        self.is_writer = is_writer
        """This worker saves what is the same for all that share the folder."""
        self._group = group

    def local(self, name: str, tensors: Tensors) -> TensorFile:
        return self._save(f"{name}-rank-{self._group.rank}", tensors, write=True)

    def shared(self, name: str, tensors: Tensors) -> TensorFile:
        return self._save(name, tensors, write=self.is_writer)

    def replicated(self, name: str, tensors: Tensors) -> tuple[TensorFile, bool]:
        """Saves tensors that should be equal on all workers, and says whether they are."""
        equal = self._group.size == 1 or equal_on_all_workers(tensors, self._group)
        file = self.shared(name, tensors) if equal else self.local(name, tensors)
        self._group.gather(None)  # Now every worker can read it.
        return file, equal

    def on_this_host(self, file: TensorFile) -> TensorFile:
        """This host's copy of a shared file that another worker named."""
        return replace(file, path=self.folder / file.path.name)

    def _save(self, name: str, tensors: Tensors, write: bool) -> TensorFile:
        file = TensorFile(self.folder / f"{name}.safetensors", tuple(tensors))
        if write and tensors:
            save_scratch_tensors(file.path, tensors)
        return file


class Tracer:
    """The part of a `StepLoop` that the reference's and the candidate's have in common."""

    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Checkable, group: Group, subfolder: str
    ) -> None:
        assert job.reference
        self.spec = spec
        self.replica = replica
        self.observer = replica.observer
        self.group = group
        self.description = self.observer.description
        self.stream = TraceStream(job, group.rank)
        self.report = partial(job.report, rank=group.rank)
        is_writer = job.place(group.rank).writes_files and job.is_process(group.rank)
        self.files = TraceFiles(job.reference / subfolder, group, is_writer)
        self.plan = spec.plan
        settings = self.observer.optimizer_settings().values()
        self.steps_per_update = max((each.steps_per_update for each in settings), default=1)
        self.eval_batch = evaluation_batch(
            spec.config, spec.data, spec.data.eval, self.evaluation_rows, self.description
        )
        self.traced: list[TraceStep] = []
        self.probes: Probes | None = None

    @property
    def evaluation_rows(self) -> np.ndarray:
        return np.arange(min(_EVAL_SAMPLES, len(self.spec.data.eval)))

    def choose_steps(self, count: int | None = None) -> None:
        """Takes the reference's `count`. By default the last step is one that updates."""
        count = count or self.spec.config.train.max_steps
        self._samples = samples_of_steps(self.plan, self.spec.data, count or DEFAULT_STEPS)
        if not count and (missing := -len(self._samples) % self.steps_per_update):
            count = len(self._samples) + missing
            self._samples = samples_of_steps(self.plan, self.spec.data, count)
        self.steps = range(1, len(self._samples) + 1)

    def batch(self, step: int) -> Batch:
        self.extend_timeout()
        sites = [replace(s, size=0) if s.fusable else s for s in self.description.dropouts]
        samples = self._samples[step - 1]
        return self.plan.batch(
            step, self.group.rank, self.spec.data, sites, self.replica.divisor, samples
        )

    def report_step(self, step: int, stage: str) -> None:
        self.report(f"step {step} of {len(self.steps)}, {stage}")

    def extend_timeout(self) -> None:
        Watchdog(self.spec.config.layout.timeout_seconds).allow_set_up()

    def gradient_scale(self, step: int) -> float:
        last = self.steps[-1]
        if step == last - 1 > 2:
            return 1 / GRADIENT_SCALE
        return GRADIENT_SCALE if step == last else 1.0

    def optimizer_settings(self, step: int) -> dict[str, OptimizerSettings]:
        declared = self.observer.optimizer_settings()
        if not self.replica.recipe.follows_plan:
            return declared
        return {name: replace(each, lr=self.plan.rate(step)) for name, each in declared.items()}

    def hooked(self, gradients: Tensors) -> Tensors:
        observer = self.observer
        return observer.hooked(gradients) if isinstance(observer, HasGradientHooks) else {}

    def max_over_workers(self, figures: dict[str, float]) -> dict[str, float]:
        every = self.group.gather(figures)
        return {name: float(np.max([each[name] for each in every])) for name in figures}

    def trace_gradients(self, step: int, found: StepGradients) -> BackwardPass:
        sparse = found.sparse.items()
        parts = {
            "gradients": found.dense,
            "indices": {name: rows.indices for name, rows in sparse},
            "values": {name: rows.values for name, rows in sparse},
        }
        dense, indices, values = (self.files.replicated(f"{step}-{n}", parts[n])[0] for n in parts)
        return BackwardPass(gradients=dense, sparse_indices=indices, sparse_values=values)

    def trace_step(self, batch: Batch, metrics: PendingMetrics, **passes: Any) -> TraceStep:
        """The step that has just been taken. `passes` are the fields that precede its update."""
        step = batch.step
        weights, equal = self.files.replicated(f"{step}-weights", self.observer.weights())
        state, _ = self.files.replicated(f"{step}-state", self.observer.optimizer_state())
        arrays = {
            f"{part} {key}".strip(): array
            for part, nested in batch.arrays.examples._asdict().items()
            for key, array in named(nested).items()
        }
        step_metrics = metrics()
        return TraceStep(
            number=step,
            batch=self.files.local(f"{step}-batch", arrays),
            share=batch.share,
            global_loss=step_metrics.loss,
            penalty=step_metrics.penalty,
            gradient_scale=self.gradient_scale(step),
            update=Update(weights=weights, state=state),
            workers_agree=equal,
            **passes,
        )

    def planned_rates(self) -> tuple[np.ndarray, int]:
        """Each group's learning rates, and how many steps the run has."""
        length = max(min(self.plan.full_steps, MIN_SCHEDULE_STEPS), len(self.steps))
        return self.replica.planned_rates(length), length

    def trace(self, info: ModelInfo, initial_weights: TensorFile) -> Trace:
        rates, length = self.planned_rates()
        return Trace(
            framework=self.spec.config.framework,
            info=info,
            initial_weights=initial_weights,
            steps=self.traced,
            schedule=self.files.local("schedule", {"rates": rates}),
            run_length=length,
            probes=self.probes,
            runs_hooks=isinstance(self.replica, HasTrainerHooks) and self.replica.runs_hooks,
        )

    def reply(self, info: ModelInfo, verdict: Verdict | None = None) -> CheckReply:
        hashes = self.spec.factories.hashes()
        samples = len(np.unique(np.concatenate(self._samples)))
        return CheckReply(hashes, self.group.transport, len(self.steps), samples, info, verdict)
