"""A right port passes however it is written, and agreement that proves nothing does not."""

import re

import pytest

from tests.support import SGD, factory, models
from twinrun.shared.errors import InputError


def assert_passes(result):
    assert result["verdict"] == "pass", result["summary"]


def stages(result):
    return {each["stage"] for port in result["ports"].values() for each in port["measures"]}


def test_every_stage_is_compared_and_what_cannot_be_is_warned_of(check):
    result = check(*models(), "frameworks=[tf,torch,lightning]")
    assert_passes(result)
    compared = {"forward", "loss", "gradient", "statistics", "update", "state", "evaluation"}
    assert stages(result) >= compared
    assert any("C, H, W" in note for note in result["notes"])
    initializers, tf32 = result["ports"]["torch"]["warnings"]
    assert "initializers differ" in initializers
    assert "TF32 for matrix products would be on in tf and off in" in tf32


def test_pytorch_can_be_the_reference(check):
    assert_passes(check(*models(), "frameworks=[torch,tf]"))
    wrong = check(*models("net", "batchnorm_unbiased", "faulty"), "frameworks=[torch,tf]")
    assert "unbiased in torch and biased in tf" in wrong["divergence"]["cause"]


@pytest.mark.parametrize(
    ("reference", "candidate", "data"),
    [
        ("convolutions", "Convolutions", None),
        ("decoder", "Decoder", None),
        ("net_with_softmax", "Net", None),
        ("lstm", "Lstm", "tokens"),
        ("regressor", "regressor", "regression"),
        ("binary", "regressor", "binary"),
    ],
)
def test_kinds_of_model(check, datasets, reference, candidate, data):
    assert_passes(check(*models(reference, candidate), *([datasets[data]] if data else [])))


@pytest.mark.parametrize(
    ("names", "accepted"),
    [
        (("recurrent", "Recurrent"), "recurrent_dropout"),
        (("stacked", "Stacked"), ""),
    ],
)
def test_fused_dropout_is_switched_off_and_the_verdict_says_so(check, datasets, names, accepted):
    result = check(*models(*names), datasets["tokens"], f"parity.accept=[{accepted}]")
    assert {each["name"] for each in result["accepted"]} == set(accepted.split())
    assert_passes(result)
    assert sum("was switched off" in warning for warning in result["warnings"]) == 2


def test_attention_dropout_is_shared_and_not_switched_off(check, datasets):
    result = check(*models("Transformer", "Transformer"), datasets["tokens"])
    assert_passes(result)
    assert not any("was switched off" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    "settings",
    [
        "name=adamw clipvalue=0.01",
        "name=adadelta lr=1 global_clipnorm=0.5",
        "name=rmsprop momentum=0.8 weight_decay=0.01",
        "name=sgd momentum=0.9 nesterov=true clipnorm=0.2",
    ],
)
def test_keras_exact_optimizers(check, settings):
    keys = [f"optimizer.{each}" for each in settings.split()]
    result = check(*models("tiny", "tiny"), *keys, "loss.label_smoothing=0.1")
    assert_passes(result)
    assert "state" in stages(result)
    assert result["ports"]["torch"]["worst_ratio"] < 1e-2  # Exact, not merely within rounding.


def test_softmax_and_a_loss_on_probabilities_against_logits(check):
    loss = factory("loss.tf", "originals", "on_probabilities")
    assert_passes(check(*models("net_with_softmax"), loss))


def test_a_loss_that_takes_one_hot_labels(check):
    losses = (
        factory("loss.tf", "originals", "on_one_hot"),
        factory("loss.torch", "faithful", "smoothed"),
    )
    assert_passes(check(*models("tiny", "tiny"), *losses))


def test_users_regression_losses(check, datasets):
    reference = factory("loss.tf", "originals", "squared_error")
    candidate = factory("loss.torch", "faithful", "squared_error")
    assert_passes(
        check(*models("regressor", "regressor"), datasets["regression"], reference, candidate)
    )


def test_l2_penalty_against_twice_the_weight_decay(check):
    decay = factory("optimizer.torch", "faithful", "decay_for_l2")
    result = check(*models("net_with_l2"), *SGD, decay)
    assert_passes(result)
    assert any("losses differ by a penalty" in note for note in result["notes"])


def test_l2_penalty_with_keras_exact_adam(check):
    assert_passes(
        check(*models("net_with_l2"), factory("optimizer.torch", "faithful", "adam_with_l2"))
    )


def test_axes_moved_on_both_sides(check):
    assert_passes(check(*models("oddities", "Oddities")))
    assert_passes(check(*models("oddities", "Oddities"), "model.keep_order=[last]"))


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        (factory("model.tf", "originals", "constrained"), "weight_constraint"),
        (factory("optimizer.tf", "originals", "averaging"), "weight_averaging"),
    ],
)
def test_what_a_few_steps_cannot_check_must_be_accepted(check, argument, name):
    result = check(*models("tiny", "tiny"), argument)
    assert result["verdict"] == "inconclusive"
    assert f"parity.accept=[{name}]" in result["summary"]
    assert_passes(check(*models("tiny", "tiny"), argument, f"parity.accept=[{name}]"))


