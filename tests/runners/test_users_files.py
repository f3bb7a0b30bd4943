"""What users bring: saved models, files with neighbours, old code and broken code."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import PORTS, factory, losses_in, models
from twinrun.shared.errors import InputError, RunError
from twinrun.shared.train.run_folder import load_tensors

SAVE = """
import os, keras, numpy as np
from originals import kinked, tiny

model = tiny()
model.set_weights([weight + 0.01 for weight in model.get_weights()])
model.save("tiny.keras")
model.save("tiny.h5")
model.save_weights("tiny.weights.h5")
np.save("bias.npy", model.get_weights()[1])

# A whole path, since the worker has another folder. With no output_shape, loading calls it.
marker = {"ran": os.path.abspath("ran")}
touch = keras.layers.Lambda(lambda x, ran: (open(ran, "w"), x)[1], arguments=marker)
with_code = keras.Sequential([keras.Input((28, 28, 1)), tiny(), touch])
with_code.save("code.keras")
with_code.save("code.h5")

# Unit 0 of the first layer is always -1 before LeakyReLU(0.1). Keras's slope is float32's 0.1,
# so the ReLU after it gets 0.75e-9 in Keras and -0.74e-9 in PyTorch.
model = kinked()
first, first_bias, second, second_bias, *rest = model.get_weights()
first[:, :2], first_bias[:2], second[:, 0] = 0, (-1, 0.75e-9), 0
second[:2, 0], second_bias[0] = (-1, 1), -np.float32(0.1)
model.set_weights([first, first_bias, second, second_bias, *rest])
model.save("kinked.keras")
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    shutil.copy(PORTS / "originals.py", folder)
    subprocess.run([sys.executable, "-c", SAVE], cwd=folder, check=True, capture_output=True)
    (folder / "ran").unlink()  # Building the model ran its code.
    return folder


@pytest.mark.parametrize("file", ["tiny.keras", "tiny.h5"])
def test_a_saved_model_is_checked_in_float64(check, saved, file):
    result = check(f"model.tf={saved / file}", factory("model.torch", "faithful", "tiny"))
    assert (result["verdict"], result["precision"]) == ("pass", "float64")


def test_a_keras_2_file(check, saved, tmp_path):
    """Keras 2 spelled some of its config otherwise; this is our file in its spelling."""
    import h5py

    shutil.copy(saved / "tiny.h5", old := tmp_path / "old.h5")
    with h5py.File(old, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        for layer in config["config"]["layers"]:
            own = layer["config"]
            own["dtype"] = "float32"
            if "batch_shape" in own:
                own["batch_input_shape"] = own.pop("batch_shape")
        config["config"] = {key: config["config"][key] for key in ("name", "layers")}
        file.attrs.update(model_config=json.dumps(config), keras_version="2.13.1")
    result = check(f"model.tf={old}", factory("model.torch", "faithful", "tiny"))
    assert (result["verdict"], result["precision"]) == ("pass", "float64")
    assert any(note.startswith("Keras 3") for note in result["notes"])


@pytest.mark.parametrize("given", ["model.tf={}/tiny.keras", "model.weights={}/tiny.weights.h5"])
def test_saved_weights_are_kept_on_both_sides(warm, saved, tmp_path, given):
    original, port = models("tiny", "tiny")
    arguments = given.format(saved), port, *[original] * ("weights" in given.partition("=")[0])
    still = "optimizer.lr=0", "train.max_steps=2", "frameworks=[tf,torch]"
    warm.command("compare", *arguments, *still, f"out={tmp_path}")
    for side in ("tf", "torch"):
        bias = load_tensors(tmp_path / side / "weights.safetensors")["dense_1/bias"]
        np.testing.assert_array_equal(bias, np.load(saved / "bias.npy"))


@pytest.mark.parametrize("file", ["code.keras", "code.h5"])
def test_code_stored_in_a_model_is_not_run(check, saved, file):
    with pytest.raises(InputError, match="never run"):
        check(f"model.tf={saved / file}", factory("model.torch", "faithful", "tiny"))
    assert not (saved / "ran").exists()


def test_rounding_that_flips_a_relu_is_no_fault(check, saved):
    result = check(f"model.tf={saved}/kinked.keras", factory("model.torch", "faithful", "kinked"))
    assert result["verdict"] == "pass", result["summary"]
    assert any(note.startswith("At step 1, rounding") for note in result["notes"])


@pytest.mark.parametrize(("precision", "rtol"), [("float64", 1e-6), ("float32", 1e-4)])
def test_each_side_can_run_alone_from_the_same_start(warm, tmp_path, precision, rtol):
    """Keras's GELU is off its formula by 1e-8. The port calls `view`, so no channels-last."""
    common = (
        f"precision={precision}",
        "train.max_steps=4",
        "train.batch_size=16",
        "eval.max_samples=9",
    )
    for side, model in zip(("tf", "torch"), models(), strict=True):
        warm.command("run", f"framework={side}", model, *common, f"out={tmp_path / side}")
    np.testing.assert_allclose(losses_in(tmp_path / "torch"), losses_in(tmp_path / "tf"), rtol=rtol)


@pytest.mark.parametrize(
    ("key", "file", "name", "message"),
    [
        ("model.tf", "originals", "for_tensorflow_1", "TensorFlow 1 code. Pass a function"),
        ("model.tf", "originals", "for_keras_2", r"Keras 2 code.*from keras\.layers"),
        ("optimizer.tf", "originals", "wrapped_for_horovod", "Return the plain optimizer"),
        ("optimizer.torch", "faulty", "wrapped_for_horovod", "Return the plain optimizer"),
        ("model.tf", "originals", "adam", "Return a Keras 3 keras.Model"),
        (
            "model.torch",
            "faithful",
            "tyni",
            "has no function tyni. It defines: Net, embedding, tiny",
        ),
        ("model.torch", "faithful", "regressor", r"first call failed(?s:.*)shape \(3, 1, 28, 28\)"),
        (
            "model.torch",
            "faulty",
            "raises_when_built",
            r'(?s)model\.torch=.*faulty\.py", line \d+, in raises_when_built.*NameError',
        ),
    ],
)
def test_code_that_cannot_serve_is_told_what_to_pass(check, tmp_path, key, file, name, message):
    with pytest.raises(InputError, match=message):
        check(*models("tiny", "tiny"), factory(key, file, name))
    assert not list(tmp_path.glob("*/config.yaml"))


def test_a_label_that_the_model_has_no_output_for_is_named(warm, tmp_path):
    rows = (f"{row},{row % 7},1,2,3,{row % 2},{row % 3}" for row in range(60))
    (tmp_path / "table.csv").write_text("\n".join(["a,b,c,d,e,f,label", *rows]))
    arguments = *models("regressor", "regressor"), f"data.path={tmp_path}/table.csv"
    with pytest.raises(InputError, match=r"(?s)labels 0 to 2.*table\.csv.* 4\b"):
        warm.command("run", "framework=torch", *arguments, f"out={tmp_path / 'out'}")


def test_a_loss_that_turns_nan_stops_the_run(warm, tmp_path):
    arguments = (
        "framework=torch",
        *models("tiny", "tiny"),
        "optimizer.name=sgd",
        "optimizer.lr=1e30",
    )
    with pytest.raises(RunError, match=r"loss became (nan|inf) at step \d"):
        warm.command("run", *arguments, f"out={tmp_path}")
