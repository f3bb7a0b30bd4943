"""Chooses the optimizer and loss: a factory's, the model's, the Keras model's or the config's."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torch_impl.build import defines, lightning_base
from torch_impl.compat import has_step_pre_hooks
from torch_impl.inspect.describe import TracedModel
from torch_impl.inspect.hooks import HookedModel
from torch_impl.inspect.optimizers import OPTIMIZERS
from torch_impl.losses import Loss, UserLoss, specified_loss
from torch_impl.trainer import trial
from torch_impl.trainer.hooks import RUNNABLE, TrainerHooks
from torch_impl.updater import Updater, has_users_step
from twinrun.shared.config.schema import OptimizerConfig, is_asynchronous
from twinrun.shared.data.dataset import Examples
from twinrun.shared.errors import InputError
from twinrun.shared.model.advice import refuse_horovod_wrapper
from twinrun.shared.model.factories import users_traceback
from twinrun.shared.model.losses import config_losses, require_fit
from twinrun.shared.model.optimizer import CLIPS
from twinrun.shared.model.recipe import (
    OVERRIDE_ADVICE,
    OptimizerSpec,
    Part,
    Recipe,
    Source,
    Unexecuted,
)
from twinrun.shared.train.replica import ReplicaSpec

# A LightningModule's hooks that may change its training. twinrun runs the `RUNNABLE` ones.
_HOOKS = (
    *("setup", "configure_model", "configure_callbacks", "configure_gradient_clipping"),
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    *("transfer_batch_to_device", "on_fit_start", "on_fit_end"),
)
_HOOK_PREFIXES = ("on_train_", "on_before_", "on_after_", "on_validation_model_")


class RecipeBuilder:
    """Builds a replica's optimizer and loss, and records in `recipe` where each came from."""

    def __init__(self, spec: ReplicaSpec, model: nn.Module, traced: TracedModel) -> None:
        self._spec = spec
        self.config = spec.config
        self.model = model
        self._traced = traced
        self.weights = traced.weights
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self.recipe = Recipe()
        self._owner = "the LightningModule's" if lightning_base(model) else "the PyTorch model's"
        self.hooks = TrainerHooks(model, self.config.trainer, spec.plan.steps_per_epoch)
        self.updater, self.new_updater = self._choose_updater()
        self._choose_hooks(self.updater.optimizer)

    def loss(self, hooked: HookedModel, sample: Examples) -> Loss:
        """Builds the loss. `sample` is the batch with which the model was traced."""
        spec = self._spec
        traced = self._traced
        outputs = traced.description.outputs
        if hooked.step:
            self.recipe.chose("loss", "model", "training_step")
            return specified_loss([], traced)
        if factory := self.config.loss.torch:
            self.recipe.chose("loss", "factory", "loss.torch")
            function = spec.factories.call("loss.torch", factory)
            require_fit(self.config, spec.data, outputs)
            return UserLoss(function, spec.data, traced, hooked.model_inputs, sample)
        require_fit(self.config, spec.data, outputs)
        keras = self._keras_recipe_for("loss")
        terms = keras.loss_specs if keras else None
        if (terms == [] or sample.targets is None) and not hasattr(self.model, "penalty"):
            raise InputError(
                "The PyTorch model has no loss. Give loss.torch, or the model a penalty() method, "
                "which is Keras's add_loss."
            )
        if keras and terms is not None and {t.output for t in terms} <= {o.name for o in outputs}:
            self.recipe.chose("loss", "keras", keras.titles["loss"])
            self.recipe.loss_specs = terms
            return specified_loss(terms, traced)
        if keras:
            self._cannot_match("loss", keras)
        terms = config_losses(self.config, spec.data, outputs)
        self.recipe.chose("loss", "config", ", ".join(term.name for term in terms))
        return specified_loss(terms, traced)

    def skip_training_step(self, advice: str) -> None:
        manual = not getattr(self.model, "automatic_optimization", True)
        parts: list[Part] = ["loss", "optimizer"] if manual else ["loss"]
        self.recipe.skip(self.config, f"{self._owner} training_step", parts, advice)

    def _choose_hooks(self, optimizer: Optimizer) -> None:
        config = self.config
        hooks = self.hooks
        for name in dir(lightning_base(self.model)):
            if (name in _HOOKS or name.startswith(_HOOK_PREFIXES)) and defines(self.model, name):
                if advice := self._why_not_run(name, optimizer):
                    self.recipe.skip(config, f"{self._owner} {name}", ["loss", "optimizer"], advice)
                else:
                    hooks.names.append(name)
        hooks.clip, hooks.changes_gradients = trial.measured_clip(hooks, optimizer)
        accumulates = any(g.get("gradient_accumulation_steps") for g in optimizer.param_groups)
        if accumulates and hooks.windows.size > 1:
            raise InputError(
                "trainer.accumulate_grad_batches and the PyTorch optimizer's "
                "gradient_accumulation_steps are both set. Keep one."
            )
        if hooks.active and is_asynchronous(config.framework) and config.layout.servers > 1:
            raise InputError(
                "Each parameter server updates its own tensors, and Lightning's hooks and the "
                "trainer.* keys act on them all. Set layout.servers=1."
            )

    def _why_not_run(self, hook: str, optimizer: Optimizer) -> str:
        if hook not in RUNNABLE or not getattr(self.model, "automatic_optimization", True):
            return OVERRIDE_ADVICE
        if self.config.model.recipe != "own":
            return "model.recipe=own runs it."
        reason = trial.why_not_run(self.hooks, hook, optimizer)
        return reason and f"{reason} {OVERRIDE_ADVICE}"

    def _choose_updater(self) -> tuple[Updater, Callable[[], Updater]]:
        """Returns the updater, and a function that makes another like it."""
        recipe = self.recipe
        declared = f"{self._owner} configure_optimizers"
        if defines(self.model, "configure_optimizers") and self._uses_declared(declared):
            try:
                updater = self._declared_updater()
            except Exception as error:
                cause = str(error) if isinstance(error, InputError) else users_traceback(error)
                advice = f"It failed ({cause.splitlines()[-1]}). Give it as optimizer.torch."
                recipe.unexecuted.append(Unexecuted(declared, advice, ["optimizer"]))
            else:
                recipe.chose("optimizer", "model", type(updater.optimizer).__name__)
                recipe.follows_plan = self.config.rate_is_explicit
                if recipe.follows_plan and len(set(updater.rates())) > 1:
                    what = f"the groups' own rates in {declared}"
                    advice = "Leave optimizer.lr unset."
                    recipe.unexecuted.append(Unexecuted(what, advice, ["optimizer"]))
                return updater, self._declared_updater
        keras = self._keras_recipe_for("optimizer")
        make: Callable[[], Updater] = self._config_updater
        source: Source = "config"
        if self.config.optimizer.torch:
            make = self._factory_updater
            source = "factory"
            recipe.follows_plan = False
        elif keras and keras.optimizer_spec:
            make = partial(self._keras_updater, self._left_to_match(keras.optimizer_spec))
            source = "keras"
            recipe.follows_plan = keras.follows_plan
        elif keras:
            self._cannot_match("optimizer", keras)
        updater = make()
        recipe.chose("optimizer", source, type(updater.optimizer).__name__)
        return updater, make

    def _left_to_match(self, spec: OptimizerSpec) -> OptimizerSpec:
        """Leaves out what the port does itself, or Keras's setting would cover up the port's."""
        trainer = self.config.trainer
        clips = trainer.gradient_clip_val is not None or (
            self.config.model.recipe == "own" and defines(self.model, "configure_gradient_clipping")
        )
        done = list(CLIPS) if clips else []
        done += ["gradient_accumulation_steps"] if trainer.accumulate_grad_batches > 1 else []
        return replace(spec, options={k: v for k, v in spec.options.items() if k not in done})

    def _uses_declared(self, declared: str) -> bool:
        # The config's settings have Keras's names, which PyTorch's classes do not take.
        if self.config.model.recipe == "own" and self.config.explicit_options:
            self.recipe.set_aside.append(declared)
            return False
        return self.recipe.takes_own(self.config, "torch", "optimizer", declared)

    def _keras_recipe_for(self, part: Part) -> Recipe | None:
        keras = self._spec.keras_recipe
        native = self.config.semantics == "native" and part == "optimizer"
        return keras if keras and keras.sources[part] == "model" and not native else None

    def _cannot_match(self, part: Part, keras: Recipe) -> None:
        what = f"Keras's {part} ({keras.titles[part]}) in PyTorch"
        advice = f"It has no match for that {part} as it is set. Give the port's as {part}.torch."
        self.recipe.unexecuted.append(Unexecuted(what, advice, [part]))

    def _declared_updater(self) -> Updater:
        model: Any = self.model
        updater = self._user_updater("configure_optimizers", model.configure_optimizers())
        optimizer = updater.optimizer
        if lightning_base(model) and "closure" in inspect.signature(optimizer.step).parameters:
            self.hooks.steps_by_closure = has_users_step(optimizer) or has_step_pre_hooks(optimizer)
        if self.config.rate_is_explicit:  # Then it replaces the model's schedule.
            return updater.without_schedule()
        return updater

    def _factory_updater(self) -> Updater:
        factory = str(self.config.optimizer.torch)
        made = self._spec.factories.call("optimizer.torch", factory, self.model)
        return self._user_updater("optimizer.torch", made)

    def _user_updater(self, key: str, made: Any) -> Updater:
        """Takes `optimizer`, `(optimizer, scheduler)`, and what `configure_optimizers` returns."""
        parts: Any = [made]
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
        every = frequency * (self._spec.plan.steps_per_epoch if per_epoch else 1)
        return Updater(optimizer, self.weights, self.hooks, scheduler, every, not per_epoch)

    def _config_updater(self) -> Updater:
        given = self.config.optimizer
        if self.config.semantics == "native":
            return Updater(_native_optimizer(given, self.parameters), self.weights, self.hooks)
        spec = OptimizerSpec(name=given.name, options=given.options, rates=[given.lr], undecayed=[])
        return self._keras_updater(spec)

    def _keras_updater(self, spec: OptimizerSpec) -> Updater:
        """Builds an optimizer that follows Keras's formulas, with a scheduler if it needs one."""
        weights = self.weights
        undecayed = {t for name in spec.undecayed if name in weights for t in weights[name].tensors}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p not in undecayed]},
            {"params": [p for p in self.parameters if p in undecayed], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        optimizer = OPTIMIZERS[spec.name][0](groups, spec.rates[0], **spec.options)
        optimizer.clipped_together = self._clipped_together
        if len(spec.rates) == 1 or self.recipe.follows_plan:
            return Updater(optimizer, weights, self.hooks)
        rates = np.array([spec.rates] * len(groups))
        return Updater(optimizer, weights, self.hooks, ListScheduler(optimizer, rates))

    def _clipped_together(self, parameters: list[Tensor]) -> Iterator[list[Tensor]]:
        """Makes `clipnorm` clip Keras's tensors: three kernels of attention, one GRU bias."""
        given = set(parameters)
        for weight in self.weights.values():
            yield from weight.gradient_views() if given.intersection(weight.tensors) else ()


class ListScheduler:
    """A scheduler that reads its rates from a table: a row a group, and a column a step."""

    def __init__(self, optimizer: Optimizer, rates: np.ndarray) -> None:
        self._optimizer = optimizer
        self._rates = rates
        self._step = 0

    def step(self) -> None:
        self._step = min(self._step + 1, self._rates.shape[1] - 1)
        for group, rates in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rates.item(self._step)

    def state_dict(self) -> dict[str, int]:
        return {"steps": self._rates.shape[1]}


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
