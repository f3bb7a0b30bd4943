from tests.shared.parity.traces import (
    batch_of,
    check,
    failure,
    traces_of,
    verdict_on,
    with_steps,
)


def test_other_samples_fail_here_and_no_later_stage_is_blamed():
    verdict = check(batch=lambda step: batch_of(step + 1))
    assert failure(verdict) == ("batch", "unknown")
    assert verdict.divergence.tensor == "inputs"


def test_workers_that_are_all_fed_one_shard_are_named():
    traces = with_steps(traces_of(batch=lambda step: batch_of(0)), same_shard=True)
    assert failure(verdict_on(traces)) == ("batch", "same_shard")
