"""Writing a run's metrics, cutting them back to a checkpoint, and following them as they grow."""

import json

import pytest

from twinrun.shared.config.loading import load
from twinrun.shared.errors import InputError
from twinrun.shared.train import run_folder
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.results import EvalRow, Evaluation, Scores, StepRow


def plan_of(steps):
    """Epochs of two steps."""
    return Plan(load(["train.steps_per_epoch=2", "train.epochs=9", f"train.max_steps={steps}"]), 64)


def step_row(step):
    return StepRow(step=step, seconds=0.5, loss=1.0, accuracy=None, lr=0.1)


def eval_row(step):
    scores = {"loss": 1.0, "accuracy": 0.5}
    evaluation = Evaluation(**scores, samples=8)
    return EvalRow(step=step, seconds=0.5, epoch=1, eval=evaluation, train=Scores(**scores))


@pytest.fixture
def metrics(tmp_path):
    """The file of a run that ended after three steps, in the middle of its second epoch."""
    with run_folder.open_metrics(tmp_path, plan_of(3), 0) as file:
        for row in (step_row(1), step_row(2), eval_row(2), step_row(3), eval_row(3)):
            run_folder.write_row(file, row)
    return tmp_path / run_folder.METRICS


def test_a_line_has_only_the_fields_that_apply_to_it(metrics):
    step, *_, evaluation = map(json.loads, metrics.read_text().splitlines())
    assert step == {"step": 1, "seconds": 0.5, "loss": 1.0, "accuracy": None, "lr": 0.1}
    assert evaluation["eval"] == {"loss": 1.0, "accuracy": 0.5, "samples": 8}


def test_a_longer_run_drops_the_evaluation_that_ended_the_shorter(metrics):
    run_folder.open_metrics(metrics.parent, plan_of(6), 3).close()
    assert [*run_folder.read_rows(metrics)] == [step_row(1), step_row(2), eval_row(2), step_row(3)]


def test_lines_after_the_checkpoint_go_even_if_a_crash_cut_one_off(metrics):
    metrics.write_text(metrics.read_text()[:-20])
    run_folder.open_metrics(metrics.parent, plan_of(6), 1).close()
    assert metrics.read_text().count("\n") == 1


def test_metrics_that_end_before_the_checkpoint_are_refused_and_kept(metrics):
    before = metrics.read_bytes()
    with pytest.raises(InputError, match="holds 3 of the checkpoint's 4 steps"):
        run_folder.open_metrics(metrics.parent, plan_of(6), 4)
    assert metrics.read_bytes() == before


def test_a_tail_gives_each_whole_line_of_the_new_file_once(metrics):
    tail = run_folder.MetricsTail(metrics.parent)
    assert tail.new_lines() == []
    with run_folder.open_metrics(metrics.parent, plan_of(6), 1) as file:
        print('{"step"', end="", file=file, flush=True)
        assert [*map(run_folder.parse_row, tail.new_lines())] == [step_row(1)]
        print(": 2}", file=file)
        assert tail.new_lines() == [b'{"step": 2}']
