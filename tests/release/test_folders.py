"""Folders that the release wrote still resume, compare, export and open."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import twinrun
from tests.fixtures.ffcb931.cases import FOLDERS, LONGER, RENAMED, RUNS
from tests.release.recorded import assert_trained_as, recorded
from tests.support import result_in

LOAD_IN_KERAS = """
import keras, models, numpy as np
saved, built = keras.saving.load_model("export/model.keras"), models.in_keras()
built.load_weights("export/model.weights.h5")
images = np.load("images.npy")
np.savez("keras", saved=saved(images), built=built(images), kernel=saved.get_weights()[-2])
"""
LOAD_IN_TORCH = """
import models, numpy as np, torch
model = models.in_torch().double().eval()
model.load_state_dict(torch.load("export/state_dict.pt"))
np.save("torch", model(torch.tensor(np.load("images.npy")).movedim(-1, 1)).detach().numpy())
"""


@pytest.mark.parametrize("name", RUNS | RENAMED)
def test_a_run_resumes_as_if_never_interrupted(forked, released, name):
    assert forked.command("run", f"resume={name}", LONGER) == 0
    assert result_in(released / name)["resumed_from_step"] == 4
    assert_trained_as(released / name, recorded("longer_runs")[name])


@pytest.mark.parametrize(("name", "framework"), [("run-tf", "torch"), ("run-torch", "tf")])
def test_a_checkpoint_resumes_on_the_other_framework(forked, released, name, framework):
    (released / name / "result.json").unlink()  # As an interrupted run leaves its folder.
    assert forked.command("run", f"resume={name}", f"framework={framework}", LONGER, "out=new") == 0
    assert result_in(released / "new")["resumed_from_step"] == 4
    assert_trained_as(released / "new", recorded("longer_runs")[name])


def test_two_runs_compare_as_the_release_compared_them(forked, released):
    assert forked.command("compare", "run-tf", "run-torch", "out=new") == 0
    result, expected = result_in(released / "new"), result_in(released / "compare-one-seed")
    for framework in ("tf", "torch"):
        assert result["runs"][framework]["evals"] == expected["runs"][framework]["evals"]
    assert result["differences"]["torch"]["loss"] == expected["differences"]["torch"]["loss"]
    assert (released / "new" / "report.html").exists()


def test_a_run_compares_with_a_new_one(forked, released):
    forked.command("run", "experiment=run-tf/config.yaml", "framework=torch", "out=port")
    assert forked.command("compare", "run-tf", "port", "out=new") == 0
    assert result_in(released / "new")["differences"]["torch"]["largest_relative_step_loss"] < 1e-9


def test_an_interrupted_comparison_goes_on_with_its_runs(forked, released):
    folder = released / "compare-two-seeds"
    expected = result_in(folder)
    (folder / "result.json").unlink()
    runs = {file: file.read_bytes() for file in folder.glob("seed-*/*/result.json")}
    assert forked.command(*FOLDERS[folder.name], f"out={folder}") == 0
    assert len(runs) == 4
    assert runs == {file: file.read_bytes() for file in runs}
    assert result_in(folder)["tests"][0]["low"] == pytest.approx(expected["tests"][0]["low"])


@pytest.mark.parametrize(
    ("baseline", "gap"), [("compare-two-seeds", 0), ("compare-two-seeds/seed-0/tf", 54 - 61.5)]
)
def test_a_folder_serves_as_a_baseline(forked, released, baseline, gap):
    """The two seeds reached 54% on average, and seed 0 reached 61.5%."""
    folder = shutil.copytree(released / "compare-two-seeds", released / "new")
    (folder / "result.json").unlink()  # The comparison then goes on with its finished runs.
    forked.command(*FOLDERS["compare-two-seeds"], f"parity.baseline={baseline}", "out=new")
    gaps = [test["mean"] for test in result_in(folder)["tests"] if test["test"] == "baseline"]
    assert gaps == pytest.approx([gap, gap])


@pytest.mark.parametrize("name", ["run-tf", "run-torch"])
def test_a_run_exports_for_both_frameworks(forked, released, name):
    assert forked.command("export", name, "out=export") == 0
    np.save("images", np.random.default_rng(0).uniform(size=(4, 28, 28, 1)))
    for script in (LOAD_IN_KERAS, LOAD_IN_TORCH):
        subprocess.run([sys.executable, "-c", script], check=True)
    keras, weights = np.load("keras.npz"), load_file(f"{name}/weights.safetensors")
    np.testing.assert_array_equal(keras["kernel"], weights["dense_1/kernel"])
    for model in ("saved", "built"):
        np.testing.assert_allclose(keras[model], np.load("torch.npy"), atol=1e-5)


def test_a_run_opens_in_the_api(released):
    details = result_in(released / "run-tf")
    result = twinrun.RunResult(released / "run-tf", details)
    assert (result.folder, result.details) == (released / "run-tf", details)
    assert (result.loss, result.accuracy) == (details["eval"]["loss"], details["eval"]["accuracy"])
    assert result.samples_per_second == details["samples_per_second"]


@pytest.mark.parametrize(
    ("name", "verdict"), [("compare-one-seed", None), ("compare-two-seeds", "pass")]
)
def test_a_comparison_opens_in_the_api(released, name, verdict):
    details = result_in(released / name)
    result = twinrun.CompareResult(released / name, details)
    assert (result.verdict, bool(result)) == (verdict, verdict == "pass")
    assert (result.summary, result.report) == (details["summary"], released / name / "report.html")
    for framework, run in details["runs"].items():
        assert result.accuracy[framework] == run["accuracy"]
        assert result.samples_per_second[framework] == run["samples_per_second"]


def test_a_passed_check_opens_in_the_api(released):
    result = twinrun.CheckResult(released / "check-pass", result_in(released / "check-pass"))
    twinrun.assert_parity(result)
    assert (result.verdict, result.divergence, result.accepted) == ("pass", None, [])
    assert "initializers differ" in result.warnings[0]


def test_a_failed_check_opens_in_the_api(released):
    result = twinrun.CheckResult(released / "check-fail", result_in(released / "check-fail"))
    found = result.divergence
    assert (found.framework, found.step, found.stage) == ("torch", 1, "update")
    assert (found.layer, found.tensor, found.fix) == ("conv_1", "kernel", "Set epsilon to 1e-07.")
    assert found.difference > found.tolerance
    with pytest.raises(twinrun.ParityError, match=found.cause):
        result.assert_parity()
