"""Keras models with a `compute_loss` or a `train_step` of their own."""

import keras
import tensorflow as tf
from keras import layers, ops
from keras_models import WIDTH, compiled


class ConfidencePenalty(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + 0.1 * ops.mean(y_pred**2)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred) + 0.1 * ops.mean(y_pred**2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return self.compute_metrics(x, y, y_pred)


class ShrinksItsWeights(OwnStep):
    def train_step(self, data):
        logs = super().train_step(data)
        self.layers[0].kernel.assign(self.layers[0].kernel * 0.999)
        return logs


class Anneals(OwnStep):
    def train_step(self, data):
        x, y = data
        return super().train_step((x * ops.cast(self.optimizer.iterations < 1000, x.dtype), y))


def overriding(kind):
    stacked = layers.Dense(WIDTH, "tanh"), layers.Dropout(0.2), layers.Dense(3)
    return compiled(kind([keras.Input((6,)), *stacked]), metrics=["accuracy"])


def by_compute_loss():
    return overriding(ConfidencePenalty)


def by_train_step():
    return overriding(OwnStep)


def shrinking():
    return overriding(ShrinksItsWeights)


def annealing():
    return overriding(Anneals)


class SetsItsRate(OwnStep):
    def train_step(self, data):
        self.optimizer.learning_rate = 0.01
        return super().train_step(data)


class WarmsUp(ConfidencePenalty):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        late = ops.cast(self.optimizer.iterations > 1000, y_pred.dtype)
        return super().compute_loss(x, y, y_pred) + late * ops.mean(y_pred)


def setting_its_rate():
    return overriding(SetsItsRate)


def warming_up():
    return overriding(WarmsUp)
