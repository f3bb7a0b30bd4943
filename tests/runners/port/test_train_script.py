"""A port's `train.py` under each launcher, in processes that cannot import twinrun or Keras."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
LAUNCHERS = {
    "alone": [sys.executable],
    "torchrun": [BIN / "torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone"],
    "horovodrun": [BIN / "horovodrun", "--gloo", "-np", "2", sys.executable],
}
WITHOUT = "twinrun", "runners", "torch_impl", "tf_impl"
TOKENS = """
import keras
def build():
    layers = keras.layers.Embedding(20, 8), keras.layers.Flatten(), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((12,), dtype="int32"), *layers])
    model.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy(True))
    return model
"""


@pytest.fixture(scope="module")
def folder(warm, tmp_path_factory):
    out = tmp_path_factory.mktemp("ported")
    assert warm.command("port", "experiment=quickstart", "train.batch_size=32", f"out={out}") == 0
    return out


def train(folder, launcher, tmp_path, *arguments):
    for name in WITHOUT:
        (tmp_path / f"{name}.py").write_text("raise ImportError('A port stands alone.')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*LAUNCHERS[launcher], folder / "train.py", *arguments]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "trained.pt").is_file()
    return done.stdout


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_ported_cnn_learns_digits(folder, launcher, tmp_path):
    (accuracy,) = re.findall(r"accuracy ([\d.]+)", train(folder, launcher, tmp_path, "--epochs=1"))
    assert float(accuracy) > 0.85


@pytest.mark.parametrize("launcher", ["torchrun", "horovodrun"])
def test_workers_train_a_sparse_table(port, launcher, tmp_path, datasets):
    (tmp_path / "old.py").write_text(TOKENS)
    result = port(f"model.tf={tmp_path / 'old.py'}:build", datasets["tokens"])
    assert "sparse=True" in result["source"]
    losses = re.findall(r"loss ([\d.]+)", train(result["folder"], launcher, tmp_path, "--epochs=2"))
    assert len(set(losses)) == 2
