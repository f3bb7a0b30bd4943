"""A recording that the tests share must be of the same reference."""

import pytest

from tests.warm import recording_key
from twinrun.shared.config.loading import load


@pytest.mark.parametrize(
    ("base", "change", "shared"),
    [
        ([], "dropout=native", False),
        ([], "data.holdout=100", False),
        ([], "model.args.dropout=0.5", False),
        ([], "model.args.torch=1", False),
        (["framework=torch", "model.init=keras"], "model.tf=other:build", False),
        ([], "out=elsewhere", True),
        ([], "model.torch=other:build", True),
    ],
)
def test_only_keys_without_effect_share_a_recording(base, change, shared):
    assert (recording_key(load(base)) == recording_key(load([*base, change]))) == shared
