"""A verdict is about the optimizer and loss that the model declares."""

import numpy as np
import pytest

from tests.support import assert_same_losses, factory, losses_in, result_in
from tests.verdicts import (
    LIGHTNING,
    TWO_STEPS,
    assert_fails,
    assert_inconclusive,
    assert_passes,
    findings,
    given,
    pair,
)
from twinrun.shared.config.loading import load, to_yaml


@pytest.fixture
def judge(check, data):
    def run(reference, candidate, *arguments):
        return check(*pair(reference, candidate), data["vectors"], TWO_STEPS, *arguments)

    return run


@pytest.fixture(scope="module")
def saved(warm, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    warm.describe(
        "tf", folder, *pair("saving", "mlp"), data["vectors"], f"model.args.folder={folder}"
    )
    return folder


def assert_matched(result, optimizer, loss):
    assert_passes(result)
    for part, title in (("optimizer", optimizer), ("loss", loss)):
        assert f"Keras's {part} (the model's own {title})" in result["scope"]["yours"]
        assert f"PyTorch's {part} (matched to Keras's {title})" in result["scope"]["ours"]


@pytest.mark.parametrize(
    ("reference", "optimizer", "loss"),
    [
        ("compiled", "RMSprop", "SparseCategoricalCrossentropy"),
        ("smoothed", "RMSprop", "CategoricalCrossentropy"),
        ("scheduled", "SGD", "SparseCategoricalCrossentropy"),
        ("biases_undecayed", "AdamW", "SparseCategoricalCrossentropy"),
    ],
)
def test_a_plain_module_gets_the_match_of_compile(judge, reference, optimizer, loss):
    assert_matched(judge(reference, "mlp"), optimizer, loss)


def test_a_regression_loss_is_matched_with_its_settings(judge, data):
    assert_matched(judge("huber", "one_output", data["line"]), "RMSprop", "Huber")


def test_a_ports_factories_are_held_to_compile(judge):
    assert_passes(judge("compiled", "mlp", *given("optimizer", candidate="rmsprop")))
    result = judge("compiled", "mlp", *given("optimizer", candidate="sgd"))
    assert_fails(result, "optimizer rate", "RMSprop in tf and SGD in torch")
    result = judge("smoothed", "mlp", *given("loss", candidate="entropy"))
    assert_fails(result, "loss", "label smoothing 0.2 in tf")


def test_configure_optimizers_is_held_to_compile(judge):
    right = judge("compiled", "lit_configured", LIGHTNING)
    assert_passes(right)
    assert "both optimizers (the model's own RMSprop)" in right["scope"]["yours"]
    wrong = judge("compiled", "lit_other_optimizer", LIGHTNING)
    assert_fails(wrong, "optimizer", "RMSprop in tf and SGD in lightning")


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_the_recipe_in_a_saved_model(judge, saved, suffix):
    file = f"model.tf={saved}/model.{suffix}"
    assert_matched(judge("mlp", "mlp", file), "RMSprop", "CategoricalCrossentropy")
    assert_passes(judge("mlp", "mlp", file, *given("optimizer", candidate="rmsprop")))


@pytest.fixture(params=["command line", "YAML"])
def optimizer_key(request, tmp_path):
    def spelled(key, value):
        if request.param == "command line":
            return f"optimizer.{key}={value}"
        (file := tmp_path / "mine.yaml").write_text(f"base: quickstart\noptimizer.{key}: {value}\n")
        return f"experiment={file}"

    return spelled


def test_an_explicit_rate_wins_and_the_optimizer_stays(judge, optimizer_key):
    rate = optimizer_key("lr", 0.004)
    result = judge("compiled", "mlp", rate)
    assert_passes(result)
    assert (
        "Keras's optimizer (the model's own RMSprop, at the config's rate)"
        in result["scope"]["yours"]
    )
    result = judge("compiled", "mlp", rate, *given("optimizer", candidate="rmsprop"))
    assert_fails(result, "rate", "0.004 in tf and 0.02 in torch")


def test_an_explicit_optimizer_wins_on_both_sides(judge, optimizer_key):
    result = judge("compiled", "lit_other_optimizer", optimizer_key("name", "adadelta"))
    assert_passes(result)
    scope = result["scope"]
    assert "both optimizers (the config's Adadelta)" in scope["ours"]
    assert "Keras's loss (the model's own SparseCategoricalCrossentropy)" in scope["yours"]
    assert "the optimizer of the Keras model's compile()" in scope["not_looked_at"]
    assert "the LightningModule's configure_optimizers" in scope["not_looked_at"]


def test_the_configs_recipe_sets_aside_all_that_is_declared(judge):
    result = judge("own_step", "lit_own_step", "model.recipe=config")
    assert_passes(result)
    assert "both optimizers (the config's Adam)" in result["scope"]["ours"]
    assert set(result["scope"]["not_looked_at"]) > {
        "the Keras model's train_step",
        "the optimizer of the Keras model's compile()",
        "the loss of the Keras model's compile()",
        "the LightningModule's training_step",
        "the LightningModule's configure_optimizers",
    }


def test_an_optimizer_without_a_match(judge):
    assert_inconclusive(judge("lion", "mlp"), "optimizer (Lion)", "optimizer.torch")


def test_a_loss_without_a_match_until_the_port_gives_its_own(judge):
    assert_inconclusive(judge("custom_loss", "mlp"), "loss (squared_entropy)", "loss.torch")
    assert_passes(judge("custom_loss", "mlp", *given("loss", candidate="squared_entropy")))


@pytest.mark.parametrize(
    ("reference", "candidate", "named"),
    [
        ("own_step", "mlp", "the Keras model's train_step"),
        ("compiled", "lit_hooked", "the LightningModule's on_after_backward"),
    ],
)
def test_an_override_that_is_not_executed_is_named(judge, reference, candidate, named):
    result = judge(reference, candidate)
    assert_inconclusive(result, f"did not execute {named}")
    assert named in result["scope"]["not_looked_at"]


@pytest.mark.parametrize(
    ("reference", "candidate"), [("own_loss", "lit_right_step"), ("compiled", "lit_own_step")]
)
def test_an_overridden_loss_is_executed(judge, reference, candidate):
    result = judge(reference, candidate)
    assert (result["verdict"], result["divergence"]["stage"]) == ("fail", "loss")


def test_an_override_does_not_hide_a_fault_elsewhere(judge):
    assert_fails(judge("own_step", "dropped"), "dropout_missing")


def test_compare_names_an_override_too(compare, data):
    result = compare(*pair("compiled", "lit_hooked"), data["vectors"], "train.epochs=4")
    assert result["verdict"] == "inconclusive"
    assert list(findings(result)) == [("inspection", "inconclusive")]
    assert "on_after_backward" in findings(result)["inspection", "inconclusive"]


def test_run_keeps_the_configs_recipe_and_says_so(warm, data, tmp_path):
    def run(name, *keys):
        usual = "framework=tf", data["vectors"], "train.max_steps=3", "precision=float64"
        warm.command("run", *usual, *keys, f"out={tmp_path / name}")
        return tmp_path / name

    compiled = run("compiled", *pair("smoothed", "mlp"))
    assert_same_losses(compiled, run("plain", *pair("mlp", "mlp")))
    notes = " ".join(result_in(compiled)["notes"])
    assert "did not execute the optimizer of the Keras model's compile()" in notes
    assert "did not execute the loss of the Keras model's compile()" in notes
    assert "model.recipe=own uses it" in notes

    own = run("own", *pair("smoothed", "mlp"), "model.recipe=own")
    assert not np.isclose(losses_in(own), losses_in(compiled)).any()
    assert "compile()" not in " ".join(result_in(own)["notes"])


@pytest.mark.parametrize("reference", ["smoothed", "scheduled"])
def test_a_comparisons_run_resumes_on_torch_with_keras_recipe(warm, data, tmp_path, reference):
    keys = *pair(reference, "mlp"), data["vectors"], "precision=float64", "train.max_steps=3"
    warm.command("compare", *keys, "frameworks=[tf,torch]", f"out={tmp_path / 'both'}")
    for begun, framework in (("tf", "tf"), ("tf", "torch"), ("torch", "torch")):
        resume = f"resume={tmp_path / 'both' / begun}", f"framework={framework}"
        out = tmp_path / f"{begun}-{framework}"
        warm.command("run", *resume, "train.max_steps=6", f"out={out}")
        assert (result_in(out)["resumed_from_step"], result_in(out)["steps"]) == (3, 6)
        np.testing.assert_allclose(losses_in(out), losses_in(tmp_path / "tf-tf"), rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "explicit"),
    [
        ((), ()),
        ((factory("optimizer.torch", "judged_recipes", "sgd"),), ()),
        (
            ("optimizer.lr=0.001", "loss.label_smoothing=0.1"),
            ("loss.label_smoothing", "optimizer.lr"),
        ),
    ],
)
def test_a_saved_config_keeps_which_keys_were_explicit(tmp_path, keys, explicit):
    config = load([*pair("compiled", "mlp"), *keys]).with_recipe("own")
    assert config.model.explicit_keys == explicit
    (file := tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load([f"experiment={file}"]) == config
    added = load([f"experiment={file}", "optimizer.name=sgd"]).model.explicit_keys
    assert set(added) == {*explicit, "optimizer.name"}
