import numpy as np
import pytest

from tests.shared.parity.traces import (
    check,
    cross_entropy,
    failure,
)


def test_a_cap_that_only_large_activations_reach_is_found():
    verdict = check(cap=6)
    assert failure(verdict) == ("probe", "activation")
    assert "once activations are large" in verdict.divergence.cause


@pytest.mark.parametrize("late_loss", [0.1, np.nan])
def test_a_loss_that_differs_only_near_the_targets_is_found(late_loss):
    verdict = check(loss=lambda x, y: loss if (loss := cross_entropy(x, y)) > 0.1 else late_loss)
    assert failure(verdict)[0] == "probe"
    assert verdict.divergence.tensor == "near the targets"
