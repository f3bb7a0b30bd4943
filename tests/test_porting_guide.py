"""The defaults that docs/porting.md quotes, read from the frameworks themselves."""

import subprocess
import sys

import pytest

KERAS = """
import keras, numpy as np, tensorflow as tf
from keras import layers, optimizers as o

norm, adadelta = layers.BatchNormalization(), o.Adadelta()
assert (norm.epsilon, norm.momentum, layers.LayerNormalization().epsilon) == (1e-3, 0.99, 1e-3)
assert (o.Adam().epsilon, o.RMSprop().rho) == (1e-7, 0.9)
assert np.isclose(adadelta.learning_rate.numpy(), 0.001)
assert (adadelta.rho, adadelta.epsilon) == (0.95, 1e-7)
dense = layers.Dense(100)
dense.build((1, 500))
assert 0.0999 < np.abs(dense.kernel).max() <= 0.1 and not np.any(dense.bias)
assert tf.config.experimental.tensor_float_32_execution_enabled()
"""
PYTORCH = """
import torch
from torch import nn, optim
from torch_impl.layers import Flatten

norm, dense = nn.BatchNorm2d(1), nn.Linear(400, 500)
assert (norm.eps, norm.momentum, nn.LayerNorm(1).eps) == (1e-5, 0.1, 1e-5)
kinds = optim.Adam, optim.Adadelta, optim.RMSprop
adam, adadelta, rmsprop = (kind(dense.parameters()).defaults for kind in kinds)
assert (adam["eps"], rmsprop["alpha"]) == (1e-8, 0.99)
assert (adadelta["lr"], adadelta["rho"], adadelta["eps"]) == (1.0, 0.9, 1e-6)
assert optim.AdamW(dense.parameters()).defaults["decoupled_weight_decay"]
assert all(0.045 < each.abs().max() <= 0.05 for each in dense.parameters())
assert torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
assert Flatten()(torch.arange(4).reshape(1, 2, 1, 2)).tolist() == [[0, 2, 1, 3]]
"""


@pytest.mark.parametrize("claims", [KERAS, PYTORCH], ids=["keras", "pytorch"])
def test_the_defaults(claims):
    ended = subprocess.run([sys.executable, "-c", claims], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
