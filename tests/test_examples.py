import shutil
import subprocess
import sys

import pytest

from tests.support import EXAMPLES, ROOT, SCRIPTS, result_in, twinrun
from tests.verdicts import assert_fails, assert_passes

MNIST = EXAMPLES / "mnist"
ORIGINAL = f"model.tf={EXAMPLES}/resnet/keras_model.py:build"


def test_the_tutorial_goes_from_a_failure_to_a_pass(check):
    first = check(ORIGINAL, f"model.torch={EXAMPLES}/resnet/first_try.py:build")["divergence"]
    assert [cause["kind"] for cause in first["causes"]] == ["padding", "batchnorm_variance"]
    assert first["own_names"]["torch"] == "3.conv1"
    mended = check(ORIGINAL, f"model.torch={EXAMPLES}/resnet/torch_model.py:build")
    assert mended["verdict"] == "pass", mended["summary"]


def test_the_tutorials_first_script_fails_for_its_two_faults(check_scripts):
    scripts = f"script.tf={MNIST}/train_keras.py", f"script.torch={MNIST}/first_try.py"
    assert_fails(check_scripts(None, None, *scripts), "trains_in_eval_mode schedule", "step 95")
    assert_passes(check_scripts(None, None, scripts[0], f"script.torch={MNIST}/train_torch.py"))


def test_the_horovod_scripts_pass_under_horovodrun_and_keep_the_users_files(tmp_path):
    for name in ("keras_hvd.py", "torch_hvd.py"):
        shutil.copy(MNIST / name, tmp_path)
    data = f"--data {ROOT}/shared/data/sample/mnist_sample.npz --epochs 3"
    scripts = f"script.tf=keras_hvd.py {data}", f"script.torch=torch_hvd.py {data}"
    launcher = SCRIPTS / "horovodrun", "--gloo", "-np", 2, "-H", "localhost:2"
    twinrun("check", *scripts, "out=out", launcher=launcher, cwd=tmp_path)
    result = result_in(tmp_path / "out")
    assert_passes(result)
    assert result["workers"] == 2 and any("Keras 2" in note for note in result["notes"])
    assert {each.name for each in tmp_path.iterdir()} == {"keras_hvd.py", "torch_hvd.py", "out"}
    assert all(any((tmp_path / "out" / side / "written").iterdir()) for side in ("tf", "torch"))


@pytest.mark.parametrize(("name", "good_loss"), [("sequence", 0.2), ("tabular", 1.3)])
def test_example_passes_and_learns_alike(check, warm, tmp_path, name, good_loss):
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name)
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    experiment = f"experiment={folder}/experiment.yaml"
    result = check(experiment, "train.batch_size=32")
    assert result["verdict"] == "pass", result["summary"]
    warm.command("compare", experiment, "frameworks=[tf,torch]", f"out={tmp_path}/compared")
    assert all(run["loss"] < good_loss for run in result_in(tmp_path / "compared")["runs"].values())
