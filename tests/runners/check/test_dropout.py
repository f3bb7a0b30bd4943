"""Neither a shared mask nor switching it off mends a wrong dropout."""

import pytest

from tests.verdicts import LIGHTNING, TWO_STEPS, assert_fails, assert_passes, pair

ACCEPTED = "parity.accept=[recurrent_dropout]"


@pytest.fixture
def judge(check, data):
    def run(theirs, ours, *arguments):
        kind = "vectors" if theirs == "dropped" else "series"
        return check(*pair(theirs, ours), data[kind], TWO_STEPS, *arguments)

    return run


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("dropped", "dropped"),
        ("two_grus", "two_grus"),
        ("gru_dropout", "gru_dropout"),
        ("attention", "Attention"),
    ],
)
def test_right_dropout(judge, theirs, ours):
    assert_passes(judge(theirs, ours))


@pytest.mark.parametrize(
    ("theirs", "ours", "kinds", "words"),
    [
        ("dropped", "drops_samples", "dropout_axis", "one draw for a whole sample in torch"),
        ("two_grus", "grus_drop_features", "dropout_axis", "a draw for each value in tf"),
        ("two_grus", "grus_discard", "dropout_discarded", "thrown away in torch"),
        ("attention", "attention_drops_more", "dropout_rate", "0.25 in tf and 0.5 in torch"),
        ("attention", "attention_without_dropout", "dropout_missing", "only tf"),
        ("attention", "attention_always_drops", "dropout_in_evaluation", "in torch"),
        ("attention_without_dropout", "Attention", "dropout_missing", "only torch"),
    ],
)
def test_wrong_dropout(judge, theirs, ours, kinds, words):
    assert_fails(judge(theirs, ours), kinds, words)


@pytest.mark.parametrize(
    ("ours", "keys"), [("dropout_in_eval", [LIGHTNING]), ("lit_dropout_in_eval", [])]
)
def test_lightning_leaves_a_module_in_eval_mode(judge, ours, keys):
    result = judge("dropped", ours, *keys)
    assert_fails(result, "dropout_missing", "only tf")
    assert "eval mode" in result["divergence"]["fix"]


def test_a_plain_loop_wakes_a_module_in_eval_mode(judge):
    result = judge("dropped", "dropout_in_eval")
    assert_passes(result)
    assert any("mid.1 in torch was built in eval mode" in each for each in result["warnings"])


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ("gru_dropout", "rate of dropout in or before"),
        ("gru_recurrent_dropout", "recurrent_dropout"),
    ],
)
def test_dropout_inside_a_keras_rnn_fails_unless_accepted(judge, theirs, words):
    result = judge(theirs, "Recurrent")
    assert_fails(result, "recurrent_dropout", words, "0.4 in tf and 0 in torch")
    assert ACCEPTED in result["divergence"]["fix"]
    assert_passes(judge(theirs, "Recurrent", ACCEPTED), "recurrent_dropout")


@pytest.mark.parametrize(
    ("theirs", "ours"), [("two_grus", "grus_drop_in_part"), ("gru_dropout", "gru_drops_in_part")]
)
def test_the_same_rate_with_another_effect(judge, theirs, ours):
    result = judge(theirs, ours)
    assert_fails(result, "dropout_effect", "moves the outputs by")
    assert result["divergence"]["stage"] == "probe"
