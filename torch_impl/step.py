"""One worker's training step: its passes, the allreduce, and the update."""

import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_impl.compat import foreach
from torch_impl.gradients import carry_over
from torch_impl.input_pipeline import DeviceBatch, DeviceDataset, copy_batch
from torch_impl.replica import TorchReplica
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.step import Intercept, PendingMetrics, StepMetrics


class Stopwatch:
    """Times an interval. On a GPU it uses CUDA events, so that it never waits for the device."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._began: Any = None

    def start(self) -> None:
        self._began = self._now()

    def stop(self) -> Callable[[], float]:
        if (began := self._began) is None:
            return lambda: 0.0
        ended = self._now()
        return lambda: began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event


class Reducer:
    """Runs the backward passes and sums their results over the workers. This base sums none."""

    def __init__(self, replica: TorchReplica) -> None:
        self.objective: Callable[..., tuple[Tensor, Tensor]] = replica.objective
        self.backward: Callable[[Tensor], Any] = lambda total: total.backward()
        self.stopwatch = Stopwatch(replica.spec.on_gpu)
        """Started when the last gradient is ready, so that it times the wait alone."""

    def without_communication(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def last_backward(self, total: Tensor, extras: Tensor) -> None:
        """Runs a step's last backward pass, and sums the gradients and `extras` in place."""
        self.backward(total)


class TrainStep:
    """Takes one worker's steps, with a strategy's `Reducer`."""

    def __init__(self, replica: TorchReplica, reducer: Reducer) -> None:
        spec = replica.spec
        self._replica = replica
        self._reducer = reducer
        self._load: Callable[[Batch, torch.device], DeviceBatch] = copy_batch
        if replica.data_on_device:
            self._load = DeviceDataset(spec, replica.description.dropouts, replica.device)
        self._averaged = replica.statistics if spec.plan.workers > 1 else []
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._votes = {
            votes: torch.tensor(votes, dtype=torch.get_default_dtype(), device=replica.device)
            for votes in itertools.product((False, True), repeat=2)
        }
        if spec.config.compile:
            replica.objective.compile()

    def step(self, batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        metrics, input_seconds = self.backward(batch)
        waited = self._reducer.stopwatch.stop()
        if intercept:
            self._replica.set_gradients(intercept(self._replica.gradients()))
        rate = self._replica.update(batch.step, batch.rate)
        return lambda: StepMetrics(*[*metrics.tolist(), rate, waited(), input_seconds])

    def backward(self, batch: Batch) -> tuple[Tensor, float]:
        """Computes the global batch's gradients. Returns its metrics, and the input's seconds."""
        for parameter in self._replica.parameters:
            parameter.grad = None
        for generator in self._generators:
            generator.manual_seed(batch.native_seed)
        *earlier, last = batch.passes()
        self._input_seconds = 0.0
        sums = None
        for part in earlier:
            with self._reducer.without_communication():
                total, sums = self._forward(part, sums)
                self._reducer.backward(total)
            for parameter in self._replica.parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    carry_over(parameter)
        total, sums = self._forward(last, sums)
        statistics = [statistic * batch.share for statistic in self._averaged]
        extras = torch.cat([*statistics, sums, self._votes[batch.votes]])
        self._reducer.last_backward(total, extras)
        *averages, metrics = extras.split([*map(len, statistics), len(sums) + len(batch.votes)])
        if averages:
            foreach.copy_(self._averaged, averages)
        return metrics, self._input_seconds

    def _forward(self, part: Batch, so_far: Tensor | None) -> tuple[Tensor, Tensor]:
        began = time.perf_counter()
        device_batch = self._load(part, self._replica.device)
        self._input_seconds += time.perf_counter() - began
        total, sums = self._reducer.objective(*device_batch)
        if part.share != 1:
            total = total * part.share
            sums = sums * bool(part.share)
            sums[:2] *= part.share  # The loss and penalty are means; the third is a count.
        return total, sums if so_far is None else sums + so_far
