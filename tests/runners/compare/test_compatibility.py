"""Which changes to a config make another experiment of it."""

import pytest

from runners.compare.compatibility import first_change
from twinrun.shared.config.loading import load


def test_a_change_has_its_key_and_both_values():
    change = first_change(load(["optimizer.lr=0.1"]), load(["optimizer.lr=0.2"]))
    assert (change.key, change.old, change.new) == ("optimizer.lr", 0.1, 0.2)
    assert str(change) == "optimizer.lr has changed from 0.1 to 0.2"


@pytest.mark.parametrize("setting", ["framework=torch", "parity.margin=2", "model.recipe=own"])
def test_a_key_without_effect_on_a_built_in_experiment_is_no_change(setting):
    assert first_change(load([]), load([setting])) is None


def test_only_a_whole_key_or_section_is_ignored():
    old, new = load([]), load(["train.max_steps=3"])
    assert first_change(old, new, ignoring=["train"]) is None
    assert first_change(old, new, ignoring=["train.max"]).key == "train.max_steps"
