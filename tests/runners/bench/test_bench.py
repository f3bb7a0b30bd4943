"""The benchmark's arithmetic and its order of work. No test here asserts a speed."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from runners.bench import summary
from runners.bench.estimates import Estimate
from runners.bench.sweep import Case, cases_of, in_order
from runners.launch.launcher import JobResult
from tests.support import TINY, factory, losses_in, result_in
from twinrun.shared.config.loading import load
from twinrun.shared.errors import ExitStatus, InputError, RunError
from twinrun.shared.train.results import Layout, Performance

QUICK = *TINY, "bench.seconds=0.05", "bench.warmup_seconds=0", "bench.repeats=2"


@pytest.mark.parametrize("repeats", [5, 8, 20])
def test_equal_speeds_are_rarely_called_different(repeats):
    draw = np.random.default_rng(0)
    pairs = np.exp(draw.standard_t(2, (3000, 2, repeats)) / 20)
    words = [Estimate.of_ratios(*pair).against_one() for pair in pairs]
    assert words.count("no measurable difference") > 0.9 * len(words)
    assert Estimate.of_ratios(pairs[0, 0] * 9, pairs[0, 1]).against_one() == "faster"


def test_few_repeats_claim_nothing():
    assert Estimate.of_ratios([9, 9, 9], [1, 1, 1]).against_one() == "too few repeats to tell"


def test_frameworks_take_turns_and_strong_scaling_gets_its_base():
    cases = cases_of(load(["bench.workers=[1,4]", "bench.batch_sizes=8"]))
    assert [case[:2] for case in cases] == [(1, 8), (1, 32), (4, 8)]
    assert [name for _, name in in_order(cases[:1], "ab", 3)] == list("abbaab")


def test_scaling_and_the_parts_of_a_step():
    def measured(rate):
        figures = dict.fromkeys(Performance.__annotations__, 1)
        figures |= {"samples_per_second": rate, "input_share": 0.1, "communication_share": 0.3}
        layout = Layout(threads=1, cores_bound=True, hosts=["a"], device="cpu", gpu=None)
        return [JobResult(Performance(**figures), layout, [])]

    rates = {(1, 8): 100, (1, 32): 200, (4, 8): 320}
    found = {(Case(*key, "float32"), "tf"): measured(rate) for key, rate in rates.items()}
    *_, row = summary.rows_of(found, dict.fromkeys(found, "pass"), "tf", 1)
    assert (row.weak_scaling, row.strong_scaling) == pytest.approx((0.8, 0.4))
    assert [row.input_ms, row.compute_ms, row.communication_ms] == pytest.approx([10, 60, 30])


def test_a_sweep_over_workers(warm, tmp_path):
    keys = "frameworks=[torch,torch_ddp]", "bench.workers=[1,2]", "bench.repeats=1"
    assert warm.command("bench", *QUICK, *keys, f"out={tmp_path}") == ExitStatus.OK
    rows = list(csv.DictReader((tmp_path / "bench.csv").read_text().splitlines()))
    assert [row["parity"] for row in rows] == ["reference", "pass"] * 3
    assert float(rows[-1]["communication_ms"]) > float(rows[0]["communication_ms"]) == 0
    assert "Strong scaling" in (tmp_path / "report.html").read_text()


def test_a_port_that_fails_its_check_is_marked_and_not_ranked(warm, tmp_path):
    status = warm.command(
        "bench", *QUICK, "frameworks=[tf,torch]", "semantics=native", f"out={tmp_path}"
    )
    row = result_in(tmp_path)["rows"][1]
    assert (status, row["parity"], row["ratio"]) == (ExitStatus.PARITY_FAILED, "fail", None)
    assert "not ranked" in (tmp_path / "report.html").read_text()


def test_a_framework_that_fails_leaves_the_others_results(warm, tmp_path):
    faulty = factory("model.torch", "troubled", "always_raises")
    with pytest.raises(RunError, match="ZeroDivisionError"):
        warm.command("bench", *QUICK, "frameworks=[tf,torch]", faulty, f"out={tmp_path}")
    assert [row["framework"] for row in result_in(tmp_path)["rows"]] == ["tf"]
    with pytest.raises(InputError, match="holds a run"):  # It is no comparison to go on with.
        warm.command("compare", *QUICK, "frameworks=[tf,torch]", faulty, f"out={tmp_path}")
    assert result_in(tmp_path)["command"] == "bench"


def test_tensorboard_events_hold_each_step_once(warm, tmp_path):
    warm.command("run", *TINY, "train.max_steps=2", "tensorboard=true", f"out={tmp_path}")
    warm.command("run", f"resume={tmp_path}", "train.max_steps=4")
    script = (
        "import sys, tensorflow as tf\n"
        "events = tf.compat.v1.train.summary_iterator(sys.argv[1])\n"
        "print([v.simple_value for e in events for v in e.summary.value if v.tag == 'train/loss'])"
    )
    (file,) = (tmp_path / "tensorboard").iterdir()
    read = subprocess.check_output([sys.executable, "-c", script, file])
    assert json.loads(read) == pytest.approx(losses_in(tmp_path))
