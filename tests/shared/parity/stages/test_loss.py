import pytest
from scipy.special import log_softmax, softmax

from tests.shared.parity.traces import (
    check,
    cross_entropy,
    failure,
    traces_of,
    verdict_on,
    with_steps,
)


def smoothed(logits, targets):
    return 0.9 * cross_entropy(logits, targets) - 0.1 * log_softmax(logits, axis=1).mean()


@pytest.mark.parametrize(
    ("loss", "words", "fix"),
    [
        (lambda x, y: cross_entropy(softmax(x, axis=1), y), "softmax applied twice", "logits"),
        (lambda x, y: cross_entropy(x, y) * len(y), "summed and not averaged", "reduction"),
        (lambda x, y: cross_entropy(x, y) * 0.3, "times 0.3", "loss_weights"),
        (smoothed, "label smoothing 0.1", "label_smoothing"),
        (lambda x, y: cross_entropy(x, y) + 1e-4, "a formula of its own", "Use the same loss."),
    ],
)
def test_a_loss_is_named_by_the_formula_that_gives_its_value(loss, words, fix):
    verdict = check(loss=loss)
    assert failure(verdict) == ("loss", "loss")
    assert words in verdict.divergence.cause
    assert fix in verdict.divergence.fix


def test_a_wrong_global_loss_fails_though_each_workers_is_right():
    verdict = verdict_on(with_steps(traces_of(), global_loss=1.0))
    assert (verdict.verdict, verdict.divergence.tensor) == ("fail", "global loss")
