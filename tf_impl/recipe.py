"""Chooses a Keras model's optimizer and loss: from its `compile`, a factory, or the config."""

import json
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from tf_impl import compat
from tf_impl.build import in_precision
from tf_impl.compat import unwrapped
from tf_impl.inspect.describe import TracedModel
from tf_impl.inspect.optimizers import OPTIMIZERS
from tf_impl.losses import UserLoss, specified_loss
from tf_impl.passes import Loss, overrides
from twinrun.shared.data.arrays import mapped, members
from twinrun.shared.errors import InputError
from twinrun.shared.model.advice import refuse_horovod_wrapper
from twinrun.shared.model.factories import is_saved_model
from twinrun.shared.model.losses import config_losses, require_fit
from twinrun.shared.model.optimizer import CLIPS
from twinrun.shared.model.recipe import OVERRIDE_ADVICE, Part, Recipe, Unexecuted
from twinrun.shared.train.replica import ReplicaSpec

# The methods of `keras.Model` that twinrun's step bypasses, so that an override would not run.
_BYPASSED = ("make_train_function", "train_on_batch", "fit")
_ADD_LOSS = "the Keras model's add_loss terms as its only loss"


class RecipeBuilder:
    """Builds the optimizer and the loss, and records in `recipe` where each came from."""

    def __init__(self, spec: ReplicaSpec, model: keras.Model) -> None:
        self._spec = spec
        self._config = spec.config
        self._model = model
        self.recipe = Recipe()
        self._saved_optimizer, self._saved_loss, self._loss_weights = compiled_with(spec, model)
        for name in (name for name in _BYPASSED if overrides(model, name)):
            self.recipe.skip(
                self._config, f"the Keras model's {name}", ["loss", "optimizer"], OVERRIDE_ADVICE
            )
        self.optimizer = self._optimizer(self._saved_optimizer)
        rate = compat.rate_source(unwrapped(self.optimizer))
        if callable(rate) and not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            advice = "Make it a LearningRateSchedule, which can be followed to the run's end."
            what = "the Keras rate's function to the end"
            self.recipe.unexecuted.append(Unexecuted(what, advice, ["optimizer"]))

    def another_optimizer(self) -> keras.optimizers.Optimizer:
        """A second optimizer with the settings of `optimizer`, for a parameter server."""
        from_model = self.recipe.sources["optimizer"] == "model"
        return changed_optimizer(self.optimizer, {}) if from_model else self._configured_optimizer()

    def loss(self, traced: TracedModel, *, overridden: bool) -> Loss | None:
        """None if the model has none but its own `add_loss` terms, or `overridden` step."""
        recipe = self.recipe
        spec = self._spec
        saved = self._saved_loss
        outputs = traced.description.outputs
        if not overridden:
            require_fit(self._config, spec.data, outputs)
        declared = "the loss of the Keras model's compile()"
        if saved is not None and recipe.takes_own(self._config, "tf", "loss", declared):
            try:
                functions = _deserialized(saved)
            except Exception as error:
                self._cannot_use("loss", declared, error)
            else:
                titles = (getattr(f, "__name__", type(f).__name__) for f in members(functions) if f)
                recipe.chose("loss", "model", ", ".join(titles))
                loss = UserLoss(spec, traced, functions, self._loss_weights)
                recipe.loss_specs = loss.specs(traced)
                return loss
        if factory := self._config.loss.tf:
            recipe.chose("loss", "factory", "loss.tf")
            return UserLoss(spec, traced, spec.factories.call("loss.tf", factory))
        compiled_without = saved is None and self._saved_optimizer is not None
        if spec.data.train.targets is None or (
            compiled_without and (overridden or traced.penalized)
        ):
            if not (overridden or traced.penalized):
                raise InputError(
                    "The data has no target, and the Keras model no add_loss. Give a y."
                )
            if spec.data.train.targets is None or recipe.takes_own(
                self._config, "tf", "loss", _ADD_LOSS
            ):
                recipe.chose("loss", "model", "add_loss")
                recipe.loss_specs = []
                return None
        elif compiled_without:
            declared = "the Keras model as it is compiled, without a loss"
            recipe.skip(self._config, declared, ["loss"], "Give compile() or loss.tf a loss.")
        terms = config_losses(self._config, spec.data, outputs)
        recipe.chose("loss", "config", ", ".join(term.name for term in terms))
        return specified_loss(terms, traced.description, spec)

    def _optimizer(self, saved: Any) -> keras.optimizers.Optimizer:
        recipe = self.recipe
        declared = "the optimizer of the Keras model's compile()"
        if saved is not None and recipe.takes_own(self._config, "tf", "optimizer", declared):
            refuse_horovod_wrapper("model.tf", saved)
            try:
                optimizer = self._model_optimizer(saved)
            except Exception as error:
                self._cannot_use("optimizer", declared, error)
            else:
                recipe.chose("optimizer", "model", type(unwrapped(optimizer)).__name__)
                recipe.follows_plan = self._config.rate_is_explicit
                return optimizer
        optimizer = self._configured_optimizer()
        title = type(unwrapped(optimizer)).__name__
        recipe.chose("optimizer", "factory" if self._config.optimizer.tf else "config", title)
        recipe.follows_plan = not self._config.optimizer.tf
        return optimizer

    def _model_optimizer(self, saved: Any) -> keras.optimizers.Optimizer:
        optimizer = compat.get_optimizer(saved, self._model)
        changes = self._config.explicit_options
        float(compat.current_rate(optimizer))  # Raises without a single rate, as in MultiOptimizer.
        if changes.keys() & set(CLIPS):
            changes = dict.fromkeys(CLIPS) | changes
        if self._config.rate_is_explicit:
            changes["learning_rate"] = self._config.optimizer.lr
        # A built optimizer has trained already, and has state that the PyTorch one would lack.
        return (
            changed_optimizer(optimizer, changes)
            if changes or compat.is_built(optimizer)
            else optimizer
        )

    def _configured_optimizer(self) -> keras.optimizers.Optimizer:
        settings = self._config.optimizer
        if not settings.tf:
            return OPTIMIZERS[settings.name](settings.lr, **settings.options)
        optimizer = self._spec.factories.call("optimizer.tf", settings.tf)
        refuse_horovod_wrapper("optimizer.tf", optimizer)
        if not compat.is_optimizer(optimizer):
            raise InputError(
                f"optimizer.tf gave a {type(optimizer).__module__}.{type(optimizer).__name__}. "
                f"Return one of keras.optimizers, from the model's Keras ({compat.MAJOR})."
            )
        try:
            return compat.get_optimizer(optimizer, self._model)
        except InputError as error:
            raise InputError(f"{error} Return another optimizer from optimizer.tf.") from None

    def _cannot_use(self, part: Part, declared: str, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0][:200]
        advice = f"It failed ({cause}). Give it as {part}.tf."
        if isinstance(error, InputError):  # A factory that gave the same would be refused too.
            advice = f"{error} Give another as {part}.tf."
        self.recipe.unexecuted.append(Unexecuted(declared, advice, [part]))


