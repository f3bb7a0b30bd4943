"""The Keras model, which takes levels of 0 to 255. Keras 2 under TF_USE_LEGACY_KERAS=1."""

import digits
from tensorflow import keras


def build(flip=False):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input(digits.SHAPE),
            *([layers.RandomFlip("horizontal")] if flip else []),
            layers.Rescaling(1 / 255),
            layers.Conv2D(4, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(digits.DROPOUT),
            layers.Dense(10),
        ]
    )


def loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def load(path):
    return [(x.astype("float32"), y) for x, y in digits.split(path)]
