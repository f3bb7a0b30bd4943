import numpy as np

from tests.shared.parity.traces import (
    check,
    failure,
)


def test_another_activation_is_found_at_the_layer_after_it():
    verdict = check(activation="tanh")
    assert failure(verdict) == ("forward", "activation")
    assert (
        verdict.divergence.cause
        == "the activation before my_dense2 is relu in tf and tanh in torch"
    )


def test_another_epsilon_is_found_at_its_layer():
    verdict = check(epsilon=1e-5)
    assert failure(verdict) == ("forward", "batchnorm_epsilon")
    assert verdict.divergence.layer == "batch_norm_1"
    assert verdict.divergence.fix == "Give BatchNorm eps=0.001."


def test_a_constant_that_is_rounded_to_float32_is_no_difference():
    assert check(epsilon=float(np.float32(1e-3))).verdict == "pass"


def test_a_difference_in_evaluation_mode_alone_is_found():
    verdict = check(
        evaluation=lambda logits: logits * 1.001, described={"dropout_in_evaluation": ["0.1"]}
    )
    assert failure(verdict) == ("evaluation", "dropout_in_evaluation")
