"""Keras factories for test_keras_fit.py. It imports nothing of twinrun.

As a script it trains them with plain `fit`. Its argument is a folder with `cases.json` and the
samples in their order; it adds each case's final weights there.
"""

import json
import sys
from functools import partial
from pathlib import Path

import keras
import numpy as np
from keras import constraints, layers, optimizers, regularizers

RATE = 0.05

adam = partial(optimizers.Adam, RATE)
amsgrad = partial(adam, amsgrad=True, beta_2=0.6)
adamw = partial(optimizers.AdamW, RATE, weight_decay=0.1)
sgd = partial(optimizers.SGD, RATE, momentum=0.9)
rmsprop = partial(optimizers.RMSprop, RATE, momentum=0.5)
adadelta = partial(optimizers.Adadelta, 1.0)
adagrad = partial(optimizers.Adagrad, RATE)
adamax = partial(optimizers.Adamax, RATE)
nadam = partial(optimizers.Nadam, RATE)
lion = partial(optimizers.Lion, RATE)
lamb = partial(optimizers.Lamb, RATE)
ftrl = partial(optimizers.Ftrl, RATE)
adafactor = partial(optimizers.Adafactor, RATE)
muon = partial(optimizers.Muon, RATE)
clipnorm = partial(sgd, clipnorm=0.01)
global_clipnorm = partial(sgd, global_clipnorm=0.01)
clipvalue = partial(sgd, clipvalue=0.001)
loss_scale_factor = partial(sgd, loss_scale_factor=128.0)
accumulation = partial(adam, gradient_accumulation_steps=2)
ema = partial(sgd, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2)


def schedule():
    return optimizers.SGD(optimizers.schedules.CosineDecay(0.5, decay_steps=5))


def loss_scale_optimizer():
    return optimizers.LossScaleOptimizer(adam(), dynamic_growth_steps=2)


def loss():
    return keras.losses.SparseCategoricalCrossentropy()


def _classifier(inputs, features):
    """Every weight is drawn here, so both sides start alike and no two tensors are equal."""
    model = keras.Model(inputs, layers.Dense(3, activation="softmax")(features))
    draw = np.random.default_rng(0)
    for weight in model.weights:
        centre = 1 if weight.name in ("gamma", "moving_variance") else 0
        weight.assign(centre + draw.uniform(-0.5, 0.5, weight.shape))
    return model


def embedding():
    tokens = keras.Input((6,), dtype="int32")
    return _classifier(tokens, layers.Flatten()(layers.Embedding(10, 3)(tokens)))


def vectors():
    inputs = keras.Input((6,))
    return _classifier(inputs, layers.Dense(4, activation="tanh")(inputs))


class Scale(keras.Layer):
    """A trained weight of no layer that twinrun knows."""

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], name="scale")

    def call(self, inputs):
        return inputs * self.scale


def convolutional():
    images = keras.Input((8, 8, 2))
    stack = [
        layers.Conv2D(4, 3, padding="same", kernel_regularizer=regularizers.L2(0.01)),
        layers.BatchNormalization(momentum=0.8),
        layers.Conv2D(4, 2, groups=2, activation="tanh"),
        layers.Conv2D(4, 2, dilation_rate=2, trainable=False),
        layers.BatchNormalization(trainable=False),
        layers.DepthwiseConv2D(2, depth_multiplier=2),
        layers.GroupNormalization(2),
        layers.SeparableConv2D(3, 2, activation="tanh"),
        layers.Conv2DTranspose(2, 2, strides=2, kernel_constraint=constraints.MaxNorm(0.5)),
        layers.Reshape((12, 6)),
        layers.Conv1D(3, 3, padding="causal", bias_regularizer=regularizers.L1(0.01)),
        layers.DepthwiseConv1D(2),
        layers.SeparableConv1D(2, 2),
        layers.Flatten(),
        layers.Dense(5, activation="tanh", activity_regularizer=regularizers.L2(0.01)),
        Scale(),
    ]
    features = images
    for layer in stack:
        features = layer(features)
    return _classifier(images, features)


def recurrent():
    tokens = keras.Input((6,), dtype="int32")
    steps = layers.Embedding(10, 4, mask_zero=True)(tokens)
    steps = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(steps)
    steps = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(steps, steps))
    return _classifier(tokens, layers.GRU(3)(steps))


def fit(samples, model, optimizer, batch_size):
    made = globals()[model]()
    made.compile(globals()[optimizer](), loss())
    made.fit(samples["x"], samples["y"], batch_size=batch_size, shuffle=False, verbose=0)
    return {f"{index} {each.name}": each.numpy() for index, each in enumerate(made.weights)}


if __name__ == "__main__":
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    folder = Path(sys.argv[1])
    for model, optimizer, batch_size in json.loads((folder / "cases.json").read_text()):
        weights = fit(np.load(folder / f"{model}.npz"), model, optimizer, batch_size)
        np.savez(folder / f"{model}-{optimizer}.npz", **weights)
