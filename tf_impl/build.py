"""Builds the Keras model, from a factory or a file."""

from pathlib import Path
from typing import Any

import keras

from tf_impl import compat
from twinrun.shared.config.script import AS_FACTORY
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.factories import is_saved_model
from twinrun.shared.train.replica import ReplicaSpec


def build_model(spec: ReplicaSpec) -> keras.Model:
    config = spec.config
    keras.utils.set_random_seed(config.seed)
    assert config.model.tf
    if is_saved_model(config.model.tf):
        spec.factories.remember(Path(config.model.tf))
        model = load_model(config.model.tf, config.dtype)
        if config.precision == "bfloat16":
            for layer in (model, *compat.sublayers(model, recursive=True)):
                layer.dtype_policy = keras.mixed_precision.global_policy()
        return model
    try:
        if config.model.tf.endswith(AS_FACTORY):
            from tf_impl.script.up_to_fit import fitted_model

            return fitted_model(spec)
        model = spec.factories.call("model.tf", config.model.tf, **config.model.args)
    except InputError as error:
        # A functional model calls its layers as it is built, and some operations lack float64.
        if config.precision == "float64" and "float64" in str(error):
            raise Float64UnavailableError(f"model.tf fails in float64.\n{error}") from error
        raise
    if not isinstance(model, keras.Model):
        raise InputError(
            f"model.tf gave a {type(model).__module__}.{type(model).__name__}. Return a Keras "
            f"{compat.MAJOR} keras.Model, or choose the other Keras with model.keras."
        )
    return model


def load_model(path: str, precision: str) -> keras.Model:
    try:
        model = compat.load_model(path, lambda config: in_precision(config, precision))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Keras {compat.MAJOR} cannot load {path}: {_first_line(error)}\n"
            "Code stored in a model file, such as a Lambda or a custom layer, is never run. "
            "For such a model, or a file of weights alone, pass a function that builds it: "
            "model.tf=file.py:function model.weights=FILE."
        ) from error
    refresh_normalization(model)
    return model


def refresh_normalization(model: keras.Model) -> None:
    """A `Normalization` layer computes with copies of its weights, which `set_weights` leaves."""
    for layer in compat.sublayers(model, recursive=True):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def load_weights(spec: ReplicaSpec, model: keras.Model) -> None:
    """Gives a built model the weights of `model.weights`, if that is set."""
    if not (path := spec.config.model.weights):
        return
    spec.factories.remember(Path(path))
    try:
        compat.load_weights(model, path)
    except Exception as error:
        raise InputError(
            f"Keras {compat.MAJOR} cannot load model.weights={path}: {_first_line(error)}\n"
            "model.tf must build the layers that were saved, under the Keras that saved them "
            "(model.keras)."
        ) from error
    refresh_normalization(model)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def in_precision(config: Any, precision: str, key: str = "") -> Any:
    if key == "dtype" and "float" in str(config):
        return precision
    if isinstance(config, list | tuple):
        return type(config)(in_precision(item, precision) for item in config)
    if not isinstance(config, dict):
        return config
    return {key: in_precision(item, precision, key) for key, item in config.items()}
