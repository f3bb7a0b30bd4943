"""Finding what a loss divides by, and weighting the workers' losses with it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinrun.shared.config.loading import load
from twinrun.shared.data.dataset import Dataset, Split
from twinrun.shared.train.divisor import NOT_A_MEAN, Divisor, find_divisor
from twinrun.shared.train.plan import Plan

_draw = np.random.default_rng(0)
TOKENS = _draw.integers(1, 9, (40, 5)) * (np.arange(5) < _draw.integers(1, 6, (40, 1)))
LABELS = _draw.integers(0, 4, (40, 5))
LABELS[17, 2] = LABELS[30:33] = -1
WEIGHTS = _draw.uniform(0.1, 3, 40)
TERMS = _draw.uniform(size=(40, 5))
CLASS_WEIGHTS = (1.0, 2.0, 0.5, 3.0)
SPLIT = Split(TOKENS, LABELS, WEIGHTS)
DATA = Dataset(SPLIT, SPLIT, "loaded", None, 0.0, 1.0, "", [], ["labels"])
DECLARED = [Divisor(ignored=-1, class_weights=CLASS_WEIGHTS)]
COUNTED = {
    "samples": np.ones((40, 5)),
    "labels": LABELS != -1,
    "tokens": TOKENS != 0,
    "weights": np.ones((40, 5)) * WEIGHTS[:, None],
    "weighted tokens": (TOKENS != 0) * WEIGHTS[:, None],
    "class weights": np.take(CLASS_WEIGHTS, LABELS) * (LABELS != -1),
}


def loss_over(kind):
    return lambda rows: (TERMS * COUNTED[kind])[rows].sum() / COUNTED[kind][rows].sum()


@pytest.mark.parametrize("kind", COUNTED)
@given(st.integers(2, 5), st.integers(1, 3), st.integers(1, 4), st.integers(1, 30))
def test_the_parts_losses_add_up_to_the_whole_batchs(kind, workers, passes, size, step):
    loss = loss_over(kind)
    divisor, warnings = find_divisor(DATA, loss, 1e-6, DECLARED)
    assert not warnings
    assert (divisor is None) == (kind == "samples")
    keys = (
        f"layout.workers={workers}",
        f"train.backward_passes={passes}",
        f"train.batch_size={size}",
    )
    plan = Plan(load(keys), 40)
    if not COUNTED[kind][plan.samples(step)].any():
        return
    batches = [plan.batch(step, rank, DATA, [], divisor) for rank in range(workers)]
    parts = [part for batch in batches for part in batch.passes()]
    total = sum(part.loss_share * loss(part.indices[0]) for part in parts)
    assert total == pytest.approx(loss(plan.samples(step)), rel=1e-12)


def test_a_loss_that_is_no_mean_is_said_to_depend_on_the_layout():
    def dice(rows):
        return 1 - (TERMS[rows] ** 2).sum() / (TERMS[rows].sum() + 1)

    assert find_divisor(DATA, dice, 1e-6) == (None, [NOT_A_MEAN])


@given(st.integers(0, 10**6))
def test_a_plain_mean_is_never_taken_for_another(seed):
    random = np.random.default_rng(seed)
    split = Split(random.normal(size=(40, 2)), random.integers(0, 3, 40))
    data = Dataset(split, split, "loaded", 3, 0.0, 1.0, "", [], ["labels"])
    terms = random.uniform(size=40)
    assert find_divisor(data, lambda rows: terms[rows].mean(), 1e-6) == (None, [])
