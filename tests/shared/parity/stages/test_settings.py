import pytest

from tests.shared.parity.traces import (
    check,
    failure,
)


@pytest.mark.parametrize(
    ("difference", "kind"),
    [
        ({"activation": "relu6"}, "activation"),
        ({"info": {"low_precision": ["bfloat16 weights"]}}, "precision"),
        ({"described": {"fused_dropout": {"dense_2": 0.5}}}, "dropout_rate"),
        ({"options": {"clipvalue": 100.0}}, "clipping"),
    ],
)
def test_a_declared_difference_fails_though_no_step_shows_it(difference, kind):
    verdict = check(**difference)
    assert failure(verdict) == ("settings", kind)
    assert {each.stage for each in verdict.measures if each.differs} == {"settings"}
