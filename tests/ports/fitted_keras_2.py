"""Keras 2 models, which as a script trains with plain `fit`: `fitted_keras_2.py FOLDER`."""

import json
import sys
from pathlib import Path

import numpy as np
import tf_keras as keras
from tf_keras import layers, optimizers
from tf_keras.optimizers import legacy

OPTIMIZERS = {
    "adam": lambda: optimizers.Adam(optimizers.schedules.ExponentialDecay(0.0625, 1, 0.5)),
    "sgd": lambda: optimizers.SGD(0.1, momentum=0.9),
    "ema": lambda: optimizers.RMSprop(
        0.01, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2, clipnorm=0.1
    ),
    # Legacy settings are float32 variables, so these are exact in float32.
    "legacy_adam": lambda: legacy.Adam(0.0625, 0.875, 0.96875, clipvalue=0.01),
    "legacy_decay": lambda: legacy.SGD(0.125, momentum=0.5, nesterov=True, decay=1.0),
    "legacy_rmsprop": lambda: legacy.RMSprop(0.0625, rho=0.875, global_clipnorm=0.1),
    "legacy_nadam": lambda: legacy.Nadam(0.0625, 0.875, 0.96875),
}
MODELS = {
    "embedding": lambda: [keras.Input((6,)), layers.Embedding(10, 3), layers.Flatten()],
    "vectors": lambda: [
        keras.Input((6,)),
        layers.Dense(4, kernel_constraint="unit_norm", activity_regularizer="l2"),
        layers.Dense(4, trainable=False),
    ],
    "convolutional": lambda: [
        keras.Input((4, 4, 2)),
        layers.Conv2DTranspose(2, 2, use_bias=False),
        layers.BatchNormalization(momentum=0.5),
        layers.MaxPooling2D(4),
        layers.Flatten(),
    ],
    "masked": lambda: [
        keras.Input((6,)),
        layers.Embedding(10, 3, mask_zero=True),
        layers.GRU(3, return_sequences=True),
    ],
}


def build(model, optimizer):
    built = keras.Sequential([*MODELS[model](), layers.Dense(3, activation="softmax")])
    draw = np.random.default_rng(0)
    built.set_weights([draw.uniform(0.1, 0.9, each.shape) for each in built.get_weights()])
    built.compile(OPTIMIZERS[optimizer](), "sparse_categorical_crossentropy")
    built.layers[-1].trainable = False  # Too late: `fit` trains it.
    return built


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, optimizer, precision, batch_size in json.loads((folder / "cases.json").read_text()):
        keras.backend.set_floatx(precision)
        model = build(name, optimizer)
        with np.load(folder / f"{name}-ordered.npz") as data:
            history = model.fit(**data, batch_size=batch_size, shuffle=False, verbose=0)
        np.savez(folder / f"{name}-{optimizer}.npz", *model.get_weights())
        np.save(folder / f"{name}-{optimizer}.npy", history.history["loss"][0])
