"""Ways of writing a model that twinrun has to see through, in right ports and in wrong ones."""

import numpy as np
import pytest

from tests.support import factory
from tests.verdicts import TWO_STEPS, assert_fails, assert_inconclusive, assert_passes, given, pair


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("dropped", "Checkpointed"),
        ("dropped", "checkpointed_reentrant"),
        ("dropped", "scripted"),
        ("several_dropouts", "rising_rates"),
        ("several_dropouts", "falling_rates"),
        ("branches", "Branches"),
    ],
)
def test_a_right_port(check, data, reference, candidate):
    assert_passes(check(*pair(reference, candidate), data["vectors"], TWO_STEPS))


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        ("branches", "copied_branches", "a copy of the parallel"),
        ("identity", "not_the_identity", "repeated values on one side only"),
        ("branches_dropped", "branches_dropped", "same side of the concatenation"),
    ],
)
def test_what_is_no_pass_and_no_fault(check, data, reference, candidate, words):
    assert_inconclusive(check(*pair(reference, candidate), data["vectors"], TWO_STEPS), words)


def test_a_wrong_loss_is_named_under_reentrant_checkpointing(check, data):
    summed = factory("loss.torch", "faulty", "summed_loss")
    port = pair("dropped", "checkpointed_reentrant")
    assert_fails(check(*port, summed, data["vectors"], TWO_STEPS), "loss")


def test_a_gradient_with_no_known_cause_fails_under_reentrant_checkpointing(check, data):
    port = pair("dropped", "checkpointed_with_another_backward")
    result = check(*port, data["vectors"], TWO_STEPS)
    assert_fails(result, "unknown")
    assert result["divergence"]["stage"] == "gradient"


def test_a_reference_may_use_reentrant_checkpointing(check, data):
    port = pair("dropped", "checkpointed_reentrant")
    assert_passes(check(*port, data["vectors"], TWO_STEPS, "frameworks=[torch,tf]"))


def test_dropout_that_is_seeded_in_every_pass(check, data):
    assert_fails(check(*pair("dropped", "reseeded"), data["vectors"], TWO_STEPS), "dropout_seed")


def test_other_masks_than_a_recurrent_layers_own(check, data):
    keys = data["series"], TWO_STEPS
    assert_fails(check(*pair("gru_dropout", "gru_drops_steps"), *keys), "dropout_axis")
    result = check(*pair("gru_dropout", "gru_drops_anew_at_each_step"), *keys)
    assert_inconclusive(result, "one mask for all time steps")


def test_a_head_that_only_keras_keeps_in_float32(check, data):
    result = check(*pair("float32_head", "Autocast"), data["vectors"], TWO_STEPS)
    assert_fails(result, "precision", "net.top is full in tf and mixed bfloat16")


def test_a_bias_at_the_targets_mean_keeps_the_steps_finite(check, data):
    keys = data["prices"], "precision=float32", *given("optimizer", "sgd", "sgd")
    assert_passes(check(*pair("offset", "offset"), *keys, "train.max_steps=3"))


@pytest.mark.parametrize("reference", ["frozen_table", "stopped_table"])
def test_a_table_that_gets_no_gradient_is_frozen(check, data, reference):
    keys = data["tokens"], TWO_STEPS, "optimizer.name=adamw"
    assert_passes(check(*pair(reference, "detached_table"), *keys))
    for candidate in ("detached_table_of_other_values", "other_table_without_gradient"):
        assert_fails(check(*pair(reference, candidate), *keys, "model.init=keras"), "frozen_values")


def test_kerass_loss_applies_the_outputs_mask(check, tmp_path):
    tokens = np.random.default_rng(0).integers(0, 4, (100, 12))
    np.savez(tmp_path / "steps.npz", x=tokens, y=tokens[..., None] / 3)
    keys = *pair("masked_steps", "each_step"), f"data.path={tmp_path}/steps.npz", TWO_STEPS
    assert_inconclusive(check(*keys), "no match for that loss")
    assert check(*keys, *given("loss", candidate="mse"))["divergence"]["stage"] == "loss"
    assert_passes(check(*keys, *given("loss", candidate="masked_mse")))


def test_mirrored_replicas_can_be_the_reference(check, data):
    keys = "frameworks=[tf_mirrored,torch_ddp]", "layout.workers=2", data["vectors"], TWO_STEPS
    assert_passes(check(*pair("batch_norm", "batch_norm"), *keys))


def idiom(reference, candidate):
    return pair(reference, candidate)[0], factory("model.torch", "judged_idioms", candidate)


def test_stochastic_depth_as_a_factor(check, data):
    assert_passes(check(*idiom("stochastic_depth", "StochasticDepth"), data["vectors"], TWO_STEPS))


def test_clipnorm_goes_by_kerass_tensors(check, data):
    keys = *idiom("self_attention", "SelfAttention"), data["series"], "optimizer.clipnorm=0.1"
    assert_passes(check(*keys, TWO_STEPS))
    result = check(*keys, TWO_STEPS, *given("optimizer", candidate="clipping_adam"))
    assert_fails(result, "clipping", "has other tensors in PyTorch")


def test_a_train_override_that_never_leaves_eval_mode(check, data):
    result = check(*idiom("dropped", "stays_in_eval"), data["vectors"], TWO_STEPS)
    assert_fails(result, "dropout_missing")


def test_a_formula_that_overflows_in_float32(check, tmp_path):
    x = np.random.default_rng(0).normal(scale=100, size=(100, 6))
    np.savez(tmp_path / "large.npz", x=x, y=x[:, :3].argmax(axis=1))
    keys = f"data.path={tmp_path}/large.npz", TWO_STEPS
    assert_passes(check(*idiom("softplus", "softplus"), *keys))
    assert_inconclusive(check(*idiom("softplus", "naive_softplus"), *keys), "In float32, exp")


def test_the_wrong_gate_starts_open(check, data):
    assert_passes(check(*idiom("lstm", "Lstm"), data["series"], TWO_STEPS))
    result = check(*idiom("lstm", "opens_the_input_gate"), data["series"], TWO_STEPS)
    assert_inconclusive(result, "at other places")


def test_a_sigmoid_that_the_port_leaves_to_its_loss(check, tmp_path):
    x = np.random.default_rng(0).uniform(size=(100, 5, 6, 3))
    np.savez(tmp_path / "masks.npz", x=x, y=(x > 0.5) * 0.9)
    keys = *pair("many_labels", "recolouring"), f"data.path={tmp_path}/masks.npz", TWO_STEPS
    assert_passes(check(*keys, *given("loss", candidate="binary_entropy")))
    assert check(*keys, *given("loss", candidate="mse"))["divergence"]["stage"] == "loss"


@pytest.mark.parametrize("loss", ["dice", "permuting_dice"])
def test_a_loss_that_would_be_lower_if_its_target_broadcast(check, tmp_path, loss):
    x = np.random.default_rng(0).uniform(size=(100, 5, 6, 3))
    np.savez(tmp_path / "masks.npz", x=x, y=(x[..., :1] > 0.5) * 0.9)
    keys = f"data.path={tmp_path}/masks.npz", TWO_STEPS, *given("loss", "dice", loss)
    assert_passes(check(*idiom("segmenting", "segmenting"), *keys))


def test_a_check_replaces_native_initial_weights_too(check, data):
    keys = data["vectors"], TWO_STEPS, "semantics=native", "optimizer.name=sgd"
    assert_passes(check(*pair("mlp", "mlp"), *keys))
    assert_inconclusive(check(*pair("mlp", "zero_kernel"), *keys), "differ grossly")
