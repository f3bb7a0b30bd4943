"""Writes sequences.npz. A sequence's class is which of the tokens 0 to 3 comes last in it."""

import numpy as np

draw = np.random.default_rng(0)
tokens = draw.integers(0, 30, (2500, 20))
tokens[:, 0] %= 4
labels = np.array([row[row < 4][-1] for row in tokens])
train, test = slice(2000), slice(2000, None)
np.savez(
    "sequences.npz",
    x_train=tokens[train],
    y_train=labels[train],
    x_test=tokens[test],
    y_test=labels[test],
)
