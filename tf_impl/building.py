"""The Keras model, loss and optimizer that a config asks for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from shared.advice import refuse_horovod_wrapper
from shared.description import Description
from shared.errors import InputError
from shared.factories import first_use, is_saved_model
from shared.interfaces import Setup

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""From targets and outputs to a scalar."""

OPTIMIZERS = {
    "adamw": keras.optimizers.AdamW,
    "adam": keras.optimizers.Adam,
    "adadelta": keras.optimizers.Adadelta,
    "rmsprop": keras.optimizers.RMSprop,
    "sgd": keras.optimizers.SGD,
}


def build_model(setup: Setup) -> keras.Model:
    config = setup.config
    mixed = config.precision == "bfloat16"
    keras.config.set_floatx(config.dtype)
    keras.config.set_dtype_policy("mixed_bfloat16" if mixed else config.dtype)
    keras.utils.set_random_seed(config.seed)
    assert config.model.tf
    if is_saved_model(config.model.tf):
        setup.factories.remember(Path(config.model.tf))
        model = _load(config.model.tf, config.dtype)
        for layer in model._flatten_layers() if mixed else ():
            layer.dtype_policy = keras.config.dtype_policy()
        return model
    model = setup.factories.call("model.tf", config.model.tf, **config.model.args)
    if not isinstance(model, keras.Model):
        raise InputError(
            f"model.tf gave a {type(model).__module__}.{type(model).__name__}. Return a Keras 3 "
            "keras.Model, or save a Keras 2 model as .h5 and pass that file."
        )
    return model


def build_optimizer(setup: Setup) -> keras.optimizers.Optimizer:
    settings = setup.config.optimizer
    if not settings.tf:
        return OPTIMIZERS[settings.name](settings.lr, **settings.options)
    optimizer = setup.factories.call("optimizer.tf", settings.tf)
    refuse_horovod_wrapper("optimizer.tf", optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise InputError(
            f"optimizer.tf gave a {type(optimizer).__name__}. Return one of keras.optimizers; "
            "TensorFlow 1's and Keras 2's do not work with Keras 3."
        )
    return optimizer


def build_loss(setup: Setup, description: Description) -> Loss:
    name = setup.loss_name(description.output_shape)
    if setup.config.loss.tf:
        return _users_loss(
            setup, setup.factories.call("loss.tf", setup.config.loss.tf), description
        )
    options = {
        "from_logits": not gives_probabilities(description),
        "label_smoothing": setup.config.loss.label_smoothing,
    }

    def loss(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if name == "cross_entropy":
            one_hot = tf.one_hot(targets, outputs.shape[-1], dtype=outputs.dtype)
            return tf.reduce_mean(
                keras.losses.categorical_crossentropy(one_hot, outputs, **options)
            )
        targets = tf.reshape(tf.cast(targets, outputs.dtype), tf.shape(outputs))
        if name == "binary_cross_entropy":
            return tf.reduce_mean(keras.losses.binary_crossentropy(targets, outputs, **options))
        distance = tf.square if name == "squared_error" else tf.abs
        return tf.reduce_mean(distance(outputs - targets))

    return loss


def gives_probabilities(description: Description) -> bool:
    return description.output.operations[-1:] in (("softmax",), ("sigmoid",))


def _users_loss(setup: Setup, function: Loss, description: Description) -> Loss:
    """Labels go in as numbers, or one-hot if the loss takes nothing else."""

    def plain(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        targets = tf.cast(targets, outputs.dtype)  # As `fit` does, with the next two lines.
        if targets.shape.rank == 1 and outputs.shape[1:] == (1,):
            targets = targets[:, None]
        return tf.cast(tf.reduce_mean(function(targets, outputs)), outputs.dtype)

    def one_hot(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return plain(tf.one_hot(targets, outputs.shape[-1]), outputs)

    # One more sample than outputs, so that labels cannot broadcast against them by chance.
    shape = (sum(description.output_shape) + 1, *description.output_shape)
    targets = setup.probe()[1][[0] * shape[0]]
    arguments = tf.constant(targets), tf.fill(shape, tf.constant(0.5, setup.config.dtype))
    with first_use("loss.tf", setup.config.precision, "It is called as loss(y_true, y_pred)."):
        try:
            plain(*arguments)
        except (ValueError, tf.errors.InvalidArgumentError):
            if not setup.data.classes:
                raise
            one_hot(*arguments)
            return one_hot
    return plain


def _load(path: str, precision: str) -> keras.Model:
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
