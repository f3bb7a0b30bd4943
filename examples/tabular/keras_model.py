"""A regression on a table: the original."""

import keras
from keras import layers


def build() -> keras.Model:
    def hidden() -> keras.Layer:
        return layers.Dense(64, activation="silu", kernel_regularizer=keras.regularizers.L2(1e-3))

    return keras.Sequential([keras.Input((8,)), hidden(), hidden(), layers.Dense(1)])


def optimizer() -> keras.Optimizer:
    return keras.optimizers.SGD(0.005, momentum=0.9)


def loss() -> keras.Loss:
    return keras.losses.Huber()
