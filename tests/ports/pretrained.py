"""Stands for a file of weights that both a Keras model and its port can load."""

import numpy as np


def values(*shape):
    return np.random.default_rng(shape).normal(scale=0.3, size=shape).astype(np.float32)


TABLE = values(20, 4)
MEAN, VARIANCE = values(8), 1 + values(1, 8)[0] ** 2
CONVOLUTION, HEAD = (values(2, 2, 3, 2), values(2)), (values(40, 3), values(3))
