"""The built-in experiments keep the release's settings and its float64 losses."""

import json
import shutil

import pytest

from tests.fixtures.ffcb931.cases import CONFIGS, EXPERIMENTS, FLOAT64
from tests.release.recorded import assert_trained_as, recorded
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.loading import load


@pytest.mark.parametrize("argument", CONFIGS)
def test_every_key_keeps_its_value(released, argument):
    expected = recorded("configs")[argument]
    config = json.loads(json.dumps(as_flat(load([argument]))))
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize("framework", ["tf", "torch"])
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_losses_are_the_releases(forked, tmp_path, experiment, framework):
    keys = f"experiment={experiment}", f"framework={framework}", *EXPERIMENTS[experiment], *FLOAT64
    assert forked.command("run", *keys, f"out={tmp_path}/run") == 0
    assert_trained_as(tmp_path / "run", recorded("experiments")[f"{experiment} {framework}"])
    shutil.rmtree(tmp_path / "run")  # That of alexnet takes 2.5 GB.
