"""What a few ordinary steps would not show: rare classes, a short batch, and late differences."""

import numpy as np
import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from tests.support import result_in
from tests.verdicts import TWO_STEPS, assert_fails, assert_passes, given, pair
from twinrun.shared.config.schema import Config, LayoutConfig, TrainConfig
from twinrun.shared.data.dataset import Dataset, Split
from twinrun.shared.errors import InputError
from twinrun.shared.parity.tracing.batches import samples_of_steps
from twinrun.shared.train.plan import Plan


@st.composite
def configs(draw):
    train = TrainConfig(
        batch_size=draw(st.integers(1, 12)),
        backward_passes=draw(st.integers(1, 2)),
        steps_per_epoch=draw(st.none() | st.integers(1, 5)),
    )
    layout = LayoutConfig(workers=draw(st.integers(1, 3)))
    return Config(seed=draw(st.integers(0, 9)), train=train, layout=layout)


def with_targets(targets, classes):
    split = Split(np.zeros((len(targets), 1)), targets)
    return Dataset(split, split, "vector", classes, 0.0, 1.0, "", [])


@for_all(
    configs(), st.lists(st.sampled_from([1, 2, 60]), min_size=2, max_size=20), st.integers(1, 6)
)
def test_the_steps_hold_every_class_and_a_short_batch(config, counts, steps):
    labels = np.repeat(np.arange(len(counts)), counts)
    plan = Plan(config, len(labels))
    batches = samples_of_steps(plan, with_targets(labels, len(counts)), steps)
    assert set(labels[np.concatenate(batches)]) == set(labels)

    sizes = [len(batch) for batch in batches]
    planned = [len(plan.samples(step + 1)) for step in range(len(batches))]
    assert len(batches) == steps or sum(planned[:-1]) <= len(counts) < sum(planned)
    assert len(batches) >= steps
    assert sizes[:-1] == planned[:-1]
    shortened = config.train.batch_size > 2 and min(planned) == plan.global_batch
    assert sizes[-1] == planned[-1] - shortened
    assert min(sizes) < plan.global_batch or config.train.batch_size <= 2

    usual = np.concatenate([plan.samples(step + 1) for step in range(len(batches))])[: sum(sizes)]
    absent = set(labels) - set(labels[usual])
    assert (np.concatenate(batches) != usual).sum() == len(absent)


@for_all(configs(), st.integers(2, 200), st.sampled_from([(), (3,), (2, 2)]), st.integers(1, 6))
def test_a_regressions_steps_hold_its_extreme_targets(config, count, shape, steps):
    targets = np.random.default_rng(count).normal(size=(count, *shape))
    batches = samples_of_steps(Plan(config, count), with_targets(targets, None), steps)
    held = targets[np.concatenate(batches)]
    assert (held.min(), held.max()) == (targets.min(), targets.max())


@for_all(configs(), st.integers(2, 200), st.integers(1, 6))
def test_the_steps_hold_each_inputs_extremes_and_still_every_class(config, count, steps):
    draw = np.random.default_rng(count)
    ids, series = draw.integers(0, [50, 900], (count, 2)), draw.normal(size=(count, 3, 2))
    labels = draw.integers(0, 5, count)
    split = Split({"ids": ids, "series": series}, labels)
    plan, data = Plan(config, count), Dataset(split, split, "loaded", 5, 0.0, 1.0, "", [])
    batches = samples_of_steps(plan, data, steps)
    held = np.concatenate(batches)
    for field in (*ids.T, series):
        assert (field[held].min(), field[held].max()) == (field.min(), field.max())
    assert set(labels[held]) == set(labels)
    # The candidate is given the number of steps that the reference came to.
    assert np.array_equal(np.concatenate(samples_of_steps(plan, data, len(batches))), held)


@for_all(configs(), st.integers(1, 60), st.integers(0, 30))
def test_the_samples_that_are_counted_are_those_trained_on(config, count, steps):
    plan = Plan(config, count)
    assert plan.samples_in(steps) == sum(len(plan.samples(step + 1)) for step in range(steps))


