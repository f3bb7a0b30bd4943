"""The hooks on PyTorch under which a script runs: on its backward passes and its updates."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from torch_impl.compat import as_wrapped_by_scheduler, tensors_in
from torch_impl.inspect.precision import HalfPrecisionOverride
from torch_impl.script import processes, saving
from torch_impl.script.calls import Call, ModelCalls
from torch_impl.script.lifting import LiftedLosses, by_sample, total_of
from torch_impl.script.loaders import Loaders
from torch_impl.script.operations import to_numpy
from torch_impl.script.rules import StoppingRules
from torch_impl.script.schedulers import Schedulers, rates_of
from torch_impl.script.training import Training
from twinrun.shared.distributed.job import Job
from twinrun.shared.script.loss_history import WHOLE, Data, LossHistory
from twinrun.shared.script.monitor import Monitor
from twinrun.shared.script.overlay.redirection import Overlay
from twinrun.shared.script.tape import UnsupportedLossError
from twinrun.shared.script.updates import some_values

_DRY_GRADIENT = 1e-6


class TorchWatcher:
    """A call of a model that a backward pass follows is a training batch."""

    def __init__(self, monitor: Monitor, job: Job, rank: int) -> None:
        self.monitor = monitor
        self.training: Training | None = None
        self.first_call: Call | None = None
        self.losses = LiftedLosses()
        self.half = HalfPrecisionOverride()
        self._install_processes = partial(processes.install, job=job, rank=rank)
        self._calls = ModelCalls(monitor, self._on_evaluation)
        self._loaders = Loaders(monitor, self._calls.end_evaluation)
        self._schedulers = Schedulers(monitor)
        self._history = LossHistory(job.config.layout.workers)
        self._rules = StoppingRules(monitor, self._history, self._calls.end_evaluation)
        self._stack = ExitStack()
        self._first_states: dict[Optimizer, dict[Tensor, Any]] = {}
        self._open_steps = 0
        self._rates: list[float] = []
        self._given: list[np.ndarray] = []
        self._dry_gradients: list[Tensor] = []
        self._left_in_eval: list[str] = []
        self._checks_weights = False
        self._last_batch: Call | None = None
        self._other_arguments: dict[int, list[Any]] = {}

    @contextmanager
    def active(self, overlay: Overlay) -> Iterator[None]:
        saving.redirect(overlay)
        begin = DataLoader.__iter__
        backward = partial(self._on_backward, torch.autograd.backward)
        with self._stack as stack:
            for each in (
                patch.object(DataLoader, "__iter__", lambda it: self._loaders.iterate(it, begin)),
                patch.object(torch.autograd, "backward", backward),
                patch.object(torch, "compile", _uncompiled),
                patch.object(torch.nn.Module, "compile", lambda *args, **kwargs: None),
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
                self.half.watch_autocast(),
            ):
                stack.enter_context(each)
            self._install_processes(stack)
            self._schedulers.install(stack)
            self._rules.install(stack)
            self._calls.install(stack)
            self._calls.recorder.on_loss = self._on_loss
            self._calls.before_call = self._before_call
            yield

    def finish(self) -> np.ndarray:
        self._calls.end_evaluation()
        if not (self.training and self.training.optimizer):
            return np.empty((0, 0))
        return self._schedulers.carried_on(self.training.optimizer)

    def _before_call(self) -> None:
        self._history.begin_batch()
        log = self.monitor.log
        if self.training and log.updates <= len(log.probes):
            self.training.probe.check_weights()

    def _on_loss(self, name: str, loss: Tensor, size: int) -> None:
        if self._history.is_wanted and not self._calls.is_inside:
            self._history.add(name, loss.detach().mean().item(), size)

    def _file_batch(self, data: Data, loss: Tensor | None, size: int) -> None:
        if loss is not None:
            self._history.add(WHOLE, loss.item(), size)
        self._history.file_batch(data)

    def _on_evaluation(self, call: Call) -> None:
        assert self.training
        self._checks_weights = True
        batch = self._last_batch
        if batch and _digest(batch) == _digest(call):  # A metric of the training batch.
            return
        self._loaders.evaluated()
        wanted = self.monitor.wants_evaluation_data
        targets = self.losses.evaluated(call) if wanted or self._history.is_wanted else []
        if self._history.is_wanted:
            self._file_batch("validation", self.losses.training_loss_of(call, targets), call.size)
        with_modes = self.training.with_modes.items()
        if modules := [name for name, each in with_modes if each in call.in_training_mode]:
            self.monitor.fault("evaluates_in_train_mode", modules)
        self.monitor.evaluated(call.inputs | by_sample(targets, call.size) if wanted else None)

    def _on_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        monitor = self.monitor
        if self._calls.is_inside:
            return backward(*args, **kwargs)
        if not (call := self._calls.take()):
            monitor.give_up("it calls backward other than once for each call of one module")
        with self._calls.inside():
            training = self._begin(call)
            if tensors_in(args[1:2]):
                monitor.give_up("it gives backward a gradient of its own")
            try:
                targets = self.losses.trained(call, tensors_in(args[0]), verify=not monitor.is_dry)
            except UnsupportedLossError as error:
                monitor.give_up(str(error))
            if self._history.is_wanted:
                self._file_batch("training", total_of(tensors_in(args[0])), call.size)
            self._left_in_eval += training.left_in_eval(call.in_training_mode)
            if self._checks_weights and monitor.is_dry:
                self._checks_weights = False
                training.probe.check_weights()
            if monitor.is_dry:
                for parameter, gradient in zip(
                    training.parameters, self._dry_gradients, strict=True
                ):
                    parameter.grad = gradient
            else:
                self._backward(training, partial(backward, *args, **kwargs))
            others = self._calls.other_arguments(call)
            if self._other_arguments.setdefault(call.size, others) != others:
                monitor.changed("what it gives its model besides the samples")
        self._last_batch = call
        monitor.trained_on(call.size, call.inputs | targets)
        return self._loaders.trained()

    def _begin(self, call: Call) -> Training:
        if not self.training:
            self.training = Training(self.monitor, call.modules, call.buffers)
            self.first_call = call
            self._calls.trained = call.modules
            self._rules.install_on_lightning(self._stack)
        elif call.modules != self.training.modules:
            self.monitor.trains_again("the model that it trains")
        return self.training

    def _backward(self, training: Training, run: Callable[[], None]) -> None:
        """Runs a real backward pass, with each gradient scaled before it is accumulated."""
        holds_any = any(p.grad is not None and to_numpy(p.grad).any() for p in training.parameters)
        if holds_any and self.monitor.starts_update and self.monitor.log.updates:
            self.monitor.fault("stale_gradients")
            for gradient in tensors_in([each.grad for each in training.parameters]):
                gradient.zero_()  # So that the rest of the step can still be checked.
        if training.probe.has_gradients and not holds_any:
            self.monitor.fault("lost_gradients")

        def scaled(index: int, gradient: Tensor) -> Tensor:
            gradient = gradient * self.monitor.gradient_scale
            training.probe.add_gradient(index, to_numpy(gradient))
            return gradient

        with ExitStack() as stack:
            for index, parameter in enumerate(training.parameters):
                stack.enter_context(parameter.register_hook(partial(scaled, index)))
            run()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Horovod's `step` has the hooks, and so has the one that it calls once it has averaged."""
        if self.training and self.training.optimizer not in (None, optimizer):
            self.monitor.trains_again("its optimizer")
        if optimizer not in self._first_states:
            state = optimizer.state.items()
            self._first_states[optimizer] = {each: copy.deepcopy(slots) for each, slots in state}
        self._open_steps += 1
        self._note_given(optimizer)
        if not (closure := kwargs.get("closure") or next(iter(args[1:]), None)):
            return None

        def noting() -> Any:
            loss = closure()
            self._note_given(optimizer)
            return loss

        return args[:1], kwargs | {"closure": noting}

    def _note_given(self, optimizer: Optimizer) -> None:
        self._rates = rates_of(optimizer)
        if self.training and not self.monitor.starts_update:
            if not self.training.optimizer:
                self.training.use(optimizer, self._first_states[optimizer])
            self.training.probe.check_weights()
            self._given = [
                np.zeros(each.shape) if each.grad is None else to_numpy(each.grad).copy()
                for each in self.training.parameters
            ]

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        monitor = self.monitor
        self._open_steps -= 1
        if self._open_steps:
            return
        if not self.training:
            monitor.log.warnings.append(
                "The PyTorch optimizer steps once before training, as broadcast_optimizer_state "
                "makes it. That moves a counter such as Adam's on by one, which was left out."
            )
            return
        if not monitor.starts_update:
            if self.training.probe.has_gradients and not any(map(np.any, self._given)):
                monitor.fault("lost_gradients")
            self.training.probe.updated(self._given, monitor.gradient_scale)
        self._updated(self.training)
        if monitor.is_dry:
            self._begin_dry_run(self.training)

    def _updated(self, training: Training) -> None:
        monitor = self.monitor
        if monitor.starts_update:
            monitor.changed("how often it steps, at times without a backward pass")
            return
        if self._left_in_eval:
            monitor.fault("trains_in_eval_mode", list(dict.fromkeys(self._left_in_eval)))
            self._left_in_eval = []
        if not self.losses.training.end_update():
            monitor.changed("its loss")
        training.review()
        monitor.updated(self._rates)

    def _begin_dry_run(self, training: Training) -> None:
        def step(closure: Callable[[], Any] | None = None) -> Any:
            loss = closure() if closure else None
            self._rates = rates_of(training.optimizer)
            self._updated(training)
            return loss

        self._dry_gradients = [torch.full_like(p, _DRY_GRADIENT) for p in training.parameters]
        training.optimizer.step = as_wrapped_by_scheduler(step)
        if self.monitor.log.horovod_optimizer:
            training.optimizer.synchronize = lambda: None


def _digest(call: Call) -> list[Any]:
    return [some_values(to_numpy(each)).tolist() for each in tensors_in(call.arguments)]


def _uncompiled(model: Any = None, **options: Any) -> Any:
    return _uncompiled if model is None else model
