"""The weights that a model makes or loads itself are compared before twinrun replaces them."""

from pathlib import Path

import numpy as np
import pytest

from tests.ports import pretrained
from tests.verdicts import (
    LIGHTNING,
    TWO_STEPS,
    assert_fails,
    assert_inconclusive,
    assert_passes,
    findings,
    pair,
)
from twinrun.shared.train.run_folder import load_tensors

ACCEPTED = "parity.accept=[initializers]"


def test_a_frozen_table_with_the_same_values(check, data):
    assert_passes(check(*pair("frozen_table", "frozen_table"), data["tokens"], TWO_STEPS))


@pytest.mark.parametrize(
    ("candidate", "words"),
    [("table_shifted_by_a_row", "in another order"), ("table_of_other_values", "other values")],
)
def test_a_frozen_table_that_differs_cannot_be_accepted(check, data, candidate, words):
    result = check(*pair("frozen_table", candidate), data["tokens"], TWO_STEPS, ACCEPTED)
    assert_fails(result, "frozen_values", words, "the embeddings of words")


def test_batchnorm_frozen_with_eval(check, data):
    keys = data["vectors"], TWO_STEPS, LIGHTNING
    assert_passes(check(*pair("frozen_norm", "lit_frozen_norm"), *keys))
    result = check(*pair("frozen_norm", "lit_norm_with_deviations"), *keys)
    assert_fails(result, "frozen_values", "moving_variance")


def test_a_plain_loop_wakes_batchnorm_that_eval_froze(check, data):
    result = check(*pair("frozen_norm", "frozen_norm"), data["vectors"], TWO_STEPS)
    assert_fails(result, "batchnorm_frozen")
    assert any("built in eval mode" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("models", "kind", "tensor", "values"),
    [
        (
            ("frozen_table", "table_of_other_values"),
            "tokens",
            "embedding_1/embeddings",
            (pretrained.TABLE, pretrained.TABLE + 0.01),
        ),
        (
            ("frozen_norm", "lit_norm_with_deviations"),
            "vectors",
            "batch_norm_1/moving_variance",
            (pretrained.VARIANCE, pretrained.VARIANCE**0.5),
        ),
    ],
    ids=["values", "statistics"],
)
def test_compare_fails_on_what_is_frozen_and_keeps_it(compare, data, models, kind, tensor, values):
    result = compare(*pair(*models), data[kind], TWO_STEPS)
    assert result["verdict"] == "fail"
    assert "frozen has other values in torch" in findings(result)["inspection", "fail"]
    for run, expected in zip(result["runs"].values(), values, strict=True):
        weights = load_tensors(Path(run["folders"][-1]) / "weights.safetensors")
        np.testing.assert_array_equal(weights[tensor], expected)


@pytest.fixture
def against_loaded(check, data):
    def run(candidate, *arguments):
        return check(*pair("loaded", candidate), data["pictures"], TWO_STEPS, *arguments)

    return run


@pytest.mark.parametrize("candidate", ["converted", "flattened_as_keras"])
def test_weights_converted_rightly(against_loaded, candidate):
    result = against_loaded(candidate, "model.init=own")
    assert_passes(result)
    assert "the initial weights" in result["scope"]["yours"]


def test_weights_not_reordered_after_a_flatten(against_loaded):
    result = against_loaded("not_reordered", "model.init=own")
    assert_fails(result, "weights_order", "the same values in another order")
    assert "After a flatten" in result["divergence"]["fix"]


def test_weights_not_converted_at_all(against_loaded):
    assert_fails(against_loaded("unconverted", "model.init=own"), "weights", "and 3 more")


def test_keras_loads_trainable_weights_that_the_port_lacks(against_loaded):
    assert_inconclusive(
        against_loaded("unconverted"), "Keras loads or sets weights", "model.init=keras"
    )
    assert_passes(against_loaded("converted"))
    assert_passes(against_loaded("unconverted", "model.init=keras"))


def test_copying_keras_weights_does_not_mend_a_wrong_conversion(against_loaded):
    assert_inconclusive(against_loaded("not_reordered", "model.init=keras"), "model.init=own")


@pytest.mark.parametrize(
    ("candidate", "how"),
    [("zero_kernel", "a constant on one side"), ("wide_kernel", "over 10 times")],
)
def test_a_gross_initializer_is_inconclusive_unless_accepted(check, data, candidate, how):
    keys = *pair("mlp", candidate), data["vectors"], TWO_STEPS
    assert_inconclusive(check(*keys), "the kernel of hidden / body", how, ACCEPTED)
    assert_passes(check(*keys, ACCEPTED), "initializers")


def test_pytorchs_default_initializers_are_only_a_warning(check, data):
    result = check(*pair("mlp", "mlp"), data["vectors"], TWO_STEPS)
    assert_passes(result)
    assert any("The initializers differ for" in warning for warning in result["warnings"])
