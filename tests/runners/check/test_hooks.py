"""What a port does around its optimizer: Lightning's hooks, the `trainer.*` keys, constraints."""

import pytest

from tests.support import factory
from tests.verdicts import TWO_STEPS, assert_fails, assert_inconclusive, assert_passes

CLIPPED = "trainer.gradient_clip_val=0.1"
THREE = "trainer.accumulate_grad_batches=3"


@pytest.fixture
def judge(check, data):
    def run(reference, candidate, *arguments):
        keras = factory("model.tf", "hooked_keras", reference)
        port = factory("model.torch", "hooked_lit", candidate)
        steps = () if THREE in arguments or "accumulating" in reference else (TWO_STEPS,)
        return check(keras, port, data["vectors"], *steps, *arguments)

    return run


@pytest.mark.parametrize(
    "keys",
    [
        ("by_norm", "by_norm"),
        ("by_norm", "by_hand"),
        ("by_value", "by_value"),
        ("by_norm", "Plain", CLIPPED),
        ("clipping_step", "by_norm"),
        ("seldom_clipping_step", "seldom"),
    ],
    ids=" ".join,
)
def test_clipping_alike_passes(judge, keys):
    assert_passes(judge(*keys))


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        ("by_norm", "Plain", "off in torch"),
        ("by_norm", "ClipsBeforeTheClosure", "off in torch"),
        ("by_norm", "by_larger_norm", "to 0.3 in torch"),
        ("by_norm", "by_value", "(clipvalue) to 0.01 in torch"),
        ("by_norm", "by_hand_in_part", "clip"),
        ("sgd", "by_hand_seldom", "off in tf"),
        ("clipping_step", "Plain", "train_step in tf clips"),
        ("clipping_step", "by_larger_norm", "train_step in tf clips"),
    ],
)
def test_clipping_otherwise_fails(judge, reference, candidate, words):
    assert_fails(judge(reference, candidate), "clipping", words)


def test_a_train_steps_clip_that_no_step_reaches_is_not_missed(judge):
    assert_inconclusive(judge("seldom_clipping_step", "Plain"), "With large weights")


def test_keras_clip_does_not_cover_up_the_trainers_in_a_matched_optimizer(judge):
    plain = factory("model.torch", "judged_torch", "mlp")
    assert_fails(judge("by_norm", "Plain", plain, "trainer.gradient_clip_val=0.3"), "clipping")


def test_hooks_that_need_a_trainer_keep_state_or_fail_are_not_run(judge):
    assert_inconclusive(
        judge("sgd", "Unrunnable"),
        "on_before_zero_grad. twinrun cannot run it, since it changes self.batches",
        "on_before_optimizer_step. twinrun cannot run it, since it reads self.global_step",
        "configure_gradient_clipping. It failed (TypeError",
        "on_train_batch_end. twinrun cannot run it, since it uses the step's outputs",
    )


def test_accumulation(judge):
    result = judge("accumulating", "by_norm", THREE)
    assert_passes(result)
    assert result["steps"] == 6
    assert_fails(judge("accumulating", "by_norm"), "gradient_accumulation_steps")
    other = "trainer.accumulate_grad_batches=5"
    assert_fails(judge("accumulating", "by_norm", other), "gradient_accumulation_steps")


@pytest.mark.parametrize("epoch", [4, 14], ids=["in the steps", "after them"])
def test_an_epoch_that_ends_between_two_updates_fails(judge, epoch):
    result = judge("accumulating", "by_norm", THREE, f"train.steps_per_epoch={epoch}")
    assert_fails(result, "accumulation", f"{epoch} batches are no multiple of 3")


def test_a_step_scheduler_counts_updates_where_keras_counts_batches(judge):
    assert_passes(judge("scheduled", "as_keras_counts", THREE))
    result = judge("scheduled", "counting_updates", THREE)
    assert_fails(result, "schedule", "0.0405 in tf and 0.05 in torch")


def test_two_workers_clip_their_combined_gradients(judge):
    keys = THREE, "train.max_steps=3", "layout.workers=2", "train.batch_size=8"
    assert_passes(judge("accumulating", "by_hand", *keys))


def test_a_train_step_that_clips_each_pass_leaves_a_doubt(judge):
    result = judge("clipping_step", "by_norm", "train.backward_passes=2")
    assert_inconclusive(result, "each worker's and each pass's own gradient")


@pytest.mark.parametrize("name", ["max_norm", "tight_max_norm", "non_negative"])
def test_a_constraint_is_proven(judge, name):
    assert_passes(judge(name, name))


@pytest.mark.parametrize(
    "keys",
    [
        ("max_norm", "tight_max_norm"),
        ("max_norm", "unit_norm"),
        ("max_norm", "after_the_next_forward"),
        ("tight_max_norm", "other_axis"),
        ("tight_max_norm", "max_norm", "parity.accept=[weight_constraint]"),
        ("sgd", "max_norm"),
    ],
    ids=" ".join,
)
def test_another_constraint_fails(judge, keys):
    assert_fails(judge(*keys), "weight_constraint", "the kernel of hidden / net.body")


@pytest.mark.parametrize("candidate", ["Plain", "before_the_update"])
def test_a_constraint_that_does_not_follow_the_update_leaves_the_doubt(judge, candidate):
    assert_inconclusive(judge("max_norm", candidate), "constraint on the weights of hidden")
