"""Keras models that stand for trained ones, and models of which only the input spec is known."""

import keras
import numpy as np
from keras import layers, ops


def _trained(model):
    draw = np.random.default_rng(0)
    for each in model.weights:
        if each.name in ("bias", "beta", "gamma", "moving_mean", "moving_variance"):
            each.assign(draw.uniform(0.2, 0.9, each.shape))
    return model


def untrained(activation="relu"):
    return keras.Sequential(
        [
            keras.Input((8, 8, 2)),
            layers.Conv2D(3, 3, strides=2, padding="same"),
            layers.BatchNormalization(momentum=0.5),
            layers.Activation(activation),
            layers.Flatten(),
            layers.Dropout(0.5, noise_shape=(1, 48)),
            layers.Dense(4, activation="softmax"),
        ]
    )


def images():
    model = _trained(untrained())
    model.trainable = False
    return model


def saturated():
    model = images()
    model.layers[-1].bias.assign([100, 0, 0, 0])
    return model


def table():
    normalization = layers.Normalization()
    normalization.adapt(np.random.default_rng(0).normal([1, -2, 3], [2, 3, 0.5], (50, 3)))
    return _trained(keras.Sequential([keras.Input((3,)), normalization, layers.Dense(2)]))


class _Noise(layers.Layer):
    def call(self, x):
        return x + keras.random.normal(ops.shape(x), dtype=x.dtype)


def noisy_in_float32():
    dense = layers.Dense(2, dtype="float32")
    return _trained(keras.Sequential([keras.Input((3,)), dense, _Noise()]))


class _Tied(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(9, 4)

    def call(self, tokens):
        return ops.matmul(self.table(tokens), ops.transpose(self.table.embeddings))


def tied():
    model = keras.Sequential([keras.Input((None,)), _Tied()])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def several():
    inputs = {
        "words": keras.Input((6,), dtype="int32", name="words"),
        "pixels": keras.Input((4, 4, 1), dtype="uint8", name="pixels"),
    }
    words = layers.Flatten()(layers.Embedding(7, 2)(inputs["words"]))
    pixels = layers.Flatten()(layers.Rescaling(1 / 256)(inputs["pixels"]))
    both = layers.Concatenate()([words, pixels])
    outputs = [layers.Dense(3, activation="softmax")(both), layers.Dense(1)(both)]
    model = keras.Model(inputs, outputs)
    model.compile("sgd", ["categorical_crossentropy", "mse"])
    return model


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv = layers.Conv1D(2, 3)

    def call(self, inputs):
        return self.conv(inputs)
