"""`compare` passes no tie that shows nothing, and fails no port that is right."""

import pytest

from tests.verdicts import TWO_STEPS, assert_passes, findings, given, pair

IMAGE_LOSSES = pytest.mark.parametrize("loss", [None, "mse", "permuting_mse"])


def test_a_tie_at_the_majority_class_shows_nothing(compare, data):
    keys = *pair("one_output", "one_output"), data["rare"], "train.epochs=2"
    result = compare(*keys, *given("optimizer", "sgd", "biases_only"))
    assert [run["accuracy"] for run in result["runs"].values()] == pytest.approx([0.998] * 2)
    assert result["verdict"] == "inconclusive"
    assert list(found := findings(result)) == [("learning", "inconclusive")]
    assert "majority class's 99.80%" in found["learning", "inconclusive"]


@IMAGE_LOSSES
def test_image_targets_in_a_check(check, data, loss):
    keys = *pair("recolouring", "recolouring"), data["recoloured"], "data.task=regression"
    assert_passes(check(*keys, TWO_STEPS, *given("loss", candidate=loss)))


@IMAGE_LOSSES
def test_image_targets_are_learned(compare, data, loss):
    keys = *pair("recolouring", "recolouring"), data["recoloured"], "data.task=regression"
    result = compare(*keys, "optimizer.lr=0.1", "train.epochs=4", *given("loss", candidate=loss))
    assert_passes(result)
    assert result["runs"]["torch"]["loss"] < 0.02  # The noise is 0.01, and the variance 0.09.


def test_an_l2_penalty_against_weight_decay(compare, data):
    keys = *pair("penalized", "linear"), data["line"], "train.epochs=4"
    right = compare(*keys, *given("optimizer", "sgd", "decayed"))
    assert_passes(right)
    assert right["runs"]["tf"]["loss"] > 1.2 * right["runs"]["torch"]["loss"]
    wrong = compare(*keys, *given("optimizer", "sgd", "overdecayed"))
    assert list(findings(wrong)) == [("equivalence", "fail")]
