"""Train a small CNN on MNIST with Keras."""

import argparse
from pathlib import Path

import keras
import numpy as np

SAMPLE = Path(__file__).resolve().parents[2] / "shared/data/sample/mnist_sample.npz"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=SAMPLE)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()

keras.utils.set_random_seed(42)
with np.load(args.data) as data:
    x_train, y_train = data["x_train"][..., None].astype("float32") / 255, data["y_train"]
    x_test, y_test = data["x_test"][..., None].astype("float32") / 255, data["y_test"]

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dropout(0.25),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile(
    keras.optimizers.SGD(args.lr), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
model.fit(
    x_train,
    y_train,
    batch_size=args.batch_size,
    epochs=args.epochs,
    validation_data=(x_test, y_test),
    callbacks=[
        keras.callbacks.LearningRateScheduler(lambda epoch: args.lr * 0.7**epoch),
        keras.callbacks.ModelCheckpoint("mnist.keras"),
    ],
    verbose=2,
)
