"""Train a small CNN on MNIST with Keras 2 and Horovod."""

import argparse
import os
import sys
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tf_keras as keras

sys.modules["keras"] = keras  # Horovod's callbacks import `keras`, and fail on Keras 3.

import horovod.tensorflow.keras as hvd  # noqa: E402

SAMPLE = Path(__file__).resolve().parents[2] / "shared/data/sample/mnist_sample.npz"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=SAMPLE)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=64, help="on each worker")
parser.add_argument("--lr", type=float, default=0.5, help="multiplied by the number of workers")
args = parser.parse_args()

hvd.init()
keras.utils.set_random_seed(42)

with np.load(args.data) as data:
    x_train, y_train = data["x_train"][..., None].astype("float32") / 255, data["y_train"]
    x_test, y_test = data["x_test"][..., None].astype("float32") / 255, data["y_test"]
# All workers shuffle alike, anew each epoch, and each takes its share.
train = tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(len(x_train), seed=42)
train = train.shard(hvd.size(), hvd.rank()).batch(args.batch_size)
test = tf.data.Dataset.from_tensor_slices((x_test, y_test))
test = test.shard(hvd.size(), hvd.rank()).batch(args.batch_size)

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
rate = args.lr * hvd.size()
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adadelta(rate))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    hvd.callbacks.MetricAverageCallback(),
    keras.callbacks.LearningRateScheduler(lambda epoch: rate * 0.7**epoch),
]
if hvd.rank() == 0:
    callbacks.append(keras.callbacks.ModelCheckpoint("mnist.weights.h5", save_weights_only=True))
model.fit(
    train,
    epochs=args.epochs,
    validation_data=test,
    callbacks=callbacks,
    verbose=2 if hvd.rank() == 0 else 0,
)
