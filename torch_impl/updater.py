"""Builds an optimizer with its scheduler: a user's, the config's, or a Keras one's match."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torch_impl import optimizers
from torch_impl.inspect.catalog import Weight
from twinrun.shared.config.schema import Config, OptimizerConfig
from twinrun.shared.errors import InputError
from twinrun.shared.model.factories import refuse_horovod_wrapper
from twinrun.shared.model.recipe import OptimizerSpec, Recipe

OPTIMIZERS: dict[str, tuple[Any, Any]] = {
    "adamw": (optimizers.AdamW, torch.optim.AdamW),
    "adam": (optimizers.Adam, torch.optim.Adam),
    "adadelta": (optimizers.Adadelta, torch.optim.Adadelta),
    "rmsprop": (optimizers.RMSprop, torch.optim.RMSprop),
    "sgd": (optimizers.SGD, torch.optim.SGD),
}
"""For each name, the class that follows Keras and PyTorch's native one."""


class Updater:
    """Steps an optimizer, and its scheduler after each `every` steps."""

    def __init__(self, optimizer: Optimizer, scheduler: Any = None, every: int = 1) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.scheduler_every = every
        self.record_rates()

    def record_rates(self) -> None:
        """Remembers a step's learning rates, which the scheduler changes after it."""
        self.last_rates = self.rates()

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def update(self, step: int) -> float:
        self.record_rates()
        self.optimizer.step()
        self.advance_schedule(step)
        return self.last_rates[0]

    def skip_to(self, finished_step: int, planned_rate: float | None) -> None:
        """Replays the scheduler up to a checkpoint's step, since nothing is unpickled."""
        for step in range(1, finished_step + 1) if self.scheduler else ():
            self.record_rates()
            self.advance_schedule(step)
        if planned_rate is not None:
            self.last_rates = [planned_rate]

    def advance_schedule(self, finished_step: int) -> None:
        if self.scheduler and finished_step % self.scheduler_every == 0:
            self.scheduler.step()


class _ListScheduler:
    """A scheduler that reads each step's rate from a list."""

    def __init__(self, optimizer: Optimizer, rates: list[float]) -> None:
        self._optimizer = optimizer
        self._rates = rates
        self._step = 0

    def step(self) -> None:
        self._step = min(self._step + 1, len(self._rates) - 1)
        for group in self._optimizer.param_groups:
            group["lr"] = self._rates[self._step]

    def state_dict(self) -> dict[str, int]:
        return {"steps": len(self._rates)}


def config_updater(config: Config, parameters: list[Tensor], weights: dict[str, Weight]) -> Updater:
    settings = config.optimizer
    if config.semantics == "native":
        return Updater(_native_optimizer(settings, parameters))
    return Updater(_keras_optimizer(settings, parameters, settings.lr, weights))


def matching_updater(
    keras: Recipe, parameters: list[Tensor], weights: dict[str, Weight]
) -> Updater:
    spec = keras.optimizer_spec
    assert spec
    undecayed = {t for name in spec.undecayed if name in weights for t in weights[name].tensors}
    groups: list[dict[str, Any]] = [
        {"params": [each for each in parameters if each not in undecayed]},
        {"params": [each for each in parameters if each in undecayed], "weight_decay": 0.0},
    ]
    optimizer = _keras_optimizer(spec, [g for g in groups if g["params"]], spec.rates[0], weights)
    scheduled = len(spec.rates) > 1 and not keras.follows_plan
    return Updater(optimizer, _ListScheduler(optimizer, spec.rates) if scheduled else None)


def _keras_optimizer(
    spec: OptimizerConfig | OptimizerSpec, params: list[Any], lr: float, weights: dict[str, Weight]
) -> Optimizer:
    def clipped_together(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Makes `clipnorm` clip Keras's tensors: three kernels of attention, one GRU bias."""
        given = set(parameters)
        for weight in weights.values():
            grads: list[Any] = [each.grad for each in weight.tensors if each in given]
            if grads and weight.join == "stack":
                yield grads
            else:
                yield from ([each if each.is_sparse else weight.view(each)] for each in grads)

    optimizer: Optimizer = OPTIMIZERS[spec.name][0](params, lr, **spec.options)
    vars(optimizer)["clipped_together"] = clipped_together
    return optimizer


def _native_optimizer(settings: OptimizerConfig, parameters: list[Tensor]) -> Optimizer:
    """Builds a naive port's optimizer: Keras's numbers under PyTorch's nearest names."""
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


def user_updater(key: str, made: Any, steps_per_epoch: int) -> Updater:
    """Takes `optimizer`, `(optimizer, scheduler)`, and what `configure_optimizers` returns."""
    parts: Any = made, None
    per_epoch = isinstance(made, dict)
    if isinstance(made, dict):
        parts = made.get("optimizer"), made.get("lr_scheduler")
    elif isinstance(made, list | tuple) and len(made) in (1, 2):
        per_epoch = all(isinstance(part, list) and len(part) == 1 for part in made)
        parts = [part[0] for part in made] if per_epoch else made
    optimizer, scheduler = (*parts, None)[:2]
    frequency = 1
    if isinstance(scheduler, dict):
        per_epoch = scheduler.get("interval", "epoch") != "step"
        frequency = scheduler.get("frequency", 1)
        scheduler = scheduler["scheduler"]
    refuse_horovod_wrapper(key, optimizer)
    if not isinstance(optimizer, Optimizer) or isinstance(scheduler, Optimizer | list):
        raise InputError(
            f"{key} gave a {type(made).__name__}. "
            "Return one optimizer, or an optimizer and its scheduler."
        )
    if isinstance(scheduler, ReduceLROnPlateau):
        raise InputError(
            "ReduceLROnPlateau follows a metric, so two runs cannot be held to one schedule. "
            "Return the optimizer alone, or with a scheduler that follows the step."
        )
    return Updater(optimizer, scheduler, frequency * (steps_per_epoch if per_epoch else 1))
