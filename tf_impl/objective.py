"""What a pass over a batch computes, as code to be traced."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from shared.description import Description
from shared.interfaces import Setup
from tf_impl.building import build_loss, gives_probabilities
from tf_impl.watching import Watch, applying


class Fed(NamedTuple):
    """The batch of one backward pass."""

    inputs: tf.Tensor
    targets: tf.Tensor
    masks: Sequence[tf.Tensor]
    share: tf.Tensor


class Objective:
    def __init__(
        self,
        setup: Setup,
        model: keras.Model,
        description: Description,
        trained: list[keras.Variable],
    ) -> None:
        self._setup, self._model, self._description = setup, model, description
        self._trained = [variable.value for variable in trained]
        self._loss, self._dtype = build_loss(setup, description), setup.config.dtype

    def add_pass(self, fed: Fed, so_far: list[tf.Tensor]) -> list[tf.Tensor]:
        """The gradients, and last the loss, penalty and correct answers, added to `so_far`."""
        share = tf.cast(fed.share, self._dtype)
        with tf.GradientTape() as tape:
            outputs = self._widened(self.watch(fed.masks)(fed.inputs, training=True))
            loss, penalty = share * self._loss(fed.targets, outputs), share * self._penalty()
            total = loss + penalty
        correct = tf.sign(share) * self._correct(fed.targets, outputs)
        found = [*self._gradients(tape, total), tf.stack([loss, penalty, correct])]
        return [a + b for a, b in zip(so_far, found, strict=True)] if so_far else found

    def watched_pass(
        self, watch: Watch, fed: Fed, gradients: bool
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            outputs = watch(fed.inputs, training=True)
            loss = self._loss(fed.targets, outputs)
            total = loss + self._penalty()
        return outputs, loss, self._gradients(tape, total) if gradients else []

    def evaluation(self, inputs: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self._widened(self._model(inputs, training=False))
        return self._loss(targets, outputs) + self._penalty(), self._correct(targets, outputs)

    def watch(self, masks: Sequence[tf.Tensor]) -> Watch:
        return Watch(self._model, applying(list(masks)) if masks else None, self._setup.checking)

    def _widened(self, outputs: tf.Tensor) -> tf.Tensor:
        """A cast would lose the logits that Keras keeps on a softmax's output."""
        if outputs.dtype != tf.bfloat16:
            return outputs
        wide = tf.cast(outputs, self._dtype)
        if hasattr(outputs, "_keras_logits"):
            wide._keras_logits = tf.cast(outputs._keras_logits, self._dtype)
        return wide

    def _gradients(self, tape: tf.GradientTape, total: tf.Tensor) -> list[tf.Tensor]:
        found = tape.gradient(total, self._trained, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in found]

    def _penalty(self) -> tf.Tensor:
        terms = [tf.cast(tf.reduce_sum(term), self._dtype) for term in self._model.losses]
        return tf.add_n(terms) if terms else tf.zeros((), self._dtype)

    def _correct(self, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if not self._setup.data.classes:
            return tf.zeros((), outputs.dtype)
        if self._description.output_shape in ((), (1,)):
            threshold = 0.5 if gives_probabilities(self._description) else 0.0
            answers = tf.cast(tf.reshape(outputs, [-1]) > threshold, tf.int64)
        else:
            answers = tf.argmax(outputs, axis=-1)
        return tf.reduce_sum(tf.cast(answers == targets, outputs.dtype))
