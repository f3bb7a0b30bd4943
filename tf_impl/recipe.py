"""The optimizer and loss of a Keras model: a factory's, its own from `compile`, or the config's."""

from typing import Any

import keras

from tf_impl import compat, saved_models
from tf_impl.build import configs_loss, users_loss
from tf_impl.inspect.optimizers import OPTIMIZERS, unwrapped
from tf_impl.objective import Loss, gives_probabilities
from twinrun.shared.errors import InputError
from twinrun.shared.model.advice import refuse_horovod_wrapper
from twinrun.shared.model.description import Description
from twinrun.shared.model.factories import is_saved_model
from twinrun.shared.model.optimizer import CLIPS
from twinrun.shared.model.recipe import (
    OVERRIDE_ADVICE,
    LossSpec,
    Part,
    Recipe,
    Unexecuted,
    explicit_options,
    rate_is_explicit,
)
from twinrun.shared.train.replica import ReplicaSpec

_OVERRIDES: dict[str, list[Part]] = {
    "compute_loss": ["loss"],
    **{
        name: ["loss", "optimizer"]
        for name in ("train_step", "make_train_function", "train_on_batch", "fit")
    },
}
_LOSSES = {
    keras.losses.sparse_categorical_crossentropy: "cross_entropy",
    keras.losses.categorical_crossentropy: "cross_entropy",
    keras.losses.binary_crossentropy: "binary_cross_entropy",
    keras.losses.mean_squared_error: "squared_error",
    keras.losses.mean_absolute_error: "absolute_error",
    keras.losses.huber: "huber",
}


class RecipeBuilder:
    """Makes each choice once, and notes it in `recipe`."""

    def __init__(self, spec: ReplicaSpec, model: keras.Model) -> None:
        self._spec, self._config = spec, spec.config
        self.recipe = Recipe()
        self._compiled = _compile_arguments(spec, model)
        for name, parts in _OVERRIDES.items():
            method = getattr(model, name)
            if getattr(method, "__func__", None) is not getattr(keras.Model, name):
                self.recipe.skip(self._config, f"the Keras model's {name}", parts, OVERRIDE_ADVICE)
        self.optimizer = self._optimizer()
        rate = compat.rate_source(unwrapped(self.optimizer))
        if callable(rate) and not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            advice = "Make it a LearningRateSchedule, which can be followed to the run's end."
            self.recipe.unexecuted.append(
                Unexecuted("the Keras rate's function to the end", advice, ["optimizer"])
            )

    def another_optimizer(self) -> keras.Optimizer:
        """Like `optimizer`, for a parameter server."""
        if self.recipe.sources["optimizer"] == "model":
            return _changed(self.optimizer, {})
        return self._configured_optimizer()

    def loss(self, description: Description, *, masked: bool) -> Loss:
        spec, recipe, saved = self._spec, self.recipe, self._compiled.get("loss")
        loss_spec = spec.loss_spec(description.output_shape)
        declared = "the loss of the Keras model's compile()"
        if saved is not None and recipe.takes_own(self._config, "tf", "loss", declared):
            try:
                function = self._own_loss(saved)
                weight = _only(self._compiled.get("loss_weights") or 1)
            except Exception as error:
                self._cannot_use("loss", declared, error)
            else:
                title = getattr(function, "__name__", type(function).__name__)
                recipe.chose("loss", "model", title)
                if weight == 1 and not masked:
                    recipe.loss_spec = _spec_of(function, loss_spec, description)
                return users_loss(spec, function, description, weight)
        elif saved is None and self._compiled.get("optimizer") and not self._config.loss.tf:
            declared = "the Keras model as it is compiled, without a loss"
            recipe.skip(self._config, declared, ["loss"], "Give compile() or loss.tf a loss.")
        if factory := self._config.loss.tf:
            recipe.chose("loss", "factory", "loss.tf")
            return users_loss(spec, spec.factories.call("loss.tf", factory), description)
        recipe.chose("loss", "config", loss_spec.name)
        return configs_loss(loss_spec, description)

    def _own_loss(self, saved: Any) -> Loss:
        serialized = isinstance(saved, dict) and "class_name" in saved
        function: Loss = keras.losses.get(saved if serialized else _only(saved))
        return function

    def _optimizer(self) -> keras.Optimizer:
        config, recipe, saved = self._config, self.recipe, self._compiled.get("optimizer")
        declared = "the optimizer of the Keras model's compile()"
        if saved is not None and recipe.takes_own(config, "tf", "optimizer", declared):
            refuse_horovod_wrapper("model.tf", saved)
            try:
                optimizer = self._own_optimizer(saved)
            except Exception as error:
                self._cannot_use("optimizer", declared, error)
            else:
                recipe.chose("optimizer", "model", type(unwrapped(optimizer)).__name__)
                recipe.follows_plan = rate_is_explicit(config)
                return optimizer
        optimizer = self._configured_optimizer()
        source = "factory" if config.optimizer.tf else "config"
        recipe.chose("optimizer", source, type(unwrapped(optimizer)).__name__)  # type: ignore[arg-type]
        recipe.follows_plan = not config.optimizer.tf
        return optimizer

    def _own_optimizer(self, saved: Any) -> keras.Optimizer:
        optimizer, changes = saved_models.optimizer_from(saved), explicit_options(self._config)
        float(optimizer.learning_rate)  # One that has no single rate raises.
        if changes.keys() & set(CLIPS):
            changes = dict.fromkeys(CLIPS) | changes
        if rate_is_explicit(self._config):
            changes["learning_rate"] = self._config.optimizer.lr
        # One that is built has trained already, and has state that the other side lacks.
        return _changed(optimizer, changes) if changes or optimizer.built else optimizer

    def _configured_optimizer(self) -> keras.Optimizer:
        settings = self._config.optimizer
        if not settings.tf:
            return OPTIMIZERS[settings.name](settings.lr, **settings.options)
        optimizer = self._spec.factories.call("optimizer.tf", settings.tf)
        refuse_horovod_wrapper("optimizer.tf", optimizer)
        if not isinstance(optimizer, keras.Optimizer):
            raise InputError(
                f"optimizer.tf gave a {type(optimizer).__name__}. Return one of keras.optimizers; "
                "TensorFlow 1's and Keras 2's do not work with Keras 3."
            )
        return optimizer

    def _cannot_use(self, part: Part, declared: str, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0][:200]
        self.recipe.unexecuted.append(
            Unexecuted(declared, f"It failed ({cause}). Give it as {part}.tf.", [part])
        )


