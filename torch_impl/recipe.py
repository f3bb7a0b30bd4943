"""Chooses the optimizer and loss: a factory's, the model's, the Keras model's or the config's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_impl.build import Loss, specified_loss, user_loss
from torch_impl.inspect.describe import ModelTrace
from torch_impl.inspect.layout import Permutation
from torch_impl.updater import Updater, config_updater, matching_updater, user_updater
from twinrun.shared.errors import InputError
from twinrun.shared.model.factories import users_traceback
from twinrun.shared.model.recipe import OVERRIDE_ADVICE, Part, Recipe, Source, Unexecuted
from twinrun.shared.train.replica import ReplicaSpec

_HOOKS = (
    *("setup", "configure_model", "configure_callbacks", "configure_gradient_clipping"),
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    *("transfer_batch_to_device", "on_fit_start", "on_fit_end"),
)
_HOOK_PREFIXES = ("on_train_", "on_before_", "on_after_", "on_validation_model_")


def lightning_base(model: nn.Module) -> type | None:
    """Finds a `LightningModule` base by name, since it may come from either of two packages."""
    return next((each for each in type(model).__mro__ if each.__name__ == "LightningModule"), None)


class RecipeBuilder:
    """Builds a replica's optimizer and loss, and records in `recipe` where each came from."""

    def __init__(self, spec: ReplicaSpec, model: nn.Module, trace: ModelTrace) -> None:
        self._spec = spec
        self._config = spec.config
        self._model = model
        self._trace = trace
        self.recipe = Recipe()
        self._owner = "the LightningModule's" if lightning_base(model) else "the PyTorch model's"
        for name, parts in self._overrides():
            self.recipe.skip(self._config, f"{self._owner} {name}", parts, OVERRIDE_ADVICE)
        self.updater, self.new_updater = self._updater()

    def loss(self, outputs: Tensor, output: Permutation) -> Loss:
        """Builds the loss. `outputs` are the model's for a few samples."""
        spec = self._spec
        description = self._trace.description
        loss_spec = spec.loss_spec(description.output_shape)
        if factory := self._config.loss.torch:
            self.recipe.chose("loss", "factory", "loss.torch")
            return user_loss(spec, spec.factories.call("loss.torch", factory), outputs, output)
        keras = self._keras_recipe_for("loss")
        if keras and keras.loss_spec:
            self.recipe.chose("loss", "keras", keras.titles["loss"])
            return specified_loss(keras.loss_spec, description, output)
        if keras:
            self._cannot_match("loss", keras)
        self.recipe.chose("loss", "config", loss_spec.name)
        return specified_loss(loss_spec, description, output)

    def _overrides(self) -> Iterator[tuple[str, list[Part]]]:
        if self._defines("training_step"):
            manual = not getattr(self._model, "automatic_optimization", True)
            yield "training_step", ["loss", "optimizer"] if manual else ["loss"]
        for name in dir(lightning_base(self._model)):
            if (name in _HOOKS or name.startswith(_HOOK_PREFIXES)) and self._defines(name):
                yield name, ["loss", "optimizer"]

    def _defines(self, name: str) -> bool:
        inherited = getattr(lightning_base(self._model), name, None)
        return name in vars(self._model) or getattr(type(self._model), name, None) is not inherited

    def _updater(self) -> tuple[Updater, Callable[[], Updater]]:
        """Returns the updater, and a function that makes another like it."""
        recipe = self.recipe
        declared = f"{self._owner} configure_optimizers"
        if self._defines("configure_optimizers") and self._uses_declared(declared):
            try:
                updater = self._declared_updater()
            except Exception as error:
                cause = str(error) if isinstance(error, InputError) else users_traceback(error)
                advice = f"It failed ({cause.splitlines()[-1]}). Give it as optimizer.torch."
                recipe.unexecuted.append(Unexecuted(declared, advice, ["optimizer"]))
            else:
                recipe.chose("optimizer", "model", type(updater.optimizer).__name__)
                recipe.follows_plan = self._config.rate_is_explicit
                if recipe.follows_plan and len(set(updater.rates())) > 1:
                    what = f"the groups' own rates in {declared}"
                    advice = "Leave optimizer.lr unset."
                    recipe.unexecuted.append(Unexecuted(what, advice, ["optimizer"]))
                return updater, self._declared_updater
        keras = self._keras_recipe_for("optimizer")
        parameters: list[Tensor] = [p for p in self._model.parameters() if p.requires_grad]
        make: Callable[[], Updater]
        if self._config.optimizer.torch:
            make = self._factory_updater
            source: Source = "factory"
            recipe.follows_plan = False
        elif keras and keras.optimizer_spec:
            make = partial(matching_updater, keras, parameters, self._trace.weights)
            source = "keras"
            recipe.follows_plan = keras.follows_plan
        else:
            make = partial(config_updater, self._config, parameters, self._trace.weights)
            source = "config"
            if keras:
                self._cannot_match("optimizer", keras)
        updater = make()
        recipe.chose("optimizer", source, type(updater.optimizer).__name__)
        return updater, make

    def _uses_declared(self, declared: str) -> bool:
        # The config's settings have Keras's names, which PyTorch's classes do not take.
        if self._config.model.recipe == "own" and self._config.explicit_options:
            self.recipe.set_aside.append(declared)
            return False
        return self.recipe.takes_own(self._config, "torch", "optimizer", declared)

    def _keras_recipe_for(self, part: Part) -> Recipe | None:
        keras = self._spec.keras_recipe
        native = self._config.semantics == "native" and part == "optimizer"
        return keras if keras and keras.sources[part] == "model" and not native else None

    def _cannot_match(self, part: Part, keras: Recipe) -> None:
        what = f"Keras's {part} ({keras.titles[part]}) in PyTorch"
        advice = f"It has no match for that {part} as it is set. Give the port's as {part}.torch."
        self.recipe.unexecuted.append(Unexecuted(what, advice, [part]))

    def _declared_updater(self) -> Updater:
        model: Any = self._model
        made = model.configure_optimizers()
        updater = user_updater("configure_optimizers", made, self._spec.plan.steps_per_epoch)
        return Updater(updater.optimizer) if self._config.rate_is_explicit else updater

    def _factory_updater(self) -> Updater:
        factory = str(self._config.optimizer.torch)
        made = self._spec.factories.call("optimizer.torch", factory, self._model)
        return user_updater("optimizer.torch", made, self._spec.plan.steps_per_epoch)
