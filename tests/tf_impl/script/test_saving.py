"""What a Keras script saves reads back, and the user's files stay as they were."""

import importlib.util
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from tests.shared.script.test_overlay import protected
from tests.support import ROOT, needs

X = np.ones((4, 2), "float32")
in_keras_process = pytest.mark.usefixtures("keras_process")


def project(root):
    from tf_impl.script.saving import redirect

    (root / "project").mkdir(exist_ok=True)
    return protected(root, redirect)


def save_and_load_models(root):
    import keras
    import tensorflow as tf

    def build():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    keras_2 = keras.__name__ == "tf_keras"
    models = ["best.keras", "best.h5", *["saved"] * keras_2]
    weights = ["best.weights.h5", *["weights/best"] * keras_2]
    (root / "project").mkdir()
    with chdir(root / "project"):
        build().save("best.keras")
        for name in ("best.h5", "best.weights.h5", "log.csv", "exported/saved_model.pb"):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text("last week's\n")
    with project(root):
        keras.models.load_model("best.keras")
        model = build()
        callbacks = [
            keras.callbacks.ModelCheckpoint("epochs/{epoch}.keras"),
            keras.callbacks.BackupAndRestore("backup"),
            keras.callbacks.CSVLogger("log.csv", append=True),
        ]
        model.fit(X, X[:, 0], epochs=2, callbacks=callbacks, verbose=0)
        assert len(Path("log.csv").read_text().splitlines()) == 3
        for path in models:
            model.save(path)
        for path in (*models, "epochs/2.keras"):
            assert np.allclose(keras.models.load_model(path, compile=False)(X), model(X))
        for path in weights:
            model.save_weights(path)
            (other := build()).load_weights(path)
            assert np.allclose(other(X), model(X))
        model.export("exported")
        exported = tf.saved_model.load("exported")
        assert np.allclose(exported.serve(X), model(X))


@in_keras_process
def test_keras_3(tmp_path):
    save_and_load_models(tmp_path)


def test_keras_2(tmp_path):
    needs(importlib.util.find_spec("tf_keras"), "tf_keras")
    code = (
        "import pathlib, sys, tf_impl.keras_version as version; version.activate(2)\n"
        "from tests.tf_impl.script.test_saving import save_and_load_models\n"
        "save_and_load_models(pathlib.Path(sys.argv[1]))"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@in_keras_process
def test_a_manager_goes_on_from_the_users_checkpoints(tmp_path):
    import tensorflow as tf

    step = tf.Variable(1)
    checkpoint = tf.train.Checkpoint(step=step)
    tf.train.CheckpointManager(checkpoint, tmp_path / "project/ckpt", 1).save()
    with project(tmp_path):
        manager = tf.train.CheckpointManager(checkpoint, "ckpt", 1)
        manager.restore_or_initialize()
        step.assign(2)
        assert manager.save() == tf.train.latest_checkpoint("ckpt") == "ckpt/ckpt-2"
        assert not tf.io.gfile.glob("ckpt/ckpt-1*")
        tf.function(lambda: checkpoint.write("ckpt/traced"))()
        for path in ("ckpt/ckpt-2", "ckpt/traced"):
            step.assign(0)
            checkpoint.read(path).expect_partial()
            assert step.numpy() == 2


@in_keras_process
def test_gfile_ops_and_summaries(tmp_path):
    import tensorflow as tf

    gfile = tf.io.gfile
    (tmp_path / "project/old").mkdir(parents=True)
    for name in "abc":
        (tmp_path / "project/old" / name).write_text(name)
    with project(tmp_path):
        with gfile.GFile("old/a", "a") as file:
            file.write("!")
        gfile.makedirs("new/deep")
        gfile.copy("old/a", "new/a")
        gfile.rename("old/b", "new/b")
        with pytest.raises(tf.errors.AlreadyExistsError):
            gfile.copy("old/a", "old/c")
        with pytest.raises(tf.errors.NotFoundError):
            gfile.remove("old/b")
        assert sorted(gfile.listdir("old")) == ["a", "c"]
        assert sorted(gfile.glob("new/?")) == ["new/a", "new/b"]
        assert gfile.GFile("new/a").read() == "a!"
        importlib.import_module("tensorflow.io").write_file("old/a", "eager")
        tf.function(lambda path: tf.io.write_file(path, "traced") and None)(tf.constant("old/c"))
        files = tf.data.Dataset.list_files("old/*", shuffle=False).map(tf.io.read_file)
        assert list(files.as_numpy_iterator()) == [b"eager", b"traced"]
        tf.print("!", output_stream="file://old/a")
        assert Path("old/a").read_text() == "eager!\n"
        gfile.rmtree("old")
        assert not gfile.exists("old")
        with tf.summary.create_file_writer("logs/train").as_default():
            tf.summary.write("loss", 1.0, step=0)
            tf.summary.flush()
        assert b"loss" in next(Path("logs/train").glob("events.*")).read_bytes()


@in_keras_process
def test_datasets(tmp_path):
    import tensorflow as tf

    def values(dataset):
        return list(dataset.as_numpy_iterator())

    numbers = tf.data.Dataset.range(3)
    (tmp_path / "project").mkdir()
    values(tf.data.Dataset.range(2).cache(str(tmp_path / "project/finished")))
    with project(tmp_path):
        with tf.io.TFRecordWriter("train.tfrecord") as writer:
            writer.write(b"record")
        assert values(tf.data.TFRecordDataset(["train.tfrecord"])) == [b"record"]
        assert values(numbers.cache("finished")) == [0, 1]
        assert values(numbers.cache("cache")) == values(numbers.cache()) == [0, 1, 2]
        assert Path("cache.index").exists()
        assert values(numbers.snapshot("snapshot")) == [0, 1, 2]
        numbers.save("saved")
        assert values(tf.data.Dataset.load("saved")) == [0, 1, 2]
