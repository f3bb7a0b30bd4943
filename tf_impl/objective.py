"""The loss, gradients and metrics of a batch, as graph code for `tf.function`."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.input_pipeline import DeviceBatch
from tf_impl.inspect import sampling
from tf_impl.inspect.describe import output_tensors
from tf_impl.inspect.hooks import Hooks
from tf_impl.passes import StockPass
from tf_impl.updater import Gradient, Updater
from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.description import Description
from twinrun.shared.model.losses import classifies, regresses
from twinrun.shared.train.replica import ReplicaSpec


@dataclass(eq=False, repr=False)  # `tf.function` hashes and logs the owner of a method.
class Objective:
    """A model with its loss: computes training passes and evaluation metrics."""

    spec: ReplicaSpec
    passes: StockPass
    description: Description
    updater: Updater

    def accumulate(self, batch: DeviceBatch, accumulated: list[Gradient]) -> list[Gradient]:
        """Adds a backward pass to `accumulated`: the gradients, then `[loss, penalty, correct]`."""
        share = tf.cast(batch.share, self.spec.config.dtype)
        loss_share = tf.cast(batch.loss_share, self.spec.config.dtype)
        examples = self.spec.data.train.nested(batch.arrays)
        sampler = sampling.shared(batch.masks, training=True)
        hooks = Hooks(self.passes.model, sampler, self.spec.disable_fused_dropout)
        with hooks.active(), compat.unscaled_losses():
            found = self.passes.run(examples, training=True, share=share, loss_share=loss_share)
        correct = tf.sign(loss_share) * self._count_correct(examples, found.outputs)
        gradients = self.updater.gradients(found.tape, found.total)
        results = [*gradients, tf.stack([found.loss, found.penalty, correct])]
        return list(map(_add, accumulated, results)) if accumulated else results

    def evaluate(self, examples: Examples, noise: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the fields of `EvalMetrics`."""
        with Hooks(self.passes.model, sampling.shared(noise, training=False)).active():
            found = self.passes.run(examples, training=False)
        errors = 0.0
        if regresses(self.description.outputs, self.spec.data):
            output = output_tensors(found.outputs, self.description)["output"]
            errors = tf.reshape(examples.targets, output.shape) - tf.cast(output, found.loss.dtype)
        correct = self._count_correct(examples, found.outputs)
        return [found.loss, found.penalty, correct, tf.reduce_mean(tf.square(errors))]

    def _count_correct(self, examples: Examples, outputs: Any) -> tf.Tensor:
        if not classifies(self.description.outputs, self.spec.data):
            return tf.zeros((), keras.backend.floatx())
        (targets,) = members(examples.targets)
        output = output_tensors(outputs, self.description)["output"]
        probabilities = self.description.output.ends_in("softmax", "sigmoid")
        right = _classes(output, 0.5 if probabilities else 0.0) == _classes(targets, None)
        return tf.reduce_sum(tf.cast(right, keras.backend.floatx()))


def _classes(values: tf.Tensor, threshold: float | None) -> tf.Tensor:
    """Each sample's class: from a score for each class, or else from a lone score or label."""
    rows = tf.reshape(values, [-1, math.prod(values.shape[1:])])
    if rows.shape[1] > 1:
        return tf.argmax(rows, axis=1)
    return tf.cast(rows[:, 0] if threshold is None else rows[:, 0] > threshold, tf.int64)


def _add(a: Gradient, b: Gradient) -> Gradient:
    if not isinstance(a, tf.IndexedSlices):
        return a + b
    values = tf.concat([a.values, b.values], 0)
    return tf.IndexedSlices(values, tf.concat([a.indices, b.indices], 0), a.dense_shape)
