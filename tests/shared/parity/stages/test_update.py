from tests.shared.parity.traces import (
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
