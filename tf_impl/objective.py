"""The loss, gradients and metrics of a batch, as graph code for `tf.function`."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.input_pipeline import DeviceBatch
from tf_impl.inspect.hooks import HookedModel, masked_dropout
from tf_impl.updater import Gradient, Updater
from twinrun.shared.model.description import Description
from twinrun.shared.train.replica import ReplicaSpec

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""A function from targets and outputs to a scalar."""


def gives_probabilities(description: Description) -> bool:
    return description.output.ends_in("softmax", "sigmoid")


def regularization(model: keras.Model) -> tf.Tensor:
    """The sum of the model's regularizers and `add_loss` terms, after a forward pass."""
    terms = [tf.cast(tf.reduce_sum(term), keras.config.floatx()) for term in model.losses]
    return tf.add_n(terms) if terms else tf.zeros((), keras.config.floatx())


@dataclass(eq=False, repr=False)  # `tf.function` hashes and logs the owner of a method.
class Objective:
    """A model with its loss: computes training passes and evaluation metrics."""

    spec: ReplicaSpec
    model: keras.Model
    description: Description
    loss: Loss
    updater: Updater

    def accumulate(self, batch: DeviceBatch, accumulated: list[Gradient]) -> list[Gradient]:
        """Adds a backward pass to `accumulated`: the gradients, then `[loss, penalty, correct]`."""
        share = tf.cast(batch.share, self.spec.config.dtype)
        dropout = masked_dropout(batch.masks)
        model = HookedModel(self.model, dropout, self.spec.disable_fused_dropout)
        with tf.GradientTape() as tape:
            outputs = self._full_precision(model(batch.inputs, training=True))
            loss = share * self.loss(batch.targets, outputs)
            penalty = share * regularization(self.model)
            total = loss + penalty
        correct = tf.sign(share) * self._count_correct(batch.targets, outputs)
        results = [*self.updater.gradients(tape, total), tf.stack([loss, penalty, correct])]
        return list(map(_add, accumulated, results)) if accumulated else results

    def evaluate(self, inputs: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
        """Returns the fields of `EvalMetrics`."""
        outputs = self._full_precision(self.model(inputs, training=False))
        errors = 0.0
        if not self.spec.data.classes:
            errors = tf.reshape(targets, outputs.shape) - tf.cast(outputs, targets.dtype)
        loss = self.loss(targets, outputs)
        correct = self._count_correct(targets, outputs)
        return [loss, regularization(self.model), correct, tf.reduce_mean(tf.square(errors))]

    def _full_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        half = outputs.dtype == tf.bfloat16
        return compat.cast_with_logits(outputs, self.spec.config.dtype) if half else outputs

    def _count_correct(self, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if not self.spec.data.classes:
            return tf.zeros((), outputs.dtype)
        if self.description.output_shape in ((), (1,)):
            threshold = 0.5 if gives_probabilities(self.description) else 0.0
            predictions = tf.cast(tf.reshape(outputs, [-1]) > threshold, tf.int64)
        else:
            predictions = tf.argmax(outputs, axis=-1)
        return tf.reduce_sum(tf.cast(predictions == targets, outputs.dtype))


def _add(a: Gradient, b: Gradient) -> Gradient:
    if not isinstance(a, tf.IndexedSlices):
        return a + b
    values = tf.concat([a.values, b.values], 0)
    return tf.IndexedSlices(values, tf.concat([a.indices, b.indices], 0), a.dense_shape)
