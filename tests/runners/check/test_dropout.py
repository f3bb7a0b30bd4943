"""Neither a shared mask nor switching it off mends a wrong dropout."""

import pytest

from tests.verdicts import LIGHTNING, TWO_STEPS, assert_fails, assert_passes, pair

ACCEPTED = "parity.accept=[recurrent_dropout]"


@pytest.fixture
def judge(check, data):
    def run(reference, candidate, *arguments):
        kind = "vectors" if reference == "dropped" else "series"
        return check(*pair(reference, candidate), data[kind], TWO_STEPS, *arguments)

    return run


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("dropped", "dropped"),
        ("two_grus", "two_grus"),
        ("gru_dropout", "gru_dropout"),
        ("attention", "Attention"),
    ],
)
def test_right_dropout(judge, reference, candidate):
    assert_passes(judge(reference, candidate))


@pytest.mark.parametrize(
    ("reference", "candidate", "kinds", "words"),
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
def test_wrong_dropout(judge, reference, candidate, kinds, words):
    assert_fails(judge(reference, candidate), kinds, words)


@pytest.mark.parametrize(
    ("candidate", "keys"), [("dropout_in_eval", [LIGHTNING]), ("lit_dropout_in_eval", [])]
)
def test_lightning_leaves_a_module_in_eval_mode(judge, candidate, keys):
    result = judge("dropped", candidate, *keys)
    assert_fails(result, "dropout_missing", "only tf")
    assert "eval mode" in result["divergence"]["fix"]


def test_a_plain_loop_wakes_a_module_in_eval_mode(judge):
    result = judge("dropped", "dropout_in_eval")
    assert_passes(result)
    assert any("mid.1 in torch was built in eval mode" in each for each in result["warnings"])


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("gru_dropout", "rate of dropout in or before"),
        ("gru_recurrent_dropout", "recurrent_dropout"),
    ],
)
def test_dropout_inside_a_keras_rnn_fails_unless_accepted(judge, reference, words):
    result = judge(reference, "Recurrent")
    assert_fails(result, "recurrent_dropout", words, "0.4 in tf and 0 in torch")
    assert ACCEPTED in result["divergence"]["fix"]
    assert_passes(judge(reference, "Recurrent", ACCEPTED), "recurrent_dropout")


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [("two_grus", "grus_drop_in_part"), ("gru_dropout", "gru_drops_in_part")],
)
def test_the_same_rate_with_another_effect(judge, reference, candidate):
    result = judge(reference, candidate)
    assert_fails(result, "dropout_effect", "moves the outputs by")
    assert result["divergence"]["stage"] == "probe"
