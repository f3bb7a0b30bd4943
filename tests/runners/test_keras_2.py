"""Keras 2's files and factories, through the commands."""

import importlib.util
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from runners.launch import requirements
from tests.support import (
    PORTS,
    assert_same_losses,
    assert_same_weights,
    factory,
    needs,
    result_in,
)
from twinrun.shared.config.loading import load
from twinrun.shared.errors import InputError
from twinrun.shared.files import sha256_of
from twinrun.shared.train.run_folder import load_tensors

SAVE = """
import os, numpy as np, tensorflow as tf, tf_keras as keras
from tf_keras.src.layers.core.tf_op_layer import TFOpLambda
from for_keras_2 import convolutions, dense, recurrent

model = convolutions()
model.save("convolutions.h5")
model.save("convolutions")
recurrent().save("recurrent.h5")
model = dense()
model.save_weights("dense.h5")
np.save("kernel.npy", model.get_weights()[0])

class Custom(keras.layers.Layer):
    def call(self, x):
        return x

ran = os.path.abspath("ran")
touch = keras.layers.Lambda(lambda x, ran: (open(ran, "w"), x)[1], arguments={"ran": ran})
keras.Sequential([keras.Input((6,)), keras.Sequential([touch])]).save("lambda.h5")
keras.Sequential([*model.layers, Custom()]).save("custom")
name = keras.Input((), dtype="string")
keras.Model(name, TFOpLambda(tf.io.read_file)(name[0])).save("reads.h5")
os.remove(ran)
"""


