"""`twinrun`, `torch_impl.layers` and `torch_impl.optimizers` keep the release's interface."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.release.recorded import FIXTURES, recorded

RELEASE = recorded("api")


@pytest.fixture(scope="module")
def current():
    return json.loads(subprocess.check_output([sys.executable, "-P", FIXTURES / "probe.py"]))


@pytest.mark.parametrize("name", RELEASE["signatures"])
def test_a_public_name_takes_the_releases_calls(current, name):
    old, new = RELEASE["signatures"][name], current["signatures"][name]
    assert set(old["bases"]) <= set(new["bases"])
    assert set(old["attributes"]) <= set(new["attributes"])
    assert [each for each in new["parameters"] if each in old["parameters"]] == old["parameters"]
    for position, each in enumerate(new["parameters"]):
        if each not in old["parameters"]:
            assert each["default"] is not None, f"{each['name']} is new, and required"
        elif each["kind"].startswith("POSITIONAL"):
            assert position == old["parameters"].index(each), f"{each['name']} has moved"


@pytest.mark.parametrize("case", RELEASE["computed"])
def test_a_layer_or_optimizer_has_the_releases_results_and_state(current, case):
    old, new = RELEASE["computed"][case], current["computed"][case]
    assert new.keys() == old.keys()
    for name, values in old.items():
        np.testing.assert_allclose(new[name], values, rtol=1e-9, atol=0, err_msg=name)
