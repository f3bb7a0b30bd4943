"""The Python API, and with it the project's own accuracy parity on real digits."""

import pytest

import twinrun
from tests.support import factory, models, result_in


@pytest.mark.parametrize("framework", ["tf", "torch"])
def test_quickstart_reaches_its_floor(tmp_path, framework):
    assert twinrun.run(framework=framework, out=tmp_path).accuracy >= 0.93


def test_a_right_port_reaches_the_same_accuracy(tmp_path):
    settings = {"frameworks": ["tf", "torch"], "precision": "float64", "optimizer": {"lr": 0.01}}
    result = twinrun.compare(*models(), **settings, seeds=3, out=tmp_path)
    twinrun.assert_parity(result)
    assert min(result.accuracy.values()) >= 0.85


def test_a_port_that_learns_worse_fails(tmp_path):
    worse = factory("optimizer.torch", "faulty", "learns_worse")
    result = twinrun.compare(
        *models("tiny", "tiny"), worse, frameworks="tf,torch", seeds=2, out=tmp_path
    )
    with pytest.raises(AssertionError, match=r"(?s)FAIL over 2 seeds.*torch against tf: -\d\d\."):
        result.assert_parity()


def test_the_assertion_is_the_diagnosis(tmp_path):
    result = twinrun.check(
        *models("tiny", "tiny"), semantics="native", train={"max_steps": 2}, out=tmp_path
    )
    assert (result.verdict, result.divergence.step, result.divergence.layer) == (
        "fail",
        1,
        "dense_1",
    )
    assert result.report.exists()
    with pytest.raises(
        twinrun.ParityError, match=r"(?s)cause: Adam's epsilon.*fix: .*optimizers\.Adam"
    ):
        result.assert_parity()


@pytest.mark.parametrize("verdict", ["inconclusive", None])
def test_only_a_pass_passes(tmp_path, verdict):
    result = twinrun.CompareResult(tmp_path, {"verdict": verdict, "summary": "No verdict."})
    assert not result
    with pytest.raises(twinrun.ParityError):
        twinrun.assert_parity(result)


def test_a_run_and_its_errors(tmp_path):
    settings = {"framework": "torch", "train": {"epochs": 1}, "out": tmp_path}
    accuracy = twinrun.run(*models("tiny", "tiny"), **settings).accuracy
    assert accuracy == result_in(tmp_path)["eval"]["accuracy"] > 0.3
    with pytest.raises(twinrun.InputError, match="holds a run"):
        twinrun.run(**settings)
