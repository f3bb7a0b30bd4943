import numpy as np
import pytest

from tests.shared.parity.traces import (
    Network,
    check,
    failure,
    traces_of,
    verdict_on,
)


def test_pytorchs_place_for_epsilon_fails_unless_accepted():
    assert failure(check(follows="torch")) == ("update", "optimizer_epsilon")
    assert check("parity.accept=[optimizer_epsilon]", follows="torch").verdict == "pass"


def test_accepting_epsilon_does_not_hide_another_decay_rate():
    verdict = check("parity.accept=[optimizer_epsilon]", follows="torch", options={"beta_1": 0.8})
    # Adam's first update does not depend on beta_1, but its state does.
    assert failure(verdict) == ("state", "optimizer_decay_rates")


def test_the_cause_is_the_formula_that_was_used_and_not_the_declared_one():
    verdict = check(undeclared={"beta_2": 0.99})
    assert verdict.divergence.cause == "Adam's beta_2 is 0.999 in tf and 0.99 in torch"


def test_no_cause_is_guessed_when_no_formula_gives_the_update():
    assert failure(check(undeclared={"beta_1": 0.77})) == ("state", "unknown")


def test_a_wrong_state_fails_though_the_weights_agree():
    traces = traces_of()
    traces.candidate.steps[-1].update.state["dense_2/bias/velocity"] *= 1.01
    assert failure(verdict_on(traces)) == ("state", "unknown")


AVERAGED = {"use_ema": True, "ema_momentum": 0.99}


@pytest.mark.parametrize(
    ("reference", "candidate", "kind"),
    [
        ({}, AVERAGED, "use_ema"),
        (AVERAGED, AVERAGED | {"ema_momentum": 0.999}, "ema_momentum"),
        (AVERAGED | {"ema_overwrite_frequency": 100}, AVERAGED, "ema_overwrite_frequency"),
    ],
)
def test_averaging_that_differs_fails_before_it_shows(reference, candidate, kind):
    traces = traces_of(Network(options=reference), options=candidate)
    assert failure(verdict_on(traces)) == ("settings", kind)


def test_a_port_without_an_average_is_no_failure_of_the_updates():
    assert verdict_on(traces_of(Network(options=AVERAGED), options={})).verdict != "fail"


def test_an_average_is_held_to_how_far_it_moved_and_not_to_the_weights_size():
    traces = traces_of(Network(options=AVERAGED))
    for trace, share in zip(traces, (0.01, 0.011), strict=True):
        step = trace.steps[-1]
        before = step.before["dense_2/kernel"]
        moved = share * (step.update.weights["dense_2/kernel"] - before)
        step.update.state["dense_2/kernel/average"] = before + moved
    assert failure(verdict_on(traces)) == ("state", "unknown")


def test_a_check_that_ends_between_updates_must_see_the_accumulated_gradients():
    traces = traces_of(Network(options={"gradient_accumulation_steps": 2}))
    assert verdict_on(traces).verdict == "inconclusive"
    for trace in traces:
        trace.steps[-1].update.state["dense_2/bias/gradient_accumulator"] = np.ones(3)
    assert verdict_on(traces).verdict == "pass"
