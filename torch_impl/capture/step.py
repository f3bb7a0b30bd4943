"""A step as two CUDA graphs, the passes and the update, with any allreduce between them."""

import time
from functools import partial

import torch
from torch import Tensor, nn

from torch_impl.capture import cuda
from torch_impl.capture.graphed import Graphed
from torch_impl.capture.recording import Holders
from torch_impl.capture.update import CapturedUpdate, obstacle_to_update
from torch_impl.compat import flattened, tensors_in
from torch_impl.losses import UserLoss
from torch_impl.objective import Objective
from torch_impl.step import Pass, TrainStep
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import Execution
from twinrun.shared.train.step import Intercept, PendingMetrics, Step

_HOST = torch.device("cpu")
_TOO_SHORT = "the run ended within its warm-up"


def captured_if_asked(step: TrainStep) -> Step:
    replica = step.replica
    if not replica.spec.config.capture:
        return step
    if obstacle := _obstacle_to_step(step):
        replica.execution = _not_captured(replica.execution, obstacle)
        return step
    return CapturedStep(step)


def _obstacle_to_step(step: TrainStep) -> str | None:
    """What rules a graph out and would not show in the few steps that are recorded."""
    replica = step.replica
    if not cuda.is_usable(replica.device):
        return "it does not run on a GPU"
    if replica.spec.config.compile:
        return "compile=true is set too"
    if step.reduces_in_backward:
        return "DDP's allreduce is a part of its backward pass"
    if replica.objective.hooked.step:
        return "a training_step is given the batch's number"
    return "Lightning's hooks run in it" if replica.runs_hooks else None


def _holders(objective: Objective) -> Holders:
    """The user's objects that take part in a pass."""
    holders: dict[str, object] = dict(objective.model.named_modules(prefix="model"))
    if isinstance(objective.loss, UserLoss):
        holders["loss"] = loss = objective.loss.function
        holders.update(loss.named_modules(prefix="loss") if isinstance(loss, nn.Module) else ())
    return holders


def _not_captured(execution: Execution, obstacle: str) -> Execution:
    return Execution(execution.mode, f"The step was not captured: {obstacle}.")


class CapturedStep:
    """Copies each batch into fixed buffers and replays the graphs. A short batch runs eagerly."""

    def __init__(self, step: TrainStep) -> None:
        cuda.leave_default_stream()
        self._step = step
        self._replica = replica = step.replica
        self._full_size = len(replica.spec.plan.samples(1))
        self._passes = Graphed(self._run_passes, _holders(replica.objective), replica.device)
        self._obstacle_to_update = obstacle_to_update(replica)
        self._update = None if self._obstacle_to_update else CapturedUpdate(replica)
        self._buffers: list[Tensor] = []
        self._eager = replica.execution
        replica.execution = _not_captured(self._eager, _TOO_SHORT)

    def __call__(self, batch: Batch, intercept: Intercept | None) -> PendingMetrics:
        step = self._step
        if intercept or self._passes.obstacle or batch.global_size != self._full_size:
            return step(batch, intercept)
        began = time.perf_counter()
        self._fill_buffers(batch)
        input_seconds = time.perf_counter() - began
        step.seed(batch)
        extras, gradients = self._passes()
        for parameter, gradient in zip(self._replica.parameters, gradients, strict=True):
            parameter.grad = gradient  # An eager step in between has put others there.
        metrics = step.combine(extras).clone()  # The next replay comes before they are read.
        apply = None
        if self._update and self._passes.is_captured:
            apply = partial(self._update, batch.step)
        pending = step.update(batch, metrics, input_seconds, apply)
        self._report()
        return pending

    def _fill_buffers(self, batch: Batch) -> None:
        parts = batch.passes()
        shares = [share for part in parts for share in (part.share, part.loss_share)]
        scalars = torch.tensor([batch.share, *batch.votes, *shares])
        inputs = scalars, [self._step.dataset.send(part, _HOST) for part in parts]
        if not self._buffers:
            leaves, nest = flattened(inputs)
            device = self._replica.device
            self._inputs = nest(
                [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in leaves]
            )
            self._buffers = tensors_in(self._inputs)
        for buffer, value in zip(self._buffers, tensors_in(inputs), strict=True):
            buffer.copy_(value, non_blocking=True)
        self._number = batch.step

    def _run_passes(self) -> tuple[Tensor, list[Tensor | None]]:
        scalars, sent = self._inputs
        passes = [
            Pass(partial(self._step.dataset.assemble, each), share, loss_share)
            for each, (share, loss_share) in zip(sent, scalars[3:].view(-1, 2), strict=True)
        ]
        extras = self._step.run_passes(self._number, passes, scalars[0], scalars[1:3])
        return extras, [parameter.grad for parameter in self._replica.parameters]

    def _report(self) -> None:
        if self._passes.obstacle:
            self._replica.execution = _not_captured(self._eager, self._passes.obstacle)
        elif self._update and self._update.graphed.is_captured:
            self._replica.execution = Execution("cuda graph")
        elif self._passes.is_captured:
            why = self._update.graphed.obstacle if self._update else self._obstacle_to_update
            note = f"The update was not captured: {why or _TOO_SHORT}."
            self._replica.execution = Execution("cuda graph, eager update", note)
