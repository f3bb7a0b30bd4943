"""Runs with Lightning's hooks against a real `Trainer`, and runs that average their weights."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import (
    PORTS,
    assert_same_losses,
    assert_same_weights,
    factory,
    models,
    result_in,
)
from tests.verdicts import findings, pair
from twinrun.shared.errors import InputError
from twinrun.shared.train import checkpoints
from twinrun.shared.train.checkpoints import Checkpoint
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.run_folder import load_tensors, read_config

TRAINER = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 3}
EXACT = "precision=float64", "model.recipe=own", "data.normalize=none"
HOOKED = (
    factory("model.torch", "hooked_lit", "Everything"),
    *(f"trainer.{key}={value}" for key, value in TRAINER.items()),
    *(*EXACT, "model.init=own", "train.epochs=2"),
)
AVERAGING = (
    factory("optimizer.tf", "optimizers", "keras_averaged"),
    factory("optimizer.torch", "optimizers", "our_averaged"),
    *EXACT,
    "train.batch_size=48",
)


def weights_in(folder):
    return load_tensors(folder / "weights.safetensors")


def epochs_of(folder):
    """The batches of each of a run's epochs."""
    config = read_config(folder)
    with np.load(config.data.path) as file:
        x, y = file["x_train"], file["y_train"]
    plan = Plan(config, len(x))
    batches = [(x[rows], y[rows]) for rows in map(plan.samples, range(1, plan.steps + 1))]
    return [
        batches[n : n + plan.steps_per_epoch] for n in range(0, plan.steps, plan.steps_per_epoch)
    ]


def test_hooks_clipping_and_accumulation_are_a_real_trainers(run, data, monkeypatch):
    import torch
    from lightning.pytorch import Trainer

    keys = *HOOKED, data["vectors"]
    whole = run("whole", *keys, "framework=torch", "train.batch_size=48")
    epochs = iter(epochs_of(whole))  # Five batches each, so that the second update has two.
    monkeypatch.syspath_prepend(PORTS)
    from hooked_lit import Everything

    model = Everything()
    model.train_dataloader = lambda: torch.utils.data.DataLoader(next(epochs), batch_size=None)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(
        accelerator="cpu", max_epochs=2, reload_dataloaders_every_n_epochs=1, **TRAINER, **quiet
    )
    trainer.fit(model)
    found = weights_in(whole)
    for name, layer in (("dense_1", model.net.body), ("dense_2", model.net.top)):
        np.testing.assert_allclose(found[f"{name}/kernel"], layer.weight.detach().T, rtol=1e-9)
        np.testing.assert_allclose(found[f"{name}/bias"], layer.bias.detach(), rtol=1e-9)

    parts = run("parts", *keys, "framework=torch", "train.batch_size=48", "train.max_steps=1")
    for step in (7, 10):
        run("parts", f"resume={parts}", f"train.max_steps={step}")
    assert_same_weights(parts, whole)
    layout = "framework=lightning", "layout.workers=2", "train.batch_size=24"
    assert_same_losses(run("lightning", *keys, *layout), whole)


def test_accumulating_twice_is_refused(run, data):
    keys = *HOOKED, data["vectors"], factory("optimizer.torch", "optimizers", "our_everything")
    with pytest.raises(InputError, match="Keep one"):
        run("twice", *keys, "framework=torch")


def test_a_whole_run_ends_with_the_averages_as_fit_does(run, data):
    keys = *pair("mlp", "mlp"), data["vectors"], *AVERAGING
    whole = run("whole", *keys, "framework=tf", "train.epochs=2")
    state = Checkpoint.open(checkpoints.in_folder(whole)[-1]).state
    for name, value in weights_in(whole).items():
        np.testing.assert_array_equal(value, state.optimizer[f"{name}/average"])
        assert (value != state.weights[name]).any()
    for framework in ("torch", "torch_ps"):
        other = run(framework, *keys, f"framework={framework}", "train.epochs=2")
        assert result_in(other)["eval"] == pytest.approx(result_in(whole)["eval"], rel=1e-6)

    cut = run("cut", *keys, "framework=tf", "train.epochs=3", "train.max_steps=10")
    np.testing.assert_equal(weights_in(cut), state.weights)
    assert result_in(cut)["eval"]["loss"] != result_in(whole)["eval"]["loss"]
    extended = run("extended", *keys, "framework=tf", "train.epochs=1")
    assert_same_weights(run("extended", f"resume={extended}", "train.epochs=2"), whole)


def test_the_averages_are_those_that_fit_ends_with(run, data, tmp_path):
    model = factory("model.tf", "hooked_keras", "averaging")
    keys = model, data["vectors"], *EXACT, "model.init=own", "train.batch_size=48"
    folder = run("run", *keys, "framework=tf", "train.epochs=1")
    x, y = map(np.concatenate, zip(*epochs_of(folder)[0], strict=True))
    np.savez(file := tmp_path / "fit.npz", x=x, y=y, batch_size=48)
    subprocess.run([sys.executable, PORTS / "hooked_keras.py", file], check=True)
    with np.load(file) as fitted:
        np.testing.assert_allclose(weights_in(folder)["dense_2/kernel"], fitted["head"], rtol=1e-9)


def test_export_has_the_average_of_a_bias_that_is_a_sum(warm, run, data):
    import torch

    keys = *models("lstm", "Lstm"), data["tokens"], *AVERAGING, "train.epochs=1"
    folder = run("lstm", *keys, "framework=torch")
    warm.command("export", folder, "model.tf=null")
    state = torch.load(folder / "export" / "state_dict.pt")
    bias = sum(
        value
        for name, value in state.items()
        if name.endswith(("ih_l0", "hh_l0")) and "bias" in name
    )
    np.testing.assert_allclose(bias, weights_in(folder)["lstm_1/bias"], rtol=1e-12)


def test_compare_judges_the_averages_but_has_no_probe_of_constraints(compare, data):
    keras = factory("model.tf", "hooked_keras", "max_norm")
    port = factory("model.torch", "hooked_lit", "max_norm")
    result = compare(keras, port, data["vectors"], *AVERAGING, "train.epochs=1")
    doubts = findings(result)["inspection", "inconclusive"]
    assert "constraint on the weights" in doubts
    assert "use_ema" not in doubts
