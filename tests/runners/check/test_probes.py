"""Faults that begin only once a model has trained, and right ports that look like them."""

import pytest

from tests.verdicts import TWO_STEPS, assert_fails, assert_inconclusive, assert_passes, given, pair


def test_a_cap_on_the_output_behind_a_saturating_layer(check, data):
    keys = data["line"], TWO_STEPS
    assert_passes(check(*pair("saturating", "saturating"), *keys))
    result = check(*pair("saturating", "output_capped"), *keys)
    assert_fails(result, "activation", "large", "a cap at 20 in torch")


def test_a_clip_from_zero_is_a_capped_relu(check, data):
    keys = data["vectors"], TWO_STEPS
    assert_passes(check(*pair("clipped_from_zero", "capped"), *keys))
    result = check(*pair("clipped_from_zero", "clamped_below"), *keys)
    assert_fails(result, "activation", "relu6 in tf")


def test_a_classifiers_loss_that_differs_once_it_is_sure(check, data):
    keys = *pair("shy", "one_output"), data["binary"], TWO_STEPS, "model.init=keras"
    assert_passes(check(*keys, *given("loss", "hinge", "hinge")))
    result = check(*keys, *given("loss", "hinge", "hinge_without_a_floor"))
    assert_fails(result, "loss", "near their targets")


@pytest.mark.parametrize(("candidate", "step"), [("clamping", 1), ("decays_later", 51)])
def test_an_optimizer_that_leaves_its_formula_later(check, data, candidate, step):
    keys = *pair("mlp", "mlp"), data["vectors"], *given("optimizer", "sgd", candidate)
    assert_fails(check(*keys), "optimizer_later", f"at its step {step}")


def test_a_rate_that_the_optimizers_own_step_sets(check, data):
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS
    assert_passes(check(*keys, *given("optimizer", "noam", "noam")))
    result = check(*keys, *given("optimizer", "sgd", "drops_in_its_step"))
    assert_fails(result, "schedule", "at step 5000")


@pytest.mark.parametrize("name", ["restarts", "decaying"])
def test_the_two_frameworks_own_forms_of_one_recipe(check, data, name):
    keys = data["vectors"], TWO_STEPS, *given("optimizer", name, name)
    assert_passes(check(*pair("mlp", "mlp"), *keys))


def test_a_cosine_that_rises_again_after_the_run(check, data):
    """An epoch has 15 steps, and the decay 45."""
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS, *given("optimizer", "cosine", "cosine")
    assert_inconclusive(check(*keys, "train.epochs=2"), "Set train.epochs")
    assert_passes(check(*keys, "train.epochs=3"))
    assert_fails(check(*keys, "train.epochs=4"), "schedule", "at step 47")


def test_a_rate_that_is_a_function_cannot_be_followed(check, data):
    keys = data["vectors"], TWO_STEPS, *given("optimizer", "rate_function", "sgd")
    assert_inconclusive(check(*pair("mlp", "mlp"), *keys), "LearningRateSchedule")


def test_a_floor_under_the_probabilities(check, data):
    keys = data["vectors"], TWO_STEPS, *given("loss", "entropy", "floored_entropy")
    assert_fails(check(*pair("mlp", "mlp"), *keys), "loss", "near their targets")
