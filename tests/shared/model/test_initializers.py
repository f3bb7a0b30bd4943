import math

import numpy as np
import pytest

from twinrun.shared.model.description import Layer
from twinrun.shared.model.initializers import gross_difference, spreads

LAYERS = {
    "square": ("dense", (64, 64), None),
    "very wide": ("dense", (2, 8192), None),
    "one input": ("dense", (1, 4096), None),
    "very narrow": ("dense", (8192, 1), None),
    "tiny": ("dense", (2, 2), None),
    "one weight": ("dense", (1, 1), None),
    "convolution": ("conv", (3, 3, 1, 1024), None),
    "depthwise": ("conv", (5, 5, 1, 960), None),
    "lstm on one feature": ("lstm", (1, 128), 32),
    "lstm on many features": ("lstm", (8192, 8), 2),
    "gru on one feature": ("gru", (1, 96), 32),
    "gru on many features": ("gru", (8192, 6), 2),
}


def difference(layer, role, reference, candidate):
    return gross_difference(layer, role, *spreads({"a": reference, "b": candidate}).values())


def keras_defaults(name, draw):
    kind, shape, units = LAYERS[name]
    # Keras keeps a depthwise kernel as H, W, channels, 1, which has the same two fans.
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    weights = {"kernel": draw.uniform(-limit, limit, shape), "bias": np.zeros(shape[-1])}
    if units:
        weights["recurrent_kernel"] = np.linalg.qr(draw.normal(size=(shape[-1], units)))[0].T
    if kind == "lstm":
        weights["bias"][units : 2 * units] = 1
    return weights


def pytorch_defaults(name, shapes, draw):
    kind, shape, units = LAYERS[name]
    limit = 1 / math.sqrt(units or math.prod(shape[:-1]))
    weights = {role: draw.uniform(-limit, limit, each) for role, each in shapes.items()}
    if kind == "lstm":
        weights["bias"] += draw.uniform(-limit, limit, shape[-1])
    return weights


@pytest.mark.parametrize("name", LAYERS)
def test_the_two_frameworks_defaults_are_never_gross(name):
    for draw in map(np.random.default_rng, range(20)):
        reference = keras_defaults(name, draw)
        shapes = {role: each.shape for role, each in reference.items()}
        layer = Layer(own_name=name, kind=LAYERS[name][0], shapes=shapes)
        for role, candidate in pytorch_defaults(name, shapes, draw).items():
            assert difference(layer, role, reference[role], candidate) is None, role


NOISE = np.random.default_rng(0).normal(size=(64, 64))
GLOROT, ZEROS, ONES = NOISE / 8, np.zeros(64), np.ones(64)
DENSE = Layer(own_name="dense", kind="dense", shapes={"kernel": (64, 64), "bias": (64,)})
NORM = Layer(own_name="norm", kind="batch_norm", shapes={"gamma": (64,), "beta": (64,)})
TABLE = Layer(own_name="table", kind="embedding", shapes={"embeddings": (64, 64)})
OTHER_SCALE = "a scale over 10 times the other"
CASES = {
    "He for Glorot": (DENSE, "kernel", GLOROT, GLOROT * 2**0.5, None),
    "nine times": (DENSE, "kernel", GLOROT, GLOROT * 9, None),
    "eleven times": (DENSE, "kernel", GLOROT, GLOROT * 11, OTHER_SCALE),
    "an eleventh": (DENSE, "kernel", GLOROT, GLOROT / 11, OTHER_SCALE),
    "zero kernel": (DENSE, "kernel", GLOROT, GLOROT * 0, "a constant on one side only"),
    "constant kernel": (DENSE, "kernel", GLOROT, GLOROT * 0 + 0.1, "a constant on one side only"),
    "both kernels zero": (DENSE, "kernel", GLOROT * 0, GLOROT * 0, None),
    "off centre": (DENSE, "kernel", GLOROT, GLOROT + 0.5, "another mean"),
    "a prior in the bias": (DENSE, "bias", ONES * -4, ZEROS, "another constant"),
    "a prior against a default": (DENSE, "bias", ONES * -4, GLOROT[0] / 2, OTHER_SCALE),
    "zero gamma": (NORM, "gamma", ZEROS, ONES, "another constant"),
    "the same gamma": (NORM, "gamma", ONES * 0.1, (ONES * 0.1).astype(np.float32), None),
    "default tables": (TABLE, "embeddings", NOISE * 0.029, NOISE, OTHER_SCALE),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_gross_is_so_either_way(name):
    layer, role, one, other, expected = CASES[name]
    assert difference(layer, role, one, other) == expected
    assert difference(layer, role, other, one) == expected
