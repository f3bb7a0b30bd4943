"""One worker's training step: its passes, the allreduce, and the update."""

import itertools
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_impl.compat import ContextFactory, foreach
from torch_impl.gradients import defer_sparse_gradient
from torch_impl.input_pipeline import DeviceBatch, DeviceDataset, from_host
from torch_impl.replica import TorchReplica
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.step import Intercept, PendingMetrics, StepMetrics


class TrainStep:
    """Takes a lone worker's steps. A strategy's subclass sums their results over the workers."""

    def __init__(self, replica: TorchReplica) -> None:
        spec = replica.spec
        self.replica = replica
        self.objective: Callable[..., tuple[Tensor, Tensor | None, Tensor]] = replica.objective
        self.backward: Callable[[Tensor], Any] = lambda total: total.backward()
        self.without_communication: ContextFactory = nullcontext
        self.compresses = spec.config.layout.compression == "fp16"
        self.wait_began: Any = None
        """Set to `now()` when the last gradient is ready, to time the wait for the allreduce."""
        self._load: Callable[[Batch, torch.device], DeviceBatch] = _from_host
        if replica.data_on_device:
            self._load = DeviceDataset(spec, replica.description.dropouts, replica.device)
        self._averaged = [*replica.statistics.values()] if spec.plan.workers > 1 else []
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._votes = {
            votes: torch.tensor(votes, dtype=torch.get_default_dtype(), device=replica.device)
            for votes in itertools.product((False, True), repeat=2)
        }
        if spec.config.compile:
            replica.objective.compile()

    def __call__(self, batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        metrics, input_seconds = self.compute_gradients(batch)
        wait = None if self.wait_began is None else (self.wait_began, self.now())
        if intercept:
            self.replica.set_gradients(intercept(self.replica.gradients()))
        rate = self.replica.update(batch.step, batch.rate)
        return lambda: StepMetrics(*[*metrics.tolist(), rate, _seconds(wait), input_seconds])

    def now(self) -> Any:
        """The time, or on a GPU a CUDA event, which is recorded without waiting for the device."""
        if not self.replica.spec.on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def last_backward(self, total: Tensor, extras: Tensor) -> None:
        """A subclass also sums the gradients and `extras` (statistics, metrics, votes) in place."""
        self.backward(total)

    def compute_gradients(self, batch: Batch) -> tuple[Tensor, float]:
        """Sets the global batch's gradients. Returns its metrics and the seconds of loading."""
        for generator in self._generators:
            generator.manual_seed(batch.native_seed)
        if step := self.replica.objective.hooked.step:
            step.batch_index = (batch.step - 1) % self.replica.spec.plan.steps_per_epoch
        *earlier, last = batch.passes()
        self._input_seconds = 0.0
        sums = None
        for part in earlier:
            with self.without_communication():
                total, sums = self._forward(part, sums)
                self.backward(total)
            for parameter in self.replica.parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    defer_sparse_gradient(parameter)
        total, sums = self._forward(last, sums)
        statistics = [statistic * batch.share for statistic in self._averaged]
        extras = torch.cat([*statistics, sums, self._votes[batch.votes]])
        self.last_backward(total, extras)
        *averages, metrics = extras.split([*map(len, statistics), len(sums) + len(batch.votes)])
        if averages:
            foreach.copy_(self._averaged, averages)
        return metrics, self._input_seconds

    def _forward(self, part: Batch, so_far: Tensor | None) -> tuple[Tensor, Tensor]:
        began = time.perf_counter()
        device_batch = self._load(part, self.replica.device)
        self._input_seconds += time.perf_counter() - began
        loss, penalty, sums = self.objective(*device_batch)
        if (part.share, part.loss_share) != (1, 1):
            loss = loss * part.loss_share
            penalty = None if penalty is None else penalty * part.share
            sums = sums.clone()
            sums[0] *= part.loss_share  # The loss and penalty are means; the third is a count.
            sums[1] *= part.share
            sums[2] *= bool(part.loss_share)
        total = loss if penalty is None else loss + penalty
        if so_far is None:  # As under a `Trainer`, the last step's gradients go only now.
            self.replica.before_backward(part.step)
            for parameter in self.replica.parameters:
                parameter.grad = None
        return total, sums if so_far is None else sums + so_far


def _from_host(batch: Batch, device: torch.device) -> DeviceBatch:
    return from_host(batch.arrays, device)


def _seconds(interval: tuple[Any, Any] | None) -> float:
    """The seconds between two results of `TrainStep.now`."""
    began, ended = interval or (0.0, 0.0)
    return float(ended - began if isinstance(began, float) else began.elapsed_time(ended) / 1000)
