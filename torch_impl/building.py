"""The PyTorch model, loss and optimizer that a config asks for."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shared.advice import refuse_horovod_wrapper
from shared.config.schema import OptimizerConfig
from shared.description import Description
from shared.errors import InputError
from shared.interfaces import Setup
from torch_impl import optimizers
from torch_impl.layers import BatchNorm

Loss = Callable[[Tensor, Tensor], Tensor]
"""From outputs and targets to a scalar."""

OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "adamw": (optimizers.AdamW, torch.optim.AdamW),
    "adam": (optimizers.Adam, torch.optim.Adam),
    "adadelta": (optimizers.Adadelta, torch.optim.Adadelta),
    "rmsprop": (optimizers.RMSprop, torch.optim.RMSprop),
    "sgd": (optimizers.SGD, torch.optim.SGD),
}
"""The Keras-exact class and PyTorch's own."""


class Updater:
    def __init__(self, optimizer: Optimizer, scheduler: Any = None, every: int = 1) -> None:
        self.optimizer, self.scheduler, self.scheduler_every = optimizer, scheduler, every
        self.last_rates = self.rates()

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def update(self, step: int) -> float:
        self.last_rates = self.rates()
        self.optimizer.step()
        self.advance_schedule(step)
        return self.last_rates[0]

    def skip_to(self, finished_step: int, planned_rate: float | None) -> None:
        """A scheduler is replayed, since nothing of a checkpoint is unpickled."""
        for step in range(1, finished_step + 1) if self.scheduler else ():
            self.last_rates = self.rates()
            self.advance_schedule(step)
        if planned_rate is not None:
            self.last_rates = [planned_rate]

    def advance_schedule(self, finished_step: int) -> None:
        if self.scheduler and finished_step % self.scheduler_every == 0:
            self.scheduler.step()


def build_model(setup: Setup) -> nn.Module:
    config = setup.config
    torch.set_default_dtype(getattr(torch, config.dtype))
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(config.seed)
    assert config.model.torch
    model = setup.factories.call("model.torch", config.model.torch, **config.model.args)
    if not isinstance(model, nn.Module):
        raise InputError(f"model.torch gave a {type(model).__name__}. Return a torch.nn.Module.")
    if config.semantics == "native":
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, BatchNorm):
                    setattr(parent, name, _NativeBatchNorm(child.num_features))
    return model.to(getattr(torch, config.dtype))


def build_updater(setup: Setup, model: nn.Module) -> Updater:
    settings = setup.config.optimizer
    if settings.torch:
        made = setup.factories.call("optimizer.torch", settings.torch, model)
        return _users_updater(made, setup.plan.steps_per_epoch)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if setup.config.semantics == "native":
        return Updater(_native_optimizer(settings, parameters))
    return Updater(OPTIMIZERS[settings.name][0](parameters, settings.lr, **settings.options))


def build_loss(setup: Setup, description: Description) -> Loss:
    name, smoothing = setup.loss_name(description.output_shape), setup.config.loss.label_smoothing
    users = setup.config.loss.torch and setup.factories.call("loss.torch", setup.config.loss.torch)
    ends_in_sigmoid = description.output.operations[-1:] == ("sigmoid",)

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        if name == "binary_cross_entropy":
            targets = targets.to(outputs.dtype).reshape(outputs.shape)
        if users:
            return torch.mean(users(outputs, targets))
        if name == "cross_entropy":
            return functional.cross_entropy(outputs, targets, label_smoothing=smoothing)
        if name == "binary_cross_entropy":
            targets = targets * (1 - smoothing) + smoothing / 2
            if ends_in_sigmoid:
                return functional.binary_cross_entropy(outputs, targets)
            return functional.binary_cross_entropy_with_logits(outputs, targets)
        distance = functional.mse_loss if name == "squared_error" else functional.l1_loss
        return distance(outputs, targets.reshape(outputs.shape))

    return loss


class _NativeBatchNorm(nn.BatchNorm1d):
    """PyTorch's own, for an input of any rank."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def _native_optimizer(settings: OptimizerConfig, parameters: list[nn.Parameter]) -> Optimizer:
    """What a naive port does: the same numbers, under the nearest names that PyTorch has."""
    options = settings.options
    norm = options.pop("clipnorm", None) or options.pop("global_clipnorm", None)
    value = options.pop("clipvalue", None)
    if settings.name.startswith("adam"):
        options["betas"] = options.pop("beta_1", 0.9), options.pop("beta_2", 0.999)
    renamed = {"epsilon": "eps", "rho": "alpha" if settings.name == "rmsprop" else "rho"}
    options = {renamed.get(key, key): item for key, item in options.items()}
    optimizer: Optimizer = OPTIMIZERS[settings.name][1](parameters, settings.lr, **options)

    def clip(*_: Any) -> None:
        if norm:
            nn.utils.clip_grad_norm_(parameters, norm)
        if value:
            nn.utils.clip_grad_value_(parameters, value)

    optimizer.register_step_pre_hook(clip)
    return optimizer


def _users_updater(made: Any, steps_per_epoch: int) -> Updater:
    """Takes `optimizer`, `(optimizer, scheduler)`, and what `configure_optimizers` returns."""
    optimizer, scheduler, interval = made, None, "step"
    if isinstance(made, dict):
        optimizer, scheduler, interval = made.get("optimizer"), made.get("lr_scheduler"), "epoch"
    elif isinstance(made, list | tuple) and len(made) in (1, 2):
        optimizer, scheduler = (*made, None)[:2]
        if all(isinstance(part, list) and len(part) == 1 for part in made):
            optimizer, scheduler, interval = made[0][0], scheduler and scheduler[0], "epoch"
    frequency = 1
    if isinstance(scheduler, dict):
        interval, frequency = scheduler.get("interval", "epoch"), scheduler.get("frequency", 1)
        scheduler = scheduler["scheduler"]
    refuse_horovod_wrapper("optimizer.torch", optimizer)
    if not isinstance(optimizer, Optimizer) or isinstance(scheduler, Optimizer | list):
        raise InputError(
            f"optimizer.torch gave a {type(made).__name__}. "
            "Return one optimizer, or an optimizer and its scheduler."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise InputError(
            "ReduceLROnPlateau follows a metric, so two runs cannot be held to one schedule. "
            "Return the optimizer alone, or with a scheduler that follows the step."
        )
    return Updater(optimizer, scheduler, frequency * (1 if interval == "step" else steps_per_epoch))
