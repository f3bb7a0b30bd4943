"""Builds what a config asks for: the Keras model, from a factory or a file, and its loss."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.objective import Loss, gives_probabilities
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description
from twinrun.shared.model.factories import first_use, is_saved_model
from twinrun.shared.model.recipe import LossSpec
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


def specified_loss(loss_spec: LossSpec, description: Description) -> Loss:
    from_logits = not gives_probabilities(description)
    options = {"from_logits": from_logits, "label_smoothing": loss_spec.label_smoothing}

    def loss(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if loss_spec.name == "cross_entropy":
            labels = tf.one_hot(targets, outputs.shape[-1], dtype=outputs.dtype)
            return tf.reduce_mean(keras.losses.categorical_crossentropy(labels, outputs, **options))
        targets = tf.reshape(tf.cast(targets, outputs.dtype), tf.shape(outputs))
        if loss_spec.name == "binary_cross_entropy":
            return tf.reduce_mean(keras.losses.binary_crossentropy(targets, outputs, **options))
        distance = tf.square if loss_spec.name == "squared_error" else tf.abs
        return tf.reduce_mean(distance(outputs - targets))

    return loss


def user_loss(spec: ReplicaSpec, loss: Loss, description: Description, weight: float = 1) -> Loss:
    """Adapts a user's loss. It gets class numbers, or one-hot labels if it refuses those."""
    # `fit` wraps a plain function too, which matches ranks and applies masks.
    function = loss if isinstance(loss, keras.Loss) else compat.LossFunctionWrapper(loss)

    def plain(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return weight * tf.cast(tf.reduce_sum(function(targets, outputs)), outputs.dtype)

    def one_hot(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return plain(tf.one_hot(targets, outputs.shape[-1]), outputs)

    # One more sample than outputs, so that labels cannot broadcast against them by chance.
    shape = (sum(description.output_shape) + 1, *description.output_shape)
    targets = spec.probe()[1][[0] * shape[0]]
    arguments = tf.constant(targets), tf.fill(shape, tf.constant(0.5, spec.config.dtype))
    hint = "It is called as loss(y_true, y_pred)."
    with first_use("The Keras loss", spec.config.precision, hint):
        try:
            plain(*arguments)
        except (ValueError, tf.errors.InvalidArgumentError):
            if not spec.data.classes:
                raise
            one_hot(*arguments)
            return one_hot
    return plain
