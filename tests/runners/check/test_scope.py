"""A verdict says what it covers, in the user's own names."""

import html
import re

import pytest

from tests.verdicts import TWO_STEPS, assert_fails, assert_passes, pair
from twinrun.shared.config.loading import load, title
from twinrun.shared.errors import InputError

TITLE = "judged_keras.py:compiled and judged_torch.py:mlp"
LABELS = {"yours": "yours", "ours": "ours", "not_looked_at": "not looked at"}


def report_in(folder):
    (file,) = folder.glob("*/report.html")
    return html.unescape(file.read_text())


@pytest.mark.launcher
@pytest.mark.parametrize(
    ("command", "keys", "precision"),
    [("check", TWO_STEPS, "float64"), ("compare", "train.epochs=4", "float32")],
)
def test_a_verdict_states_its_scope(request, data, tmp_path, command, keys, precision):
    result = request.getfixturevalue(command)(*pair("compiled", "mlp"), data["vectors"], keys)
    assert_passes(result)
    scope, page = result["scope"], report_in(tmp_path)
    assert scope["yours"] == [
        "both models",
        "Keras's optimizer (the model's own RMSprop)",
        "Keras's loss (the model's own SparseCategoricalCrossentropy)",
        "the data",
    ]
    assert scope["ours"] == [
        "PyTorch's optimizer (matched to Keras's RMSprop)",
        "PyTorch's loss (matched to Keras's SparseCategoricalCrossentropy)",
        "the initial weights, from the seed",
        f"the loop, in {precision}, with its batches and random draws",
    ]
    scripts, *samples = scope["not_looked_at"]
    assert scripts.startswith("your scripts")
    assert samples == ["all but 31 of 240 training samples"] * (command == "check")
    for key, label in LABELS.items():
        items = "; ".join(scope[key])
        assert f"  {label}: {items}" in result["summary"].splitlines()
        assert f"<dt>{label.capitalize()}</dt><dd>{items}</dd>" in page
    assert f"<title>twinrun {command}: {TITLE}</title>" in page
    assert f"<h1>{TITLE}: tf, torch</h1>" in page


def test_a_name_that_is_given_or_built_in_stays_the_title():
    assert title(load([])) == "quickstart"
    assert title(load([*pair("compiled", "mlp"), "name=churn"])) == "churn"


def test_a_failure_uses_the_users_layer_names(check, data, tmp_path):
    result = check(*pair("capped", "mlp"), data["vectors"], TWO_STEPS)
    assert_fails(result, "activation", "before head / top")
    assert not re.search(r"dense_\d", result["divergence"]["cause"])
    assert "head in tf, top in torch (twinrun's dense_2)" in result["summary"]
    assert "  not looked at: your scripts" in result["summary"]
    assert "<td>hidden / body</td>" in report_in(tmp_path)


def test_one_fault_gives_one_cause(check, data):
    """Keras ends in a sigmoid and the port in logits, which is no second fault."""
    result = check(*pair("normalized", "divided_by_the_variance"), data["binary"], TWO_STEPS)
    assert_fails(result, "scale", "scaled by 0.5 in torch")
    assert "sigmoid" not in result["summary"]
    assert_passes(check(*pair("normalized", "normalized"), data["binary"], TWO_STEPS))


@pytest.mark.parametrize("command", ["check", "compare"])
def test_a_keras_model_alone_is_not_held_to_the_built_in_port(warm, data, tmp_path, command):
    with pytest.raises(InputError, match=r"model\.torch is missing"):
        warm.command(command, pair("mlp", "mlp")[0], data["vectors"], f"out={tmp_path}")
