"""One worker's training step: its passes, the allreduce, and the update."""

import itertools
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_impl.compat import ContextFactory, foreach
from torch_impl.gradients import defer_sparse_gradient
from torch_impl.input_pipeline import DeviceBatch, DeviceDataset, HostDataset
from torch_impl.replica import TorchReplica
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import Execution
from twinrun.shared.train.step import Intercept, PendingMetrics, StepMetrics


class Pass(NamedTuple):
    """One forward and backward pass. In a CUDA graph, `Batch`'s two shares are tensors."""

    load: Callable[[], DeviceBatch]
    share: float | Tensor
    loss_share: float | Tensor


class TrainStep:
    """Takes a lone worker's steps. A strategy's subclass sums their results over the workers."""

    reduces_in_backward = False

    def __init__(self, replica: TorchReplica) -> None:
        spec = replica.spec
        self.replica = replica
        self.objective: Callable[..., tuple[Tensor, Tensor | None, Tensor]] = replica.objective
        self.backward: Callable[[Tensor], Any] = lambda total: total.backward()
        self.without_communication: ContextFactory = nullcontext
        self.compresses = spec.config.layout.compression == "fp16"
        self.wait_began: Any = None
        """Set to `now()` when the last gradient is ready, to time the wait for the allreduce."""
        self.dataset: HostDataset | DeviceDataset = HostDataset()
        if replica.data_on_device:
            self.dataset = DeviceDataset(spec, replica.description.dropouts, replica.device)
        self._averaged = [*replica.statistics.values()] if spec.plan.workers > 1 else []
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._votes = {
            votes: torch.tensor(votes, dtype=torch.get_default_dtype(), device=replica.device)
            for votes in itertools.product((False, True), repeat=2)
        }
        if spec.config.compile:
            replica.objective.compile()
            replica.execution = Execution("torch.compile")

    def __call__(self, batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        metrics, input_seconds = self.compute_gradients(batch)
        if intercept:
            self.replica.set_gradients(intercept(self.replica.gradients()))
        return self.update(batch, metrics, input_seconds)

    def now(self) -> Any:
        """The time, or on a GPU a CUDA event, which is recorded without waiting for the device."""
        if not self.replica.spec.on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def last_backward(self, total: Tensor, extras: Tensor) -> None:
        """A subclass may sum the gradients and `extras` (statistics, metrics, votes) in place."""
        self.backward(total)

    def allreduce(self, extras: Tensor) -> None:
        """Or it sums them here, after the backward pass, which can then be captured."""

    def compute_gradients(self, batch: Batch) -> tuple[Tensor, float]:
        """Sets the global batch's gradients. Returns its metrics and the seconds of loading."""
        self.seed(batch)
        self._input_seconds = 0.0
        passes = [Pass(partial(self._load, p), p.share, p.loss_share) for p in batch.passes()]
        extras = self.run_passes(batch.step, passes, batch.share, self._votes[batch.votes])
        return self.combine(extras), self._input_seconds

    def seed(self, batch: Batch) -> None:
        for generator in self._generators:
            generator.manual_seed(batch.native_seed)

    def run_passes(
        self, step: int, passes: list[Pass], share: float | Tensor, votes: Tensor
    ) -> Tensor:
        """Sets this worker's gradients, and returns its `extras`."""
        if training_step := self.replica.objective.hooked.step:
            training_step.batch_index = (step - 1) % self.replica.spec.plan.steps_per_epoch
        *earlier, last = passes
        sums = None
        for each in earlier:
            with self.without_communication():
                total, sums = self._forward(step, each, sums)
                self.backward(total)
            for parameter in self.replica.parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    defer_sparse_gradient(parameter)
        total, sums = self._forward(step, last, sums)
        extras = torch.cat([*(statistic * share for statistic in self._averaged), sums, votes])
        self.last_backward(total, extras)
        return extras

    def combine(self, extras: Tensor) -> Tensor:
        """Sums the workers' results, and returns the global batch's metrics and votes."""
        self.allreduce(extras)
        sizes = [len(statistic) for statistic in self._averaged]
        *averages, metrics = extras.split([*sizes, len(extras) - sum(sizes)])
        if averages:
            foreach.copy_(self._averaged, averages)
        return metrics

    def update(
        self,
        batch: Batch,
        metrics: Tensor,
        input_seconds: float,
        apply: Callable[[], None] | None = None,
    ) -> PendingMetrics:
        wait = None if self.wait_began is None else (self.wait_began, self.now())
        rate = self.replica.update(batch.step, batch.rate, apply)
        return lambda: StepMetrics(*[*metrics.tolist(), rate, _seconds(wait), input_seconds])

    def _load(self, part: Batch) -> DeviceBatch:
        began = time.perf_counter()
        loaded = self.dataset.assemble(self.dataset.send(part, self.replica.device))
        self._input_seconds += time.perf_counter() - began
        return loaded

    def _forward(self, step: int, part: Pass, so_far: Tensor | None) -> tuple[Tensor, Tensor]:
        loss, penalty, sums = self.objective(*part.load())
        if self.replica.spec.plan.splits_batches:
            loss = loss * part.loss_share
            penalty = None if penalty is None else penalty * part.share
            sums = sums.clone()
            sums[0] *= part.loss_share  # The loss and penalty are means; the third is a count.
            sums[1] *= part.share
            sums[2] *= part.loss_share != 0
        total = loss if penalty is None else loss + penalty
        if so_far is None:  # As under a `Trainer`, the last step's gradients go only now.
            self.replica.before_backward(step)
            for parameter in self.replica.parameters:
                parameter.grad = None
        return total, sums if so_far is None else sums + so_far


def _seconds(interval: tuple[Any, Any] | None) -> float:
    """The seconds between two results of `TrainStep.now`."""
    began, ended = interval or (0.0, 0.0)
    return float(ended - began if isinstance(began, float) else began.elapsed_time(ended) / 1000)
