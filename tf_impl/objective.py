"""What a pass over a batch computes, as code to be traced."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_impl import gradients as sparse
from tf_impl.building import Loss, gives_probabilities
from tf_impl.inspect.hooks import Watch, applying
from tf_impl.updater import Updater
from twinrun.shared.model.description import Description
from twinrun.shared.train.replica import ReplicaSpec


class DeviceBatch(NamedTuple):
    """The batch of one backward pass."""

    inputs: tf.Tensor
    targets: tf.Tensor
    masks: Sequence[tf.Tensor]
    share: tf.Tensor


class Objective:
    def __init__(
        self,
        spec: ReplicaSpec,
        model: keras.Model,
        description: Description,
        loss: Loss,
        updater: Updater,
    ) -> None:
        self._spec, self._model, self._description = spec, model, description
        self._trained = {name: variable.value for name, variable in updater.trained.items()}
        self._unconnected = updater.unconnected
        self._loss, self._dtype = loss, spec.config.dtype

    def add_pass(self, fed: DeviceBatch, so_far: list[tf.Tensor]) -> list[tf.Tensor]:
        """The gradients, and last the loss, penalty and correct answers, added to `so_far`."""
        share = tf.cast(fed.share, self._dtype)
        with tf.GradientTape() as tape:
            outputs = self._widened(self.watch(fed.masks)(fed.inputs, training=True))
            loss, penalty = share * self._loss(fed.targets, outputs), share * self._penalty()
            total = loss + penalty
        correct = tf.sign(share) * self._correct(fed.targets, outputs)
        found = [*self._gradients(tape, total), tf.stack([loss, penalty, correct])]
        return list(map(sparse.added, so_far, found)) if so_far else found

    def watched_pass(
        self, watch: Watch, fed: DeviceBatch, gradients: bool
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            outputs = watch(fed.inputs, training=True)
            loss = self._loss(fed.targets, outputs)
            total = loss + self._penalty()
        return outputs, loss, self._gradients(tape, total) if gradients else []

    def evaluation(self, inputs: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
        """Gives the fields of `EvalMetrics`."""
        outputs = self._widened(self._model(inputs, training=False))
        errors = (
            0.0
            if self._spec.data.classes
            else tf.reshape(targets, outputs.shape) - tf.cast(outputs, targets.dtype)
        )
        figures = self._loss(targets, outputs), self._penalty(), self._correct(targets, outputs)
        return [*figures, tf.reduce_mean(tf.square(errors))]

    def loss_of(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return self._loss(targets, tf.reshape(outputs, [-1, *self._description.output_shape]))

    def with_all_dropout(self, inputs: tf.Tensor, masks: list[tf.Tensor]) -> tf.Tensor:
        return Watch(self._model, applying(masks), fused_off=False)(inputs, training=True)

    def watch(self, masks: Sequence[tf.Tensor]) -> Watch:
        return Watch(
            self._model, applying(list(masks)) if masks else None, self._spec.disable_fused_dropout
        )

    def _widened(self, outputs: tf.Tensor) -> tf.Tensor:
        """A cast would lose the logits that Keras keeps on a softmax's output."""
        if outputs.dtype != tf.bfloat16:
            return outputs
        wide = tf.cast(outputs, self._dtype)
        if hasattr(outputs, "_keras_logits"):
            wide._keras_logits = tf.cast(outputs._keras_logits, self._dtype)
        return wide

    def _gradients(self, tape: tf.GradientTape, total: tf.Tensor) -> list[sparse.Gradient]:
        found = tape.gradient(total, self._trained)
        self._unconnected.update(name for name in found if found[name] is None)
        return [
            tf.zeros_like(v) if found[n] is None else found[n] for n, v in self._trained.items()
        ]

    def _penalty(self) -> tf.Tensor:
        terms = [tf.cast(tf.reduce_sum(term), self._dtype) for term in self._model.losses]
        return tf.add_n(terms) if terms else tf.zeros((), self._dtype)

    def _correct(self, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if not self._spec.data.classes:
            return tf.zeros((), outputs.dtype)
        if self._description.output_shape in ((), (1,)):
            threshold = 0.5 if gives_probabilities(self._description) else 0.0
            answers = tf.cast(tf.reshape(outputs, [-1]) > threshold, tf.int64)
        else:
            answers = tf.argmax(outputs, axis=-1)
        return tf.reduce_sum(tf.cast(answers == targets, outputs.dtype))
