"""A Keras script for `twinrun port`. Its argument is the first learning rate."""

import sys

import keras
import numpy as np

rate = float(sys.argv[1])
x = np.random.default_rng(0).normal(size=(100, 4))
model = keras.Sequential([keras.layers.Dense(5, "tanh"), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(momentum=0.5), "binary_crossentropy")
callbacks = [
    keras.callbacks.LearningRateScheduler(lambda epoch: rate if epoch < 2 else rate / 10),
    keras.callbacks.EarlyStopping(),
]
model.fit(x, x[:, 0] > 0, batch_size=16, epochs=7, validation_split=0.1, callbacks=callbacks)
sys.exit("port stops at fit")
