"""The Keras model that a config asks for, and the losses that it may be trained with."""

from pathlib import Path

import keras
import tensorflow as tf

from tf_impl import compat, saved_models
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
        model = saved_models.load(config.model.tf, config.dtype)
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


def configs_loss(loss_spec: LossSpec, description: Description) -> Loss:
    name = loss_spec.name
    options = {
        "from_logits": not gives_probabilities(description),
        "label_smoothing": loss_spec.label_smoothing,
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


def users_loss(
    spec: ReplicaSpec, function: Loss, description: Description, weight: float = 1
) -> Loss:
    """Labels go in as numbers, or one-hot if the loss takes nothing else."""
    if not isinstance(function, keras.Loss):  # `fit` wraps it too, to match ranks and apply masks.
        function = compat.LossFunctionWrapper(function)

    def plain(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return weight * tf.cast(tf.reduce_sum(function(targets, outputs)), outputs.dtype)

    def one_hot(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return plain(tf.one_hot(targets, outputs.shape[-1]), outputs)

    # One more sample than outputs, so that labels cannot broadcast against them by chance.
    shape = (sum(description.output_shape) + 1, *description.output_shape)
    targets = spec.probe()[1][[0] * shape[0]]
    arguments = tf.constant(targets), tf.fill(shape, tf.constant(0.5, spec.config.dtype))
    with first_use(
        "The Keras loss", spec.config.precision, "It is called as loss(y_true, y_pred)."
    ):
        try:
            plain(*arguments)
        except (ValueError, tf.errors.InvalidArgumentError):
            if not spec.data.classes:
                raise
            one_hot(*arguments)
            return one_hot
    return plain
