import shutil
import subprocess
import sys

import pytest

from tests.support import EXAMPLES, result_in

ORIGINAL = f"model.tf={EXAMPLES}/resnet/keras_model.py:build"


def test_the_tutorial_goes_from_a_failure_to_a_pass(check):
    first = check(ORIGINAL, f"model.torch={EXAMPLES}/resnet/first_try.py:build")["divergence"]
    assert [cause["kind"] for cause in first["causes"]] == ["padding", "batchnorm_variance"]
    assert first["own_names"]["torch"] == "3.conv1"
    mended = check(ORIGINAL, f"model.torch={EXAMPLES}/resnet/torch_model.py:build")
    assert mended["verdict"] == "pass", mended["summary"]


@pytest.mark.parametrize(("name", "good_loss"), [("sequence", 0.2), ("tabular", 1.3)])
def test_example_passes_and_learns_alike(check, warm, tmp_path, name, good_loss):
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name)
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    experiment = f"experiment={folder}/experiment.yaml"
    result = check(experiment, "train.batch_size=32")
    assert result["verdict"] == "pass", result["summary"]
    warm.command("compare", experiment, "frameworks=[tf,torch]", f"out={tmp_path}/compared")
    assert all(run["loss"] < good_loss for run in result_in(tmp_path / "compared")["runs"].values())
