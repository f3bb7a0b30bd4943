import pytest

from tests.shared.parity.traces import (
    check,
    failure,
    initial_weights,
)


def test_other_draws_of_one_initializer_pass_without_a_warning():
    verdict = check(weights=initial_weights(seed=1))
    assert (verdict.verdict, verdict.warnings) == ("pass", [])


def test_a_port_that_is_to_hold_the_same_weights_must():
    assert failure(check("model.init=own", weights=initial_weights(seed=1))) == (
        "weights",
        "weights",
    )


@pytest.mark.parametrize(
    ("after_flatten", "fix"), [([], "transposed"), (["dense_2/kernel"], "flatten")]
)
def test_reordered_weights_are_named(after_flatten, fix):
    weights = initial_weights()
    weights["dense_2/kernel"] = weights["dense_2/kernel"][::-1]
    verdict = check("model.init=own", weights=weights, described={"after_flatten": after_flatten})
    assert failure(verdict) == ("weights", "weights_order")
    assert fix in verdict.divergence.fix


def test_a_grossly_different_initializer_is_no_pass_unless_accepted():
    weights = initial_weights(seed=1, scale=20)
    verdict = check(weights=weights)
    assert verdict.verdict == "inconclusive"
    assert "a scale over 10 times the other" in verdict.reason
    assert check("parity.accept=[initializers]", weights=weights).verdict == "pass"
