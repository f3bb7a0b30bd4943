"""Builds the Keras model, from a factory or a file."""

from pathlib import Path
from typing import Any

import keras

from tf_impl import compat
from twinrun.shared.errors import InputError
from twinrun.shared.model.factories import is_saved_model
from twinrun.shared.train.replica import ReplicaSpec


def build_model(spec: ReplicaSpec) -> keras.Model:
    config = spec.config
    keras.utils.set_random_seed(config.seed)
    assert config.model.tf
    if is_saved_model(config.model.tf):
        spec.factories.remember(Path(config.model.tf))
        model = _load(config.model.tf, config.dtype)
        if config.precision == "bfloat16":
            for layer in (model, *compat.sublayers(model, recursive=True)):
                layer.dtype_policy = keras.config.dtype_policy()
        return model
    model = spec.factories.call("model.tf", config.model.tf, **config.model.args)
    if not isinstance(model, keras.Model):
        raise InputError(
            f"model.tf gave a {type(model).__module__}.{type(model).__name__}. Return a Keras 3 "
            "keras.Model, or save a Keras 2 model as .h5 and pass that file."
        )
    return model


def _load(path: str, precision: str) -> keras.Model:
    try:
        saved = keras.saving.load_model(path, compile=False, safe_mode=True)
        config = in_precision(keras.saving.serialize_keras_object(saved), precision)
        model = keras.saving.deserialize_keras_object(config, safe_mode=True)
        model.set_weights(saved.get_weights())
    except Exception as error:
        raise InputError(
            f"Cannot load {path}: {str(error).strip().splitlines()[0][:300]}\n"
            "Code stored in a model file, such as a Lambda or a custom layer, is never run. "
            "For such a model, pass a function that builds it: model.tf=file.py:function."
        ) from error
    return model


def in_precision(config: Any, precision: str, key: str = "") -> Any:
    if key == "dtype" and "float" in str(config):
        return precision
    if isinstance(config, list | tuple):
        return type(config)(in_precision(item, precision) for item in config)
    if not isinstance(config, dict):
        return config
    return {key: in_precision(item, precision, key) for key, item in config.items()}
