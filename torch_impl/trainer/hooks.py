"""Calls a `LightningModule`'s hooks around the update, and clips as a `Trainer` does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn
from unittest.mock import patch

from torch import Tensor, nn
from torch.optim import Optimizer

from torch_impl.build import lightning_base
from torch_impl.inspect.calling import UnsupportedStepError
from torch_impl.trainer.accumulation import Windows
from twinrun.shared.config.schema import TrainerConfig
from twinrun.shared.model.optimizer import CLIPS, Clip, OptimizerSettings

ON_GRADIENTS = ("on_before_optimizer_step", "configure_gradient_clipping")
RUNNABLE = ("on_before_zero_grad", *ON_GRADIENTS, "on_train_batch_end")
"""The hooks that twinrun can run, in the order in which a `Trainer` calls them."""
_TRAINER_STATE = ("trainer", "current_epoch", "global_step", "global_rank", "local_rank")


class TrainerHooks:
    """Runs the hooks in `names`. A plain module has none, and is clipped all the same."""

    def __init__(self, model: nn.Module, settings: TrainerConfig, steps_per_epoch: int) -> None:
        self.model = model
        self.names: list[str] = []
        self.windows = Windows(settings.accumulate_grad_batches, steps_per_epoch)
        self.clip: Clip | None = None
        self.changes_gradients = False
        """This and `clip` are what `before_update` was seen to do to huge gradients."""
        self.deferred = False
        """A check calls `before_update` itself, as a part of the backward pass."""
        self.steps_by_closure = False
        """The optimizer is a `LightningModule`'s own, and has code that runs before its closure."""
        self._settings = settings

    @property
    def active(self) -> bool:
        return bool(self.names) or self.sees_gradients or self.windows.size > 1

    def declared(self, settings: OptimizerSettings) -> OptimizerSettings:
        """An optimizer's settings, with the clipping and accumulation that are done for it."""
        options = dict(settings.options)
        hooked = self.changes_gradients and not self.deferred
        if hooked and self.clip and not any(map(options.get, CLIPS)):
            options.update([self.clip])
            hooked = False
        epoch_steps = None
        if self.windows.size > 1:
            options["gradient_accumulation_steps"] = self.windows.size
            epoch_steps = self.windows.steps_per_epoch
        return replace(settings, options=options, hooked=hooked, epoch_steps=epoch_steps)

    @property
    def sees_gradients(self) -> bool:
        return bool(self._settings.gradient_clip_val or set(ON_GRADIENTS) & set(self.names))

    def before_backward(self, optimizer: Optimizer, step: int) -> None:
        """Comes after the forward pass, while `.grad` still holds the last update's gradients."""
        if "on_before_zero_grad" in self.names and self.windows.starts_at(step):
            self.call("on_before_zero_grad", optimizer, step)

    def before_update(self, optimizer: Optimizer) -> None:
        for name in (name for name in ON_GRADIENTS if name in self.names):
            self.call(name, optimizer)
        if "configure_gradient_clipping" not in self.names:
            self._clip_gradients(optimizer)

    def step(self, optimizer: Optimizer) -> None:
        """A `Trainer` makes the gradients in the closure, so earlier changes to them are lost."""
        if not self.steps_by_closure:
            optimizer.step()
            return
        gradients = {parameter: parameter.grad for parameter in parameters_of(optimizer)}
        for parameter, gradient in gradients.items():
            parameter.grad = None if gradient is None else gradient.clone()

        def closure() -> float:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            return 0.0

        optimizer.step(closure=closure)

    def after_batch(self, optimizer: Optimizer, step: int) -> None:
        if "on_train_batch_end" in self.names:
            self.call("on_train_batch_end", optimizer, step)

    def call(self, name: str, optimizer: Optimizer, step: int = 1) -> None:
        hook = getattr(self.model, name)
        with self._without_a_trainer():
            if name == "on_train_batch_end":
                hook(_Outputs(), _Withheld("the batch"), self.windows.batch_index(step))
            elif name == "configure_gradient_clipping":
                hook(
                    optimizer,
                    gradient_clip_val=self._settings.gradient_clip_val,
                    gradient_clip_algorithm=self._settings.gradient_clip_algorithm,
                )
            else:
                hook(optimizer)

    @contextmanager
    def _without_a_trainer(self) -> Iterator[None]:
        """Also hides the `Trainer` of `framework=lightning`, whose counters are not the user's."""
        replaced: dict[str, Any] = {name: _refused(name) for name in _TRAINER_STATE}
        replaced |= dict.fromkeys(("log", "log_dict", "print"), lambda *_, **__: None)
        replaced |= {"logger": None, "loggers": [], "clip_gradients": self._clip_gradients}
        with ExitStack() as stack:
            for name, value in replaced.items():
                stack.enter_context(patch.object(lightning_base(self.model), name, value))
            yield

    def _clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """`LightningModule.clip_gradients`, which needs a `Trainer`."""
        limit = self._argument("gradient_clip_val", gradient_clip_val) or 0.0
        given = gradient_clip_algorithm and gradient_clip_algorithm.lower()
        algorithm = self._argument("gradient_clip_algorithm", given) or "norm"
        if algorithm not in ("norm", "value"):
            raise ValueError(f"gradient_clip_algorithm is {algorithm}, and not norm or value")
        if limit > 0:
            clip = nn.utils.clip_grad_norm_ if algorithm == "norm" else nn.utils.clip_grad_value_
            clip(parameters_of(optimizer), limit)

    def _argument(self, name: str, given: Any) -> Any:
        configured = getattr(self._settings, name)
        if None not in (given, configured) and given != configured:
            raise ValueError(f"clip_gradients got {given}, and trainer.{name} is {configured}")
        return configured if given is None else given


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class _Withheld:
    """An argument that a hook may log but not use: it is each worker's own, and probes lack it."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedStepError(f"it uses {self._what}")

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = _refuse


class _Outputs(dict[str, Any]):
    def __missing__(self, key: str) -> _Withheld:
        return _Withheld("the step's outputs")


def _refused(name: str) -> property:
    def refuse(_: object) -> NoReturn:
        raise UnsupportedStepError(f"it reads self.{name}, which needs a Trainer")

    return property(refuse)
