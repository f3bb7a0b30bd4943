import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinrun.shared.config.loading import load
from twinrun.shared.config.schema import Config, LayoutConfig, TrainConfig
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import DropoutSite, Flow
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Plan, shard


def plan_of(samples, batch, workers, seed=0, **train):
    layout, train = LayoutConfig(workers=workers), TrainConfig(batch_size=batch, **train)
    return Plan(Config(seed=seed, layout=layout, train=train), samples)


@given(st.integers(0, 300), st.integers(1, 17))
def test_shards_cover_a_batch_once_and_evenly(size, workers):
    shards = [shard(size, rank, workers) for rank in range(workers)]
    assert [row for rows in shards for row in rows] == list(range(size))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@given(st.integers(1, 90), st.integers(1, 20), st.integers(1, 4), st.integers(0, 2))
def test_an_epoch_holds_each_sample_once(samples, batch, workers, epoch):
    plan = plan_of(samples, batch, workers)
    steps = range(epoch * plan.steps_per_epoch + 1, (epoch + 1) * plan.steps_per_epoch + 1)
    assert sorted(np.concatenate([plan.samples(step) for step in steps])) == list(range(samples))


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 3))
def test_a_stream_has_full_batches_and_whole_passes(samples, batch, workers):
    plan = plan_of(samples, batch, workers, steps_per_epoch=7)
    batches = [plan.samples(step) for step in range(1, samples + 1)]
    assert {len(each) for each in batches} == {batch * workers}
    passes = np.sort(np.concatenate(batches).reshape(-1, samples))
    assert (passes == np.arange(samples)).all()


def test_each_pass_and_each_seed_has_its_own_order():
    orders = [plan_of(50, 50, 1, seed).samples(step) for seed in (0, 1) for step in (1, 2)]
    assert len({tuple(order) for order in orders}) == 4


def site_of(name, rate, size, draws="mask"):
    return DropoutSite(name=name, rate=rate, size=size, input=Flow(), draws=draws)


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 23), st.integers(1, 10**6))
def test_a_worker_gets_its_rows_of_the_global_mask(rows, workers, size, step):
    def mask(part):
        return rng.keep_mask(3, step, site_of("site", 0.5, size), part)

    parts = filter(None, (shard(rows, rank, workers) for rank in range(workers)))
    assert (np.concatenate(list(map(mask, parts))) == mask(range(rows))).all()


def test_masks_drop_the_rate_and_are_independent():
    masks = [
        rng.keep_mask(0, step, site_of(site, 0.25, 500), range(400))
        for step, site in ((1, "a"), (2, "a"), (1, "b"))
    ]
    assert masks[0].mean() == pytest.approx(0.75, abs=0.005)
    for other in masks[1:]:
        assert (masks[0] & other).mean() == pytest.approx(0.75**2, abs=0.005)


@pytest.mark.parametrize(
    ("experiment", "samples", "workers", "per_epoch", "steps", "last_rate"),
    [
        ("mnist_cnn", 60_000, 1, 500, 12_000, 0.001),
        ("mnist_cnn", 60_000, 3, 166, 3_984, 0.003),
        ("alexnet", 60_000, 1, 1_875, 5_625, 1.0),
        ("alexnet_small", 60_000, 2, 1_875, 3_750, 2.0),
        ("fashion_cnn", 55_000, 2, 215, 2_150, 0.02),
        ("quickstart", 6_000, 2, 24, 72, 0.002),
    ],
)
def test_the_built_in_schedules(experiment, samples, workers, per_epoch, steps, last_rate):
    plan = Plan(load([f"experiment={experiment}", f"layout.workers={workers}"]), samples)
    assert (plan.steps_per_epoch, plan.steps) == (per_epoch, steps)
    assert plan.rate(steps) == pytest.approx(last_rate)


def test_the_rate_warms_up_as_horovods_does():
    config = load(["experiment=mnist_cnn", "layout.workers=4"])
    for epoch, batch in ((0, 0), (1, 60), (2, 124), (3, 0)):
        expected = 0.001 * (min(epoch + (batch + 1) / 125, 3) * 3 / 3 + 1)
        assert Plan(config, 60_000).rate(epoch * 125 + batch + 1) == pytest.approx(expected)
    flat = dataclasses.replace(config.optimizer, scale_with_workers=False)
    assert set(Plan(dataclasses.replace(config, optimizer=flat), 60_000).rates(500)) == {0.001}


def test_a_layout_that_leaves_no_step_is_refused():
    with pytest.raises(InputError, match="leaves no step"):
        _ = Plan(load(["experiment=mnist_cnn", "layout.workers=501"]), 60_000).steps


def test_noise_has_its_distribution_and_a_uniform_draw_gives_the_mask():
    def drawn(rate, draws):
        return rng.keep_mask(0, 1, site_of("a", rate, 500, draws), range(400))

    normal = drawn(0.0, "normal")
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.01)
    assert np.mean(abs(normal) > 2) == pytest.approx(0.0455, abs=0.003)
    assert np.array_equal(drawn(0.0, "uniform") >= 0.3, drawn(0.3, "mask"))


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8))
def test_a_samples_noise_in_evaluation_does_not_depend_on_its_batch(rows):
    sites = [site_of("a", 0.0, 3, "normal")]
    (whole,) = rng.evaluation_noise(0, sites, np.arange(51))
    assert np.array_equal(rng.evaluation_noise(0, sites, np.array(rows))[0], whole[rows])
