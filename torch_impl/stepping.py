"""One worker's training step: its passes, the allreduce, and the update."""

import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torch_impl.feeding import DeviceFeed, HostFeed
from torch_impl.gradients import carry_over
from torch_impl.replica import TorchReplica
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.step import Intercept, PendingMetrics, StepMetrics


class Stopwatch:
    """On a GPU it times the device's work, and does not wait for it."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._began: Any = None

    def start(self) -> None:
        self._began = self._now()

    def stop(self) -> Callable[[], float]:
        began, ended = self._began, self._now()
        if began is None:
            return float
        return lambda: began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event


class Exchange:
    """A strategy's part in a step. This one is a lone worker's."""

    def __init__(self, replica: TorchReplica) -> None:
        self.objective: Callable[..., tuple[Tensor, Tensor]] = replica.objective
        self.stopwatch = Stopwatch(replica.spec.on_gpu)
        """Started when the last gradient is ready, so that it times the wait alone."""

    def without_communication(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def backward(self, total: Tensor) -> None:
        total.backward()

    def last_backward(self, total: Tensor, others: Tensor) -> None:
        """Leaves the gradients and `others` summed over the workers."""
        self.backward(total)


class Stepper:
    def __init__(self, replica: TorchReplica, exchange: Exchange) -> None:
        self._replica, self._exchange, spec = replica, exchange, replica.spec
        self._feed: DeviceFeed | HostFeed = HostFeed(replica.device)
        if replica.data_on_device:
            self._feed = DeviceFeed(spec, replica.description.dropouts, replica.device)
        self._several = spec.plan.workers > 1
        self._averaged = replica.statistics if self._several else []
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._votes = {
            votes: torch.tensor(votes, dtype=torch.get_default_dtype(), device=replica.device)
            for votes in itertools.product((False, True), repeat=2)
        }
        if spec.config.compile:
            replica.objective.compile()

    def step(self, batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        figures, input_seconds = self.backward(batch)
        waited = self._exchange.stopwatch.stop() if self._several else float
        if intercept:
            self._replica.set_gradients(intercept(self._replica.gradients()))
        rate = self._replica.update(batch.step, batch.rate)
        return lambda: StepMetrics(*[*figures.tolist(), rate, waited(), input_seconds])

    def backward(self, batch: Batch) -> tuple[Tensor, float]:
        """Leaves the global batch's gradients. Gives its figures, and the seconds of feeding."""
        for parameter in self._replica.parameters:
            parameter.grad = None
        for generator in self._generators:
            generator.manual_seed(batch.native_seed)
        exchange, (*earlier, last) = self._exchange, batch.passes()
        self._input_seconds, sums = 0.0, None
        for part in earlier:
            with exchange.without_communication():
                total, sums = self._forward(part, sums)
                exchange.backward(total)
            for parameter in self._replica.parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    carry_over(parameter)
        total, sums = self._forward(last, sums)
        statistics = [statistic * batch.share for statistic in self._averaged]
        others = torch.cat([*statistics, sums, self._votes[batch.votes]])
        exchange.last_backward(total, others)
        *averages, figures = others.split([*map(len, statistics), len(sums) + len(batch.votes)])
        if averages:
            torch._foreach_copy_(self._averaged, averages)
        return figures, self._input_seconds

    def _forward(self, part: Batch, so_far: Tensor | None) -> tuple[Tensor, Tensor]:
        began, fed = time.perf_counter(), self._feed(part)
        self._input_seconds += time.perf_counter() - began
        total, sums = self._exchange.objective(*fed)
        if part.share != 1:
            total, sums = total * part.share, sums * bool(part.share)
            sums[:2] *= part.share
        return total, sums if so_far is None else sums + so_far
