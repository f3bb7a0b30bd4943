import numpy as np
import pytest
from scipy import stats

from runners.compare.equivalence import equivalence


@pytest.mark.parametrize(("seeds", "gap", "spread"), [(5, 0.5, 0.1), (3, -0.5, 0.05)])
def test_a_true_gap_at_the_margin_passes_at_most_as_often_as_the_level_allows(seeds, gap, spread):
    trials = np.random.default_rng(0).normal(gap, spread, (20_000, seeds))
    share = np.mean([equivalence(trial, 0.5).verdict == "pass" for trial in trials])
    print(f"passed {share:.2%} of {len(trials):,} trials")
    assert 0.04 < share <= 0.055


def test_the_interval_is_that_of_two_one_sided_tests():
    differences = [0.1, -0.2, 0.3, 0.0, 0.15]
    found, interval = (
        equivalence(differences, 0.5),
        stats.ttest_1samp(differences, 0).confidence_interval(0.9),
    )
    assert (found.low, found.high) == pytest.approx(tuple(interval))
    assert found.verdict == "pass"


@pytest.mark.parametrize("sign", [1, -1])
def test_an_interval_outside_the_margin_fails(sign):
    assert equivalence(sign * np.array([2.0, 2.2, 1.9]), 0.5).verdict == "fail"


def test_an_interval_across_the_margin_asks_for_just_enough_seeds():
    found = equivalence([0.8, -0.6, 0.4], 0.5)
    assert found.verdict == "inconclusive"

    def with_the_same_spread(count):
        draws = stats.zscore(np.arange(count), ddof=1)
        return equivalence(found.mean + draws * np.std([0.8, -0.6, 0.4], ddof=1), 0.5).verdict

    assert with_the_same_spread(found.seeds_needed) == "pass"
    assert with_the_same_spread(found.seeds_needed - 1) == "inconclusive"


def test_a_lucky_tie_on_a_few_evaluation_samples_is_no_pass():
    assert equivalence([0, 0], 0.5, resolution=100 / 50).verdict == "inconclusive"


def test_against_a_baseline_only_worse_fails():
    assert equivalence([2.0, 2.1, 2.2], 0.5, better_is_fine=True).verdict == "pass"
    assert equivalence([-2.0, -2.1, -2.2], 0.5, better_is_fine=True).verdict == "fail"
