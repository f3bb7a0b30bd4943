import pytest

from tests.shared.parity.traces import (
    check,
    failure,
)


@pytest.mark.parametrize(
    ("difference", "kind"),
    [({"momentum": 0.1}, "batchnorm_momentum"), ({"variance": "unbiased"}, "batchnorm_variance")],
)
def test_a_difference_fails_unless_accepted(difference, kind):
    assert failure(check(**difference)) == ("statistics", kind)
    verdict = check(f"parity.accept=[{kind}]", **difference)
    assert (verdict.verdict, [each.name for each in verdict.accepted]) == ("pass", [kind])


def test_accepting_one_difference_does_not_hide_another():
    verdict = check("parity.accept=[batchnorm_variance]", variance="unbiased", momentum=0.8)
    assert failure(verdict) == ("statistics", "batchnorm_momentum")


def test_statistics_that_never_move_are_frozen():
    assert failure(check(momentum=1.0)) == ("statistics", "batchnorm_frozen")
