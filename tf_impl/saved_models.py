"""Reading a `.keras` or `.h5` file: the model, and what it was compiled with."""

import json
import zipfile
from typing import Any

import h5py
import keras
import numpy as np

from twinrun.shared.errors import InputError

_KERAS_2_ONLY = ("jit_compile", "is_legacy_optimizer")


def load(path: str, precision: str) -> keras.Model:
    try:
        saved = keras.saving.load_model(path, compile=False, safe_mode=True)
        config = _in_precision(keras.saving.serialize_keras_object(saved), precision)
        model = keras.saving.deserialize_keras_object(config, safe_mode=True)
        model.set_weights(saved.get_weights())
    except Exception as error:
        raise InputError(
            f"Cannot load {path}: {str(error).strip().splitlines()[0][:300]}\n"
            "Code stored in a model file, such as a Lambda or a custom layer, is never run. "
            "For such a model, pass a function that builds it: model.tf=file.py:function."
        ) from error
    return model


def compile_arguments(path: str, precision: str) -> dict[str, Any]:
    """Still serialized, so that a metric that cannot be loaded does not cost us the rest."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            arguments = json.loads(archive.read("config.json")).get("compile_config") or {}
    else:
        with h5py.File(path) as file:
            arguments = json.loads(file.attrs.get("training_config", "{}"))
        arguments["optimizer"] = arguments.get("optimizer_config")
    return dict(_in_precision(_as_typed(arguments), precision))


def optimizer_from(saved: Any) -> keras.Optimizer:
    """Takes Keras 2's spelling too."""
    if isinstance(saved, dict):
        config = {k: v for k, v in saved["config"].items() if k not in _KERAS_2_ONLY}
        if config.pop("decay", 0):
            raise ValueError("Keras 3 has nothing like Keras 2's `decay`")
        if "lr" in config:
            config["learning_rate"] = config.pop("lr")
        name = saved["class_name"].removeprefix("Custom>")
        saved = saved | {"class_name": name, "config": config}
    return keras.optimizers.get(saved)


def _as_typed(value: Any) -> Any:
    """Keras saves 0.999 as 0.9990000128746033, which in float64 is another optimizer."""
    if isinstance(value, dict):
        return {key: _as_typed(item) for key, item in value.items()}
    if isinstance(value, float) and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def _in_precision(config: Any, precision: str) -> Any:
    if isinstance(config, list | tuple):
        return type(config)(_in_precision(item, precision) for item in config)
    if not isinstance(config, dict):
        return config
    return {
        key: precision
        if key == "dtype" and "float" in str(item)
        else _in_precision(item, precision)
        for key, item in config.items()
    }
