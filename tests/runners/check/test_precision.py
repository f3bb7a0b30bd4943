"""Half precision on one side only is a finding, though a check widens it. Rounding is none."""

import pytest

from tests.support import factory
from tests.verdicts import TWO_STEPS, assert_fails, assert_passes, findings, pair


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        ("mlp", "bfloat16", "full in tf and bfloat16 weights in torch"),
        ("mlp", "Autocast", "full in tf and mixed bfloat16 in torch"),
        ("mixed", "mlp", "mixed bfloat16 in tf and full in torch"),
        ("mixed", "bfloat16", "mixed bfloat16 in tf and bfloat16 weights in torch"),
    ],
)
def test_precisions_that_differ(check, data, reference, candidate, words):
    assert_fails(check(*pair(reference, candidate), data["vectors"], TWO_STEPS), "precision", words)


@pytest.mark.parametrize(
    ("reference", "candidate", "widened"),
    [("mixed", "Autocast", "mixed bfloat16"), ("bfloat16", "bfloat16", "bfloat16 weights")],
)
def test_the_same_half_precision_on_both_sides(check, data, reference, candidate, widened):
    result = check(*pair(reference, candidate), data["vectors"], TWO_STEPS)
    assert_passes(result)
    assert result["precision"] == "float64"
    for side in ("Keras", "PyTorch"):
        assert f"the effect of {side}'s {widened}" in result["scope"]["not_looked_at"]


def test_compare_does_not_pass_what_it_widened(compare, data):
    result = compare(*pair("compiled", "bfloat16"), data["vectors"], "train.epochs=4")
    assert result["verdict"] == "inconclusive"
    assert list(findings(result)) == [("inspection", "inconclusive")]
    assert "bfloat16 weights in torch" in findings(result)["inspection", "inconclusive"]


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [("rescaled", "pass"), ("rescaled_in_float32", "pass"), ("rescaled_by_128", "fail")],
)
def test_a_rounded_constant_before_a_running_mean_that_cancels(check, candidate, verdict):
    data = factory("data.load", "applications/loaders", "centred_pixels")
    result = check(*pair("rescaled", candidate), data, TWO_STEPS)
    assert result["verdict"] == verdict, result["summary"]
