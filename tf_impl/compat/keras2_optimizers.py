"""Keras 2's optimizers. A legacy one gets the interface of the later classes."""

from typing import Any

import keras
import tensorflow as tf

from tf_impl.compat.common import private
from tf_impl.compat.keras2_files import refuse_stored_code
from twinrun.shared.errors import InputError
from twinrun.shared.model.optimizer import CLIPS

_legacy = keras.optimizers.legacy
_SAME_FORMULA = {_legacy.SGD: keras.optimizers.SGD, _legacy.Adam: keras.optimizers.Adam}


def is_optimizer(given: Any) -> bool:
    inner = getattr(given, "inner_optimizer", given)
    return isinstance(inner, keras.optimizers.Optimizer | _legacy.Optimizer)


def get_optimizer(given: Any, model: keras.Model) -> keras.optimizers.Optimizer:
    if isinstance(given, dict):
        given = given | {"class_name": given["class_name"].removeprefix("Custom>")}
        refuse_stored_code(given)
    optimizer = keras.optimizers.get(given)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # Loss scaling changes no update.
    if isinstance(optimizer, _legacy.Optimizer):
        return _from_legacy(optimizer, model)
    if isinstance(optimizer, keras.optimizers.Nadam):
        raise InputError(
            "twinrun cannot run Keras 2's Nadam, whose updates depend on how often it was traced; "
            "optimizers.legacy.Nadam works."
        )
    return optimizer


def _from_legacy(optimizer: Any, model: keras.Model) -> keras.optimizers.Optimizer:
    """The later class where it updates alike, since PyTorch has a match for that one."""
    settings = private(optimizer, "_hyper").values()
    schedule = keras.optimizers.schedules.LearningRateSchedule
    if optimizer.gradient_transformers or any(
        callable(each) and not isinstance(each, schedule) for each in settings
    ):
        raise InputError("twinrun cannot run a legacy optimizer that is given a function.")
    # Once they are read, the settings are float32 variables.
    config = {
        key: float(str(value)) if hasattr(value, "dtype") else value
        for key, value in optimizer.get_config().items()
    }
    rate = config["learning_rate"]
    if config.get("decay") and not isinstance(optimizer, _legacy.Nadam):  # Its decay is no rate's.
        if isinstance(rate, dict):
            raise InputError("twinrun cannot run a legacy optimizer with a schedule and decay.")
        decayed = keras.optimizers.schedules.InverseTimeDecay(rate, 1, config.pop("decay"))
        config["learning_rate"] = decayed
    embeds = any(isinstance(each, keras.layers.Embedding) for each in model.submodules)
    skips_rows = embeds and config.get("momentum")  # Rows with no gradient keep their momentum.
    clips = sum(bool(config.get(clip)) for clip in CLIPS)
    if type(optimizer) in _SAME_FORMULA and not skips_rows and clips < 2:
        config.pop("decay", None)
        return _SAME_FORMULA[type(optimizer)].from_config(config)
    members = {"legacy_class": type(optimizer)}
    shell: Any = type(f"Legacy{type(optimizer).__name__}", (_Shell,), members)
    return shell.from_config(config)


class _Shell(keras.optimizers.Optimizer):
    """Holds the rate, step count and state of a legacy optimizer, which makes the updates."""

    legacy_class: Any

    def __init__(self, learning_rate: Any, **settings: Any) -> None:
        super().__init__(name=type(self).__name__)
        self._learning_rate = self._build_learning_rate(learning_rate)
        # Past Keras's tracking, which would wrap the dict and save the optimizer twice.
        self.__dict__["settings"] = settings = {k: v for k, v in settings.items() if v is not None}
        self.__dict__["legacy"] = legacy = self.legacy_class(**settings)
        self.__dict__.update({key: value for key, value in settings.items() if key != "name"})
        legacy.iterations = self.iterations
        hyper = private(legacy, "_hyper")
        # As numbers they would become float32 variables, even in a float64 model.
        hyper |= {k: lambda v=v: tf.constant(v, tf.float64) for k, v in hyper.items()}
        hyper["learning_rate"] = lambda: self.learning_rate

    def get_config(self) -> dict[str, Any]:
        rate = self._serialize_hyperparameter(self._learning_rate)
        return {**self.settings, "learning_rate": rate}

    def build(self, var_list: list[tf.Variable]) -> None:
        super().build(var_list)
        if not getattr(self, "_built", False):
            self._built = True
            private(self.legacy, "_create_all_weights")(var_list)
            self._variables += [v for v in self.legacy.weights if v is not self.iterations]

    def apply_gradients(self, grads_and_vars: Any) -> None:
        self._compute_current_learning_rate()
        self.legacy.apply_gradients(grads_and_vars)