def test_a_schedule_that_differs_after_the_configs_run_is_no_pass(check):
    result = check(
        *models("tiny", "tiny"), factory("optimizer.tf", "originals", "drop_after_the_run")
    )
    assert result["verdict"] == "fail"
    assert "at step 5002 it is 1e-05 in tf and 0.001 in torch" in result["summary"]


def test_lightning_module_with_its_own_optimizer_and_schedule(check):
    reference = factory("optimizer.tf", "originals", "momentum_with_decay")
    candidate = factory("optimizer.torch", "lit", "its_own")
    arguments = *models("net", "LitNet", "lit"), reference, candidate
    assert_passes(check(*arguments, "frameworks=[tf,torch,lightning]"))


def test_constants_that_keras_rounds_to_float32(check):
    result = check(*models(), factory("optimizer.torch", "faithful", "AdamByHand"))
    assert_passes(result)
    assert result["ports"]["torch"]["worst_ratio"] > 0.01  # The rounding is there to be seen.


def test_clip_grad_norm_against_global_clipnorm(check):
    candidate = factory("optimizer.torch", "faithful", "clipped_globally")
    assert_passes(check(*models("tiny", "tiny"), *SGD, "optimizer.global_clipnorm=0.1", candidate))


@pytest.mark.parametrize(
    ("arguments", "accepted"),
    [
        (models("net", "batchnorm_unbiased", "faulty"), "batchnorm_variance"),
        (
            models("net", "batchnorm_defaults", "faulty"),
            "batchnorm_epsilon,batchnorm_momentum,batchnorm_variance",
        ),
        ((*models(), factory("optimizer.torch", "faulty", "adam")), "optimizer_epsilon"),
    ],
)
def test_an_accepted_difference_is_listed_and_passes(check, arguments, accepted):
    result = check(*arguments, f"parity.accept=[{accepted}]")
    assert_passes(result)
    assert {each["name"] for each in result["accepted"]} == set(accepted.split(","))


@pytest.mark.parametrize(
    ("arguments", "accepted", "left"),
    [
        (
            models("net", "batchnorm_defaults", "faulty"),
            "batchnorm_epsilon,batchnorm_variance",
            "batchnorm_momentum",
        ),
        (
            (*models(), factory("optimizer.torch", "faulty", "adam_too_fast")),
            "optimizer_epsilon",
            "rate",
        ),
    ],
)
def test_all_that_was_not_accepted_is_still_checked(check, arguments, accepted, left):
    result = check(*arguments, f"parity.accept=[{accepted}]")
    assert [cause["kind"] for cause in result["divergence"]["causes"]] == [left]


def test_nothing_learned_is_no_pass(check):
    result = check(*models("tiny", "tiny"), "optimizer.lr=0")
    assert result["verdict"] == "inconclusive"
    assert "Nothing was learned" in result["summary"]


def test_a_random_reference_cannot_widen_the_tolerance_into_a_pass(check):
    result = check(*models("noisy", "tiny"))
    assert result["verdict"] == "inconclusive"
    assert re.search(r"does not repeat its own forward pass at dense\S* / 4\.", result["summary"])


def test_the_same_overflow_on_both_sides_is_no_pass(check):
    result = check(*models("tiny", "tiny"), "optimizer.name=sgd", "optimizer.lr=1e300")
    assert result["verdict"] == "fail"
    assert "NaN or infinity" in result["divergence"]["cause"]


def test_without_float64_single_steps_are_checked_in_float32(check):
    right = check(*models("float32_only", "tiny"))
    assert_passes(right)
    assert right["precision"] == "float32"
    assert "float64 is not available" in right["warnings"][0]
    assert "weaker tolerance" in right["warnings"][1]
    wrong = check(*models("float32_only", "tiny"), factory("optimizer.torch", "faulty", "adam"))
    assert "epsilon" in wrong["divergence"]["cause"]


def test_parallel_layers_in_another_order_pair_by_themselves_or_by_hand(check):
    keys = models("branches", "Branches")
    assert_passes(check(*keys))
    assert_passes(check(*keys, "model.pairs={gate: b, value: a}"))
    assert check(*keys, "model.pairs={gate: a, value: b}")["verdict"] == "fail"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (
            models("net", "without_a_bias", "faulty"),
            r"dense bias: present in tf and absent in torch\n +dense\S* / last\n",
        ),
        (models("with_a_slope", "tiny"), r"slope/alpha in tf"),
    ],
)
def test_a_layer_without_a_partner_is_named(check, arguments, named):
    with pytest.raises(InputError, match=named):
        check(*arguments)