def _compile_arguments(spec: ReplicaSpec, model: keras.Model) -> dict[str, Any]:
    path = spec.config.model.tf
    if path and is_saved_model(path):
        return saved_models.compile_arguments(path, spec.config.dtype)
    if not model.compiled:
        return {}
    loss, loss_weights = compat.compiled_loss(model)
    return {"loss": loss, "loss_weights": loss_weights, "optimizer": model.optimizer}


def _changed(optimizer: keras.Optimizer, changes: dict[str, Any]) -> Any:
    """A new optimizer. Loss scaling is left off, since it changes no update."""
    inner = unwrapped(optimizer)
    changed = type(inner).from_config(inner.get_config() | changes)
    compat.copy_decay_exclusions(inner, changed)
    return changed


def _only(value: Any) -> Any:
    """`compile` takes a list or a dict with an entry for each output."""
    (only,) = keras.tree.flatten(value) if not isinstance(value, list | tuple) else value
    return only


def _spec_of(function: Any, usual: LossSpec, description: Description) -> LossSpec | None:
    """None unless PyTorch's side can compute the very same. `usual` is the data's own loss."""
    options: dict[str, Any] = {}
    if isinstance(function, keras.Loss):
        builtin = type(function).__module__.startswith("keras.")
        averages = function.reduction in ("sum_over_batch_size", "mean")
        if not (builtin and averages and isinstance(function, compat.LossFunctionWrapper)):
            return None
        function, options = compat.wrapped_function(function)
    name = next((name for known, name in _LOSSES.items() if function is known), None)
    if not name or (name == "cross_entropy") != (usual.name == "cross_entropy"):
        return None
    if "entropy" in name and options.pop("from_logits", False) == gives_probabilities(description):
        return None
    if options.pop("ignore_class", None) is not None or options.pop("axis", -1) != -1:
        return None
    return LossSpec(name=name, **options)
