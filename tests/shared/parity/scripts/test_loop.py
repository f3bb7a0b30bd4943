from dataclasses import replace

import pytest

from tests.shared.parity.scripts.logs import causes, compared, run
from twinrun.shared.parity.scripts.loop import comparable_updates
from twinrun.shared.script.log import LOSS, OTHER_METRIC, UNKNOWN_METRIC, Rule

SETTINGS = {"factor": 0.5, "patience": 2.0, "mode": "min"}
PLATEAU = [Rule("plateau", SETTINGS)]


def halving(epoch):
    return 0.5 ** (epoch // 3)


@pytest.mark.parametrize(
    ("port", "fails"),
    [
        ({"rules": PLATEAU}, False),
        ({"rules": [Rule("plateau", SETTINGS | {"patience": 3.0})]}, False),
        ({"rules": [Rule("plateau", SETTINGS | {"factor": 0.1})]}, True),
        ({"rules": [Rule("plateau", SETTINGS | {"mode": "max"})]}, True),
        ({"rules": [Rule("plateau", SETTINGS | {"data": "training"})]}, False),
        ({}, True),
        ({"may_stop_by_hand": True}, True),
        ({"may_stop_by_hand": True, "rate": halving}, False),
        ({"may_stop_by_hand": True, "rate": halving, "schedules_rate": True}, True),
    ],
)
def test_a_plateau_rule_needs_its_twin(tmp_path, port, fails):
    keras = run(tmp_path, "tf", epochs=8, rules=PLATEAU)
    evidence = compared(keras, run(tmp_path, "torch", epochs=8, **port))
    assert list(causes(evidence)) == ["plateau"] * fails
    assert fails or any("plateau" in each for each in evidence.not_looked_at)


@pytest.mark.parametrize(
    ("metrics", "outcome"),
    [
        ((LOSS, LOSS), None),
        ((LOSS, OTHER_METRIC), "fails"),
        ((OTHER_METRIC, LOSS), "fails"),
        ((LOSS, UNKNOWN_METRIC), "is in doubt"),
        ((OTHER_METRIC, OTHER_METRIC), "is unseen"),
        ((OTHER_METRIC, UNKNOWN_METRIC), "is unseen"),
    ],
)
def test_a_rule_that_follows_another_metric_is_no_pass(tmp_path, metrics, outcome):
    logs = [
        run(tmp_path, side, rules=[Rule("plateau", SETTINGS | {"metric": metric})])
        for side, metric in zip(("tf", "torch"), metrics, strict=True)
    ]
    evidence = compared(*logs)
    assert ("monitored_metric" in causes(evidence)) == (outcome == "fails")
    assert bool(evidence.doubts) == (outcome == "is in doubt")
    assert ("which metric" in str(evidence.not_looked_at)) == (outcome == "is unseen")


def test_only_a_side_that_may_stop_by_hand_may_end_early(tmp_path):
    keras = run(tmp_path, "tf", epochs=8, rules=[Rule("early_stopping", {"patience": 6})])
    assert not causes(compared(keras, run(tmp_path, "torch", epochs=7)))
    assert "run_length" in causes(compared(keras, run(tmp_path, "torch")))
    evidence = compared(keras, run(tmp_path, "torch", may_stop_by_hand=True))
    assert not causes(evidence)
    assert "the learning rate after 64 steps" in evidence.not_looked_at


def test_a_rate_that_drops_beyond_the_other_dry_run_is_no_pass(tmp_path):
    keras = run(tmp_path, "tf", epochs=8, rate=halving)
    evidence = compared(keras, run(tmp_path, "torch", epochs=3, ended=False))
    assert [each.kind for each in evidence.doubts] == ["schedule"]


def test_a_decay_is_compared_only_to_its_end_unless_a_run_goes_further(tmp_path):
    keras = run(tmp_path, "tf", epochs=14, rate=lambda epoch: max(12 - epoch, 0))
    torch = run(tmp_path, "torch", epochs=14, rate=lambda epoch: abs(12 - epoch))
    assert comparable_updates(keras, torch) == 14 * 16
    assert comparable_updates(*(replace(log, updates=50) for log in (keras, torch))) == 12 * 16
