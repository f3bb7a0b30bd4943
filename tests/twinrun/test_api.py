"""The Python API, and with it the project's own accuracy parity on real digits."""

import pytest

import twinrun
from tests.support import factory, models, result_in

pytestmark = pytest.mark.launcher


def test_quickstart_is_as_accurate_on_pytorch_as_on_keras(tmp_path):
    """The accuracy-parity regression test. Copy it, and name your experiment."""
    result = twinrun.compare(
        experiment="quickstart", frameworks=["tf", "torch"], seeds=5, out=tmp_path
    )
    result.assert_parity()
    assert min(result.accuracy.values()) >= 0.93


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


def test_a_run_and_its_errors(tmp_path):
    settings = {"framework": "torch", "train": {"epochs": 3}, "out": tmp_path}
    accuracy = twinrun.run(*models("tiny", "tiny"), **settings).accuracy
    assert accuracy == result_in(tmp_path)["eval"]["accuracy"] > 0.6
    with pytest.raises(twinrun.InputError, match="holds a run"):
        twinrun.run(**settings)


def test_a_written_port_is_a_result(tmp_path):
    result = twinrun.port(experiment="linear_fit", out=tmp_path)
    result.assert_parity()
    assert (result.folder / "model.py").is_file()
    assert result.not_ported == []
