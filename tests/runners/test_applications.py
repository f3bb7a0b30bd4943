"""Models with tied weights, weighted samples or ignored labels, on several workers and resumed."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import PORTS, assert_same_losses, assert_same_weights, losses_in, result_in
from tests.verdicts import TWO_STEPS, application
from twinrun.shared.config.loading import load
from twinrun.shared.train.plan import Plan

MODELS = {
    "gpt": ("padded_text", "gpt", "Gpt", "token_entropy"),
    "recommender": ("ratings", "recommender", "Recommender"),
    "unet": ("segmented", "unet", "UNet"),
}
EXACT = "precision=float64", "train.epochs=2", "layout.threads=1", "layout.timeout_seconds=120"
"""Two epochs of 63 samples, so that each ends with a batch that two workers share unequally."""


@pytest.mark.parametrize("framework", ["tf", "torch", "lightning"])
@pytest.mark.parametrize("model", MODELS)
def test_two_workers_train_as_one_and_resume_exactly(trained, forked, tmp_path, model, framework):
    keys = *application(*MODELS[model]), *EXACT
    alone = trained("tf", *keys, "train.batch_size=16", workers=1)
    whole = trained(framework, *keys, "train.batch_size=8", "train.checkpoint_every=3")
    assert_same_losses(whole, alone)

    resumed = shutil.copytree(whole, tmp_path / "resumed")
    (resumed / "checkpoints" / "step-000000008.safetensors").unlink()
    assert forked.command("run", f"resume={resumed}") == 0
    assert result_in(resumed)["resumed_from_step"] == 6
    assert losses_in(resumed) == losses_in(whole)
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("keys", "frameworks"),
    [
        (("padded_text", "tagger", "tagger", "masked_by_hand"), "[tf,torch]"),
        (("no_target", "vae", "vae", "vae_loss"), "[tf,torch_ddp]"),
        (("named_targets", "two_heads", "named_heads"), "[tf_mirrored,torch]"),
        (("vectors", "steps.by_train_step", "lightning.ConfidencePenalty"), "[tf,lightning]"),
    ],
)
def test_a_check_on_two_workers(check, keys, frameworks):
    layout = "layout.workers=2", "train.batch_size=3", "train.backward_passes=2"
    result = check(*application(*keys), *layout, f"frameworks={frameworks}", TWO_STEPS)
    assert result["verdict"] == "pass", result["summary"]


def test_a_run_is_handed_over_to_a_port_with_other_layers(warm, tmp_path):
    keys = *application("wide_series", "attention", "fused_by_head"), *EXACT, "train.batch_size=16"
    warm.command("run", *keys, f"out={tmp_path}/whole")
    warm.command("run", *keys, "train.max_steps=3", f"out={tmp_path}/begun")
    going_on = f"resume={tmp_path}/begun", "train.max_steps=null", "framework=torch"
    warm.command("run", *going_on, f"out={tmp_path}/ended")
    # Keras rounds the attention's scale to float32, which for heads of 4 is exact.
    assert_same_losses(tmp_path / "ended", tmp_path / "whole")


def test_a_comparison_without_an_accuracy_goes_by_the_loss(compare):
    keys = application("no_target", "vae", "vae", "vae_loss")
    result = compare(*keys, "train.epochs=12")
    assert result["verdict"] == "pass", result["summary"]
    assert "percent less loss" in result["summary"]


FITTED = {
    "recommender": "ratings",
    "two_heads": "named_targets",
    "mlp": "class_weighted",
    "unet": "segmented",
    "tagger": "padded_text",
}


def test_the_losses_are_those_of_fit(warm, tmp_path):
    settings = "precision=float64", "model.init=own", "train.epochs=1", "train.batch_size=16"
    found = {}
    for model, loader in FITTED.items():
        keys = *application(loader, model, "mlp"), *settings, "data.holdout=6"
        warm.command("run", *keys, f"out={tmp_path / model}")
        found[model] = losses_in(tmp_path / model)
    plan = Plan(load(settings), 64)
    np.save(tmp_path / "rows.npy", 6 + np.array([plan.samples(step) for step in range(1, 5)]))
    pairs = [f"{model}={loader}" for model, loader in FITTED.items()]
    subprocess.run([sys.executable, PORTS / "applications/fit.py", tmp_path, *pairs], check=True)
    for model, losses in found.items():
        np.testing.assert_allclose(losses, np.load(tmp_path / f"{model}.npy"), rtol=1e-9)
