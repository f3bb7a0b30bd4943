import numpy as np

from tests.shared.parity.traces import (
    RUN_LENGTH,
    Network,
    check,
    failure,
)

STEP = np.arange(RUN_LENGTH)


def dropping_after(step):
    return np.where(step > STEP, 0.01, 0.001)


def test_a_drop_long_after_the_checked_steps_is_found_at_its_step():
    verdict = check(reference=Network(rates=dropping_after(500)), rates=dropping_after(700))
    assert failure(verdict) == ("schedule", "schedule")
    assert verdict.divergence.step == 501


def test_another_rate_shows_in_the_first_update():
    assert failure(check(rates=np.full(RUN_LENGTH, 0.02))) == ("update", "rate")


def test_rates_that_part_too_slowly_for_the_updates_to_show_it_still_fail():
    def cosine(steps):
        return 0.005 * (1 + np.cos(np.pi * np.minimum(STEP / steps, 1)))

    verdict = check(reference=Network(rates=cosine(450)), rates=cosine(420))
    assert failure(verdict) == ("schedule", "schedule")
    assert "at step 282 it is 0.00309465 in tf and 0.00246768 in torch" in verdict.divergence.cause


def test_a_schedule_that_is_one_step_out_is_named():
    verdict = check(reference=Network(rates=dropping_after(500)), rates=dropping_after(499))
    assert "one step out" in verdict.divergence.cause


def test_schedules_that_agree_are_noted():
    verdict = check(reference=Network(rates=dropping_after(500)))
    assert (verdict.verdict, verdict.notes) == ("pass", ["The rates agree over 2,000 steps."])
