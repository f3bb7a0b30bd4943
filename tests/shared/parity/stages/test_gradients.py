from dataclasses import replace

import numpy as np
import pytest

from tests.shared.parity.traces import (
    failure,
    initial_weights,
    traces_of,
    verdict_on,
)

KERNEL = "dense_2/kernel"


def changed(change):
    return traces_of(gradients=lambda found: found | {KERNEL: change(found[KERNEL])})


def one_element_off(gradient):
    return gradient + 1e-4 * (np.arange(gradient.size) == 7).reshape(gradient.shape)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (np.zeros_like, "no_gradient"),
        (lambda g: g / 2, "gradient_scale"),
        (one_element_off, "unknown"),
    ],
)
def test_a_wrong_gradient_is_found_and_the_update_is_not_blamed(change, kind):
    verdict = verdict_on(changed(change))
    assert failure(verdict) == ("gradient", kind)
    assert (verdict.divergence.layer, verdict.divergence.tensor) == ("dense_2", "kernel")


def test_a_penalty_on_one_side_is_given_its_size():
    verdict = verdict_on(changed(lambda gradient: gradient - 0.02 * initial_weights()[KERNEL]))
    assert failure(verdict) == ("gradient", "l2_penalty")
    assert "tf has an L2 penalty of 0.01 on the kernel of my_dense2" in verdict.divergence.cause


@pytest.mark.parametrize(("jump", "expected"), [(1e-4, "pass"), (1e-5, "fail")])
def test_a_kink_excuses_no_more_than_its_measured_jump(jump, expected):
    first, *_ = changed(one_element_off).candidate.steps
    traces = traces_of()
    backward = replace(first.backward, kink_jumps={KERNEL: jump})
    traces.candidate.steps[0] = replace(first, backward=backward)
    assert verdict_on(traces).verdict == expected