@pytest.fixture(scope="module", autouse=True)
def _tf_keras():
    needs(importlib.util.find_spec("tf_keras"), "tf_keras")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras_2")
    shutil.copy(PORTS / "for_keras_2.py", folder)
    done = subprocess.run([sys.executable, "-c", SAVE], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def original(name):
    return factory("model.tf", "for_keras_2", name)


def port(name, key="model.torch"):
    return factory(key, "for_keras_2_ports", name)


def assert_passes(result):
    assert (result["verdict"], result["precision"]) == ("pass", "float64"), result["summary"]
    assert any("ran under Keras 2" in note for note in result["notes"])


@pytest.mark.parametrize("file", ["convolutions.h5", "convolutions"])
def test_a_file_or_folder(check, saved, file):
    assert_passes(check(f"model.tf={saved / file}", port("Convolutions"), "train.max_steps=2"))


def test_the_fused_running_variance_is_kept_in_float64(check, saved):
    result = check(f"model.tf={saved}/convolutions", port("biased"), "train.max_steps=2")
    assert result["verdict"] == "fail"
    assert "running variance" in str(result["summary"])


def test_recurrent_layers_with_a_legacy_optimizer(check, saved, datasets):
    keys = datasets["tokens"], "model.keras=2", "train.max_steps=3"
    assert_passes(check(f"model.tf={saved}/recurrent.h5", port("Recurrent"), *keys))


def test_a_users_step(check, datasets):
    keys = datasets["tokens"], port("cross_entropy", "loss.torch"), "train.max_steps=2"
    keys += ("parity.accept=[initializers]",)
    assert_passes(check(original("stepping"), port("Stepping"), *keys))


@pytest.mark.parametrize("name", ["rmsprop", "adagrad", "adadelta", "adamax"])
def test_pytorch_matches_the_later_optimizers(check, datasets, name):
    keys = datasets["regression"], f"model.args.optimizer={name}", "train.max_steps=2"
    assert_passes(check(original("dense"), port("dense"), *keys))


def test_a_legacy_formula_has_no_match_but_runs(check, datasets):
    keys = original("dense"), port("dense"), datasets["regression"]
    assert check(*keys)["verdict"] == "inconclusive"
    assert_passes(check(*keys, port("rmsprop", "optimizer.torch")))


def test_both_sides_start_from_a_weights_file(warm, saved, datasets, tmp_path):
    keys = original("dense"), port("dense"), f"model.weights={saved}/dense.h5"
    still = "model.recipe=config", "optimizer.lr=0", "train.max_steps=2", "frameworks=[tf,torch]"
    warm.command("compare", *keys, *still, datasets["regression"], f"out={tmp_path}")
    for side in ("tf", "torch"):
        kernel = load_tensors(tmp_path / side / "weights.safetensors")["dense_1/kernel"]
        np.testing.assert_array_equal(kernel, np.load(saved / "kernel.npy"))
    result = result_in(tmp_path / "tf")
    assert sha256_of(saved / "dense.h5") in result["code_sha256"].values()
    assert any("ran under Keras 2" in note for note in result["notes"])
    warm.command("export", tmp_path / "torch")
    assert (tmp_path / "torch" / "export" / "model.keras").is_file()


def test_a_weights_file_is_converted(warm, saved, tmp_path):
    import torch

    keys = original("dense"), port("dense"), f"model.weights={saved}/dense.h5"
    assert warm.command("convert", *keys, f"out={tmp_path}") == 0
    first, *_ = torch.load(tmp_path / "state_dict.pt", weights_only=True).values()
    np.testing.assert_array_equal(first.T, np.load(saved / "kernel.npy"))


def test_a_refused_folder_gives_its_weights_to_a_factory(warm, saved, datasets, tmp_path):
    keys = original("dense"), f"model.weights={saved}/custom", datasets["regression"]
    still = "framework=tf", "precision=float64", "optimizer.lr=0", "train.max_steps=1"
    warm.command("run", *keys, *still, f"out={tmp_path}")
    kernel = load_tensors(tmp_path / "weights.safetensors")["dense_1/kernel"]
    np.testing.assert_array_equal(kernel, np.load(saved / "kernel.npy"))


def test_weights_of_another_model_are_refused(check, saved, datasets):
    keys = f"model.weights={saved}/recurrent.h5", datasets["regression"]
    with pytest.raises(InputError, match=r"cannot load model\.weights"):
        check(original("dense"), port("dense"), *keys)


@pytest.mark.parametrize(
    ("file", "found"),
    [("lambda.h5", "a Lambda"), ("custom", "custom object Custom"), ("reads.h5", "io.read_file")],
)
def test_stored_code_is_refused(check, saved, file, found):
    with pytest.raises(InputError, match=f"{found}.*never run.*model.weights"):
        check(f"model.tf={saved / file}", "model.keras=2", port("dense"))
    assert not (saved / "ran").exists()


def test_workers_agree_and_resume_exactly(warm, datasets, tmp_path):
    def run(name, *keys):
        warm.command("run", *keys, f"out={tmp_path / name}")
        return tmp_path / name

    keys = original("simple_rnn"), datasets["tokens"], "model.recipe=own", "precision=float64"
    keys += ("framework=tf", "train.max_steps=4")
    pair = run("pair", *keys, "layout.workers=2", "train.batch_size=8")
    assert_same_losses(pair, run("alone", *keys, "train.batch_size=16"))
    keys += ("model.args.dropout=0.5",)  # Keras 2 draws these masks itself.
    half = run("half", *keys, "train.max_steps=2")
    assert_same_weights(run("rest", f"resume={half}", "train.max_steps=4"), run("whole", *keys))


@pytest.mark.parametrize(
    ("source", "variable", "major"),
    [
        ("import tf_keras", "0", "2"),
        ("import keras", "1", "3"),
        ("from tensorflow import keras", "1", "2"),
        ("import tensorflow as tf\nbuild = lambda: tf.keras.optimizers.legacy.SGD()", "0", "2"),
    ],
)
def test_which_keras_a_factory_gets(tmp_path, monkeypatch, source, variable, major):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", variable)
    (tmp_path / "old.py").write_text(source)
    assert load([f"model.tf={tmp_path}/old.py:build"]).model.keras == major


def test_what_keras_2_cannot_do_is_refused(monkeypatch):
    config = load([original("dense")])
    for framework in ("tf_mirrored", "tf_ps"):
        with pytest.raises(InputError, match=r"Use framework=tf\."):
            requirements.require(config, framework)
    with pytest.raises(InputError, match="bfloat16"):
        requirements.require(replace(config, precision="bfloat16"), "tf")
    monkeypatch.delitem(requirements.installed_for(config, "tf").versions, "tf_keras")
    with pytest.raises(InputError, match=r"twinrun\[keras2\]"):
        requirements.require(config, "tf")
