"""Plain Keras `fit` for test_exact_optimizers.py. It imports nothing of twinrun.

Its argument is a folder with `cases.json` and `given.npz`; it adds the final weights there.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers


class Twin(keras.Model):
    """`table` is used as `use` says. The two tables' outputs are added, as positions are."""

    def __init__(self, given, use, l2):
        super().__init__()
        penalty = keras.regularizers.L2(l2) if l2 else None
        self.use = use
        self.table = layers.Embedding(*given["table"].shape, embeddings_regularizer=penalty)
        self.other = layers.Embedding(*given["other"].shape)
        self.head = layers.Dense(1, use_bias=False)
        self.table.build()
        self.other.build()
        self.head.build(given["head"].shape[::-1])
        self.named = {
            "table": self.table.embeddings,
            "other": self.other.embeddings,
            "head": self.head.kernel,
        }
        for name, variable in self.named.items():
            variable.assign(given[name])
        self.built = True

    def call(self, tokens):
        if self.use == "dense":
            one_hot = keras.ops.one_hot(tokens, self.table.input_dim, dtype="float64")
            vectors = one_hot @ self.table.embeddings + one_hot @ self.other.embeddings
        else:
            vectors = self.table(tokens) + self.other(tokens)
        if self.use == "twice":
            vectors = vectors * self.table(tokens // 2)
        if self.use == "tied":
            vectors = vectors @ keras.ops.transpose(self.table.embeddings) @ self.table.embeddings
        flat = keras.ops.reshape(vectors, (-1, self.head.kernel.shape[0]))
        return self.head(keras.ops.tanh(flat))


def fit(given, kind, options, use="once", l2=0.0):
    model = Twin(given, use, l2)
    model.compile(getattr(keras.optimizers, kind)(**options), "mse")
    samples = tf.data.Dataset.from_tensor_slices((given["x"], given["y"]))
    model.fit(samples.batch(given["batch_size"], drop_remainder=True), shuffle=False, verbose=0)
    return {name: variable.numpy() for name, variable in model.named.items()}


if __name__ == "__main__":
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    folder = Path(sys.argv[1])
    given = dict(np.load(folder / "given.npz"))
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        np.savez(folder / f"{name}.npz", **fit(given, **case))