def compiled_with(spec: ReplicaSpec, model: keras.Model) -> tuple[Any, Any, Any]:
    """The optimizer, loss and loss weights. A file's stay serialized, as any may fail to load."""
    path = spec.config.model.tf
    if not (path and is_saved_model(path)):
        compiled = compat.is_compiled(model)
        return (model.optimizer, *compat.compiled_loss(model)) if compiled else (None,) * 3
    if Path(path).is_dir():
        arguments = compat.folder_training_config(path)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            arguments = json.loads(archive.read("config.json")).get("compile_config") or {}
    else:
        with h5py.File(path) as file:
            arguments = json.loads(file.attrs.get("training_config", "{}"))
    arguments.setdefault("optimizer", arguments.get("optimizer_config"))
    arguments = in_precision(_short_floats(arguments), spec.config.dtype)
    return arguments.get("optimizer"), arguments.get("loss"), arguments.get("loss_weights")


def _short_floats(value: Any) -> Any:
    """Turns 0.9990000128746033, as Keras saves it, back into 0.999. In float64 they differ."""
    if isinstance(value, dict):
        return {key: _short_floats(item) for key, item in value.items()}
    if isinstance(value, float) and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def changed_optimizer(optimizer: keras.optimizers.Optimizer, changes: dict[str, Any]) -> Any:
    """An unbuilt copy with changed settings. It drops loss scaling, which changes no update."""
    inner = unwrapped(optimizer)
    changed = type(inner).from_config(inner.get_config() | changes)
    compat.copy_decay_exclusions(inner, changed)
    return changed


def _deserialized(loss: Any) -> Any:
    """A `compile` argument with a function in the place of each name or saved config."""

    def function(each: Any) -> Any:
        return None if each is None else compat.get_loss(each)

    return (
        function(loss)
        if isinstance(loss, dict) and "class_name" in loss
        else mapped(function, loss)
    )
