import re
import shutil

import pytest

from tests.support import PORTS, factory, models, result_in
from twinrun.shared.errors import ExitStatus, InputError, RunError

QUICK = *models("tiny", "tiny"), "frameworks=[tf,torch]", "train.epochs=2", "optimizer.lr=0.005"


@pytest.fixture(scope="module")
def one_seed(warm, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    assert warm.command("compare", *QUICK, "name=<script>alert(1)</script>$x^$", f"out={out}") == 0
    return out


@pytest.fixture(scope="module")
def three_seeds(warm, tmp_path_factory):
    out = tmp_path_factory.mktemp("seeds")
    assert warm.command("compare", *QUICK, "seeds=3", "parity.floor=0.8", f"out={out}") == 0
    return out


def test_one_seed_states_differences_and_gives_no_verdict(one_seed):
    result = result_in(one_seed)
    runs = [result_in(one_seed / framework) for framework in ("tf", "torch")]
    assert result["verdict"] is None
    assert (
        result["differences"]["torch"]["loss"] == runs[1]["eval"]["loss"] - runs[0]["eval"]["loss"]
    )
    assert 0 < result["differences"]["torch"]["largest_relative_step_loss"] < 1e-3


def test_the_report_is_self_contained_and_keeps_text_as_text(one_seed):
    page = (one_seed / "report.html").read_text()
    assert page.count("<svg") == 8
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)


def test_finished_runs_are_compared_without_training(warm, one_seed, tmp_path):
    assert warm.command("compare", one_seed / "torch", one_seed / "tf", f"out={tmp_path}") == 0
    assert result_in(tmp_path)["frameworks"] == ["torch", "tf"]
    assert {path.name for path in tmp_path.iterdir()} == {
        "config.yaml",
        "report.html",
        "result.json",
    }


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("config.yaml", "lr: 0.005", "lr: 0.01", "optimizer.lr"),
        ("config.yaml", "workers: 1", "workers: 2", "layout.workers"),
        ("result.json", '"threads": 2', '"threads": 1', "layout.threads"),
        ("result.json", '"data_sha256": "', '"data_sha256": "0', "differ in data"),
        ("result.json", '"format_version": 1', '"format_version": 2', "Upgrade twinrun"),
        ("metrics.jsonl", '{"step": 2,', '{"step": 1,', "damaged"),
    ],
)
def test_runs_that_differ_are_refused_by_key(warm, one_seed, tmp_path, file, old, new, named):
    other = shutil.copytree(one_seed / "torch", tmp_path / "other")
    (other / file).write_text((other / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=named):
        warm.command("compare", one_seed / "tf", other, f"out={tmp_path / 'out'}")


def test_several_seeds_give_a_verdict_and_the_way_to_the_target(three_seeds):
    result = result_in(three_seeds)
    assert [test["test"] for test in result["tests"]] == ["equivalence", "floor", "floor"]
    assert (result["verdict"], result["seeds"]) == ("pass", [0, 1, 2])
    assert result["runs"]["torch"]["steps_to_target"] == 47
    assert len({each["loss"] for each in result["runs"]["torch"]["evals"]}) == 3


def test_two_sides_that_got_worse_together_fail(warm, three_seeds, tmp_path):
    guards = "parity.floor=0.8", f"parity.baseline={three_seeds}"
    status = warm.command(
        "compare", *QUICK, "seeds=3", "optimizer.lr=1e-4", *guards, f"out={tmp_path}"
    )
    verdicts = {(test["test"], test["verdict"]) for test in result_in(tmp_path)["tests"]}
    assert verdicts == {("equivalence", "pass"), ("baseline", "fail"), ("floor", "fail")}
    assert status == ExitStatus.PARITY_FAILED


def test_two_sides_that_learn_nothing_do_not_pass(warm, tmp_path):
    status = warm.command("compare", *QUICK, "seeds=2", "optimizer.lr=0", f"out={tmp_path}")
    assert status == ExitStatus.INCONCLUSIVE
    assert "did not clearly fall" in result_in(tmp_path)["summary"]


def test_a_users_initializers_were_replaced_so_they_are_warned_of(one_seed):
    assert "initializers differ for 4 of 4" in result_in(one_seed)["warnings"][0]


def test_a_margin_too_narrow_to_decide_is_inconclusive(warm, tmp_path):
    status = warm.command("compare", *QUICK, "seeds=2", "parity.margin=0.05", f"out={tmp_path}")
    assert status == ExitStatus.INCONCLUSIVE
    assert "seeds would decide it" in result_in(tmp_path)["summary"]


def test_an_interrupted_comparison_goes_on_unless_something_changed(warm, tmp_path):
    port = shutil.copy(PORTS / "faithful.py", tmp_path / "port.py")
    out = tmp_path / "out"
    arguments = *QUICK, f"model.torch={port}:tiny", "seeds=2", f"out={out}"
    warm.command("compare", *arguments)
    with pytest.raises(InputError, match="holds a run"):
        warm.command("compare", *arguments)
    for unfinished in (out, out / "seed-1" / "torch"):
        (unfinished / "result.json").unlink()
    kept = {path: path.stat().st_mtime_ns for path in out.glob("seed-*/*/result.json")}

    with pytest.raises(InputError, match=r"optimizer\.lr has changed"):
        warm.command("compare", *arguments, "optimizer.lr=0.1")
    port.write_text(port.read_text() + "# Changed.\n")
    with pytest.raises(InputError, match="model's code has changed"):
        warm.command("compare", *arguments)
    shutil.copy(PORTS / "faithful.py", port)

    warm.command("compare", *arguments, "seeds=3")
    assert result_in(out)["seeds"] == [0, 1, 2]
    assert len(kept) == 3
    assert result_in(out / "seed-1" / "torch")["resumed_from_step"] == 94
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_code_edited_during_a_comparison_gets_no_verdict(warm, tmp_path):
    port = shutil.copy(PORTS / "faithful.py", tmp_path / "port.py")
    edit = "\ndef edits_itself():\n    print('#', file=open(__file__, 'a'))\n    return tiny()\n"
    port.write_text(port.read_text() + edit)
    keys = f"model.torch={port}:edits_itself", "frameworks=[torch,torch_ddp]", "train.epochs=1"
    with pytest.raises(RunError, match="changed while the comparison ran"):
        warm.command("compare", *QUICK, *keys, f"out={tmp_path}/out")


def test_bad_input_found_late_keeps_the_finished_runs(warm, tmp_path):
    no_optimizer = factory("optimizer.torch", "faithful", "tiny")
    with pytest.raises(RunError, match=r"optimizer\.torch"):
        warm.command("compare", no_optimizer, "train.max_steps=1", f"out={tmp_path}")
    assert list(result_in(tmp_path)["runs"]) == ["tf"]


def test_one_frameworks_failure_keeps_the_others_results(warm, tmp_path):
    exploding = factory("optimizer.torch", "faulty", "explodes")
    with pytest.raises(RunError, match="torch: The loss became"):
        warm.command("compare", *QUICK, exploding, "seeds=2", f"out={tmp_path}")
    result = result_in(tmp_path)
    assert (list(result["runs"]), result["verdict"]) == (["tf"], None)
    assert "The loss became" in (tmp_path / "report.html").read_text()
