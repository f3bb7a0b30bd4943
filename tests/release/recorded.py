"""Reads what the release ffcb931 wrote. tests/fixtures/ffcb931/record.py says how it was made."""

import json

import numpy as np
import pytest

from tests.support import ROOT, losses_in, result_in

FIXTURES = ROOT / "tests" / "fixtures" / "ffcb931"


def recorded(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def assert_trained_as(folder, expected):
    """Requires the recorded loss at each step, and the recorded final evaluation, to 1e-9."""
    np.testing.assert_allclose(losses_in(folder), expected["losses"], rtol=1e-9, atol=0)
    evaluation = result_in(folder)["eval"]
    for name, value in expected["eval"].items():
        assert evaluation[name] == (None if value is None else pytest.approx(value, rel=1e-9)), name