def test_a_weight_on_a_class_of_one_in_500(check, data):
    keys = *pair("one_output", "one_output"), data["rare"], TWO_STEPS
    result = check(*keys, *given("loss", candidate="weighted_positives"))
    assert_fails(result, "loss", "class 1 weighted by 20 in torch")
    assert_passes(check(*keys, *given("loss", candidate="binary_entropy")))


def test_a_table_that_is_a_row_short_for_an_id_of_one_in_500(check, data):
    keys = data["rare_id"], TWO_STEPS
    wrong = check(*pair("table", "wrapping_table"), *keys)
    assert wrong["verdict"] == "fail"
    assert wrong["divergence"]["stage"] == "forward"
    assert_passes(check(*pair("table", "sparse_table"), *keys))


def test_a_loss_divided_by_a_fixed_batch_size(check, data):
    keys = *pair("mlp", "mlp"), data["vectors"], TWO_STEPS
    result = check(*keys, *given("loss", candidate="divided_by_16"))
    assert_fails(result, "loss", "divided by a fixed batch size of 16 in torch")
    assert_passes(check(*keys, *given("loss", candidate="entropy")))


def test_an_l1_loss_that_broadcasts_while_all_outputs_are_below_all_targets(check, data):
    keys = *pair("one_output", "one_output"), data["prices"], TWO_STEPS
    wrong = check(*keys, *given("loss", "absolute_error", "l1"))
    assert_fails(wrong, "loss", "absolute error broadcast from (N,1) and (N,)")
    assert wrong["divergence"]["stage"] == "probe"
    assert any("torch warns: Using a target size" in warning for warning in wrong["warnings"])
    right = check(*keys, *given("loss", "absolute_error", "squeezed_l1"))
    assert_passes(right)
    assert not any("warns" in warning for warning in right["warnings"])


@pytest.mark.parametrize(
    ("reference", "wrong", "steps", "kind", "words"),
    [
        ("amsgrad", "adam", 1, "amsgrad", "True in tf and False in torch"),
        ("amsgrad", "adam", 5, "amsgrad", "True in tf and False in torch"),
        ("clipped_norm", "sgd", 1, "clipping", "off in torch"),
        ("late_drop", "sgd", 2, "schedule", "at step 32001 it is 0.005 in tf and 0.05 in torch"),
    ],
)
def test_an_optimizer_that_differs_later(check, data, reference, wrong, steps, kind, words):
    keys = *pair("mlp", "mlp"), data["vectors"], f"train.max_steps={steps}"
    assert_fails(check(*keys, *given("optimizer", reference, wrong)), kind, words)
    assert_passes(check(*keys, *given("optimizer", reference, reference)))


def test_a_cap_that_keras_declares(check, data):
    result = check(*pair("capped", "clamped_below"), data["vectors"], TWO_STEPS)
    assert_fails(result, "activation", "relu6 in tf")
    assert_passes(check(*pair("capped", "capped"), data["vectors"], TWO_STEPS))


def test_a_cap_that_only_large_activations_meet(check, data):
    result = check(*pair("mlp", "capped_by_hand"), data["vectors"], TWO_STEPS)
    assert_fails(result, "activation", "once activations are large")
    assert result["divergence"]["stage"] == "probe"
    assert_passes(check(*pair("mlp", "clamped_below"), data["vectors"], TWO_STEPS))


@pytest.mark.parametrize(("size", "warned"), [(240, False), (241, True)])
def test_a_batch_larger_than_the_data_is_warned_of(warm, data, tmp_path, size, warned):
    keys = *pair("mlp", "mlp"), data["vectors"], f"train.batch_size={size}", f"out={tmp_path}"
    warm.command("run", "framework=torch", *keys)
    warnings = result_in(tmp_path)["warnings"]
    assert any("is all of the 240 training samples" in each for each in warnings) == warned


def test_bench_refuses_a_batch_larger_than_the_data(warm, data, tmp_path):
    keys = *pair("mlp", "mlp"), data["vectors"], "bench.batch_sizes=[16,241]", f"out={tmp_path}"
    with pytest.raises(InputError, match="241 is larger than the 240 training samples"):
        warm.command("bench", "frameworks=[tf,torch]", *keys)
