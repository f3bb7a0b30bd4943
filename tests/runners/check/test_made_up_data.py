"""`check` without data, for a model that MNIST does not fit."""

import pytest

from tests.support import SAMPLE, factory, models
from twinrun.shared.errors import InputError


def pair(reference, candidate):
    return (
        factory("model.tf", "trained_keras", reference),
        factory("model.torch", "trained_torch", candidate),
        "train.max_steps=2",
        "parity.accept=[initializers]",
    )


def test_several_inputs_and_targets_suit_the_compiled_losses(check):
    result = check(*pair("several", "Several"))
    assert result["verdict"] == "pass", result["summary"]
    assert "the data, made up from the Keras model's input spec" in result["scope"]["ours"]
    for said in ("words: ids below 7", "pixels: bytes", "one-hot labels of shape (3,), values"):
        assert said in result["notes"][0]


def test_the_saved_config_checks_again_and_never_trains(check, warm, tmp_path):
    result = check(*pair("tied", "tied"))
    assert "ids below 9 of shape (12,). So are the targets: labels below 9" in result["notes"][0]
    saved = f"experiment={tmp_path}/check-0/config.yaml"
    assert check(saved)["reference"]["data_sha256"] == result["reference"]["data_sha256"]
    with pytest.raises(InputError, match="No data is named"):
        warm.command("run", saved, f"out={tmp_path}/run")


def test_data_that_the_user_names_is_not_replaced(check):
    with pytest.raises(InputError, match="first call failed"):
        check(*pair("table", "Table"), SAMPLE)


def test_a_model_without_an_input_spec_is_told_the_data_keys(check):
    with pytest.raises(InputError, match=r"no input spec.*data\.path.*data\.load"):
        check(*pair("Subclassed", "Table"))


def test_a_model_that_mnist_fits_starts_no_further_job(check, warm, monkeypatch):
    tasks = []
    run = warm.run
    monkeypatch.setattr(warm, "run", lambda job, kind: tasks.append(job.task) or run(job, kind))
    assert "the data" in check(*models("tiny", "tiny"), "train.max_steps=2")["scope"]["ours"]
    assert tasks == ["record", "replay"]
