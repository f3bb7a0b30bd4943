"""The reference updates as `fit` does: sparse gradients, constraints, clipping and loss scaling."""

import pytest

from tests.support import assert_same_losses
from tests.verdicts import (
    TWO_STEPS,
    assert_fails,
    assert_inconclusive,
    assert_passes,
    given,
    pair,
)


def test_a_dense_table_under_adam_fails_unless_accepted(check, data):
    keys = *pair("table", "table"), data["tokens"], TWO_STEPS
    result = check(*keys)
    assert_fails(result, "sparse_updates", "the sparse gradient of words")
    assert "sparse=True" in result["divergence"]["fix"]
    assert_passes(check(*keys, "parity.accept=[sparse_updates]"), "sparse_updates")


def test_accepting_sparse_updates_accepts_nothing_else(check, data):
    keys = *pair("table", "table"), data["tokens"], TWO_STEPS, "parity.accept=[sparse_updates]"
    assert_fails(check(*keys, *given("optimizer", candidate="amsgrad")), "amsgrad")


@pytest.mark.parametrize("candidate", ["table", "sparse_table"])
def test_plain_sgd_is_the_same_either_way(check, data, candidate):
    keys = data["tokens"], TWO_STEPS, *given("optimizer", "sgd", "sgd")
    assert_passes(check(*pair("table", candidate), *keys))


@pytest.mark.parametrize(
    "keys",
    [
        given("optimizer", candidate="adam"),
        ["train.backward_passes=2"],
        ["train.backward_passes=2", "layout.workers=2", "frameworks=[tf,torch,torch_ddp]"],
        ["layout.workers=2", "frameworks=[tf,torch,lightning,torch_ddp,tf_mirrored]"],
    ],
    ids=["one worker", "two passes", "two passes on two workers", "two workers"],
)
def test_a_sparse_table_with_a_keras_exact_optimizer(check, data, keys):
    assert_passes(check(*pair("table", "sparse_table"), data["tokens"], TWO_STEPS, *keys))


@pytest.mark.parametrize("framework", ["tf", "torch"])
def test_two_workers_train_a_table_as_one_does_at_twice_the_batch(warm, data, tmp_path, framework):
    keys = *pair("table", "sparse_table"), data["tokens"], "precision=float64", "optimizer.lr=0.05"
    keys += "optimizer.scale_with_workers=false", "train.max_steps=4"
    for workers in (1, 2):
        layout = f"layout.workers={workers}", f"train.batch_size={16 // workers}"
        out = f"out={tmp_path / str(workers)}"
        warm.command("run", f"framework={framework}", *keys, *layout, out)
    assert_same_losses(tmp_path / "2", tmp_path / "1")


def test_a_constraint_is_inconclusive_unless_accepted(check, data):
    keys = *pair("constrained", "mlp"), data["vectors"], TWO_STEPS
    result = check(*keys)
    assert_inconclusive(result, "constraint on the weights of hidden / body in tf")
    assert "unknown" not in result["summary"]
    assert_passes(check(*keys, "parity.accept=[weight_constraint]"), "weight_constraint")


def test_clipping_in_a_gradient_hook(check, data):
    keys = data["vectors"], TWO_STEPS, *given("optimizer", "clipped_values", "sgd")
    assert_passes(check(*pair("mlp", "clips_in_a_hook"), *keys))
    assert_fails(check(*pair("mlp", "clips_too_late"), *keys), "gradient_hook")
    assert_fails(check(*pair("mlp", "mlp"), *keys), "clipping", "off in torch")


def test_loss_scaling_changes_no_update(check, data):
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS
    assert_passes(check(*keys, *given("optimizer", "loss_scaled", "sgd")))
    result = check(*keys, *given("optimizer", "loss_scaled", "adam"))
    assert_fails(result, "optimizer rate", "SGD in tf and Adam in torch")
