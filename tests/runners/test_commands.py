"""The commands as a user meets them: help, bad input, the run folder, and failures."""

import json
import re
import subprocess

import pytest

from runners.__main__ import COMMANDS
from runners.horovod_build.installed import Installed, installed_here
from runners.launch import requirements
from tests.support import SCRIPTS, factory, losses_in, models, result_in, twinrun
from twinrun.shared.config.loading import load
from twinrun.shared.errors import InputError

TINY = "framework=torch", *models("tiny", "tiny")
HEAVY = {"tensorflow", "keras", "torch", "lightning", "horovod", "matplotlib", "scipy"}


def imported(ended):
    lines = (line for line in ended.stderr.splitlines() if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_loads_nothing_heavy(name):
    ended = twinrun(name, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Examples:" in ended.stdout
    assert "runners" in imported(ended)
    assert not HEAVY & imported(ended)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "train.epoch=1"], "Did you mean train.epochs?"),
        (["compare", "layout.workers=two"], "must be a whole number"),
        (["check", "model.torch=missing.py:build"], "there is no file"),
        (["check", "framework=lightning"], "frameworks=[a,b]"),
        (["check", "Framework=lightning"], "frameworks=[a,b]"),
        (["compare", "framework=lightning"], "frameworks=[a,b]"),
        (["compare", "runs/a", "runs/b", "framework=tf"], "frameworks=[a,b]"),
        (["bench", "framework=lightning"], "frameworks=[a,b]"),
        (["run", "frameworks=[torch]"], "one framework="),
        (["run", "data.path=nowhere"], "nowhere"),
        (["run", "python.tf=/no/python"], "is not a program"),
        (["compare", "runs/a", "runs/b"], "holds no finished run"),
    ],
)
def test_bad_input_is_exit_2_in_a_line_or_two_before_any_framework(tmp_path, arguments, message):
    ended = twinrun(*arguments, status=2, env={"PYTHONPROFILEIMPORTTIME": "1"}, cwd=tmp_path)
    said = [line for line in ended.stderr.splitlines() if not line.startswith("import time:")]
    assert message in said[0]
    assert len(said) <= 2
    assert not HEAVY & imported(ended)
    assert not list(tmp_path.iterdir())


def test_an_unknown_command_gets_the_nearest():
    ended = subprocess.run([SCRIPTS / "twinrun", "chek"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (
        2,
        "error: Unknown command chek. Did you mean check?\n",
    )


def test_the_version():
    said = subprocess.check_output([SCRIPTS / "twinrun", "--version"], text=True)
    assert said == f"twinrun {installed_here().versions['twinrun']}\n"


def test_the_run_folder_and_repeating_a_run_from_it(tmp_path):
    ended = twinrun("run", *TINY, "train.epochs=2", f"out={tmp_path / 'a'}")
    assert "a sample of MNIST" in ended.stdout
    assert len(ended.stderr.splitlines()) == 1  # The progress bar, and no framework's chatter.
    lines = list(map(json.loads, (tmp_path / "a" / "metrics.jsonl").read_text().splitlines()))
    assert lines[0].keys() == {"step", "loss", "accuracy", "lr", "seconds"}
    assert [line["step"] for line in lines if "eval" in line] == [47, 94]
    checkpoints = sorted(path.stem for path in (tmp_path / "a" / "checkpoints").iterdir())
    assert checkpoints == ["step-000000047", "step-000000094"]
    result = result_in(tmp_path / "a")
    assert (result["format_version"], result["steps"], result["eval"]["samples"]) == (1, 94, 1000)
    twinrun("run", f"experiment={tmp_path}/a/config.yaml", f"out={tmp_path / 'b'}")
    assert losses_in(tmp_path / "b") == losses_in(tmp_path / "a")


def test_a_run_is_never_overwritten_unasked_nor_lost_to_bad_input(warm, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    arguments = *TINY, "train.max_steps=3", f"out={tmp_path}"
    (tmp_path / "notes.txt").write_text("mine")
    warm.command("run", *arguments)
    before = contents()
    with pytest.raises(InputError, match="overwrite=true"):
        warm.command("run", *arguments)
    broken = factory("model.torch", "faulty", "raises_when_built")
    with pytest.raises(InputError, match="NameError"):
        warm.command("run", *arguments, broken, "overwrite=true")
    assert contents() == before
    (tmp_path / "checkpoints" / "mine.pt").write_text("mine")
    warm.command("run", *arguments, "train.max_steps=2", "overwrite=true")
    assert {path.stem for path in (tmp_path / "checkpoints").iterdir()} == {
        "step-000000002",
        "mine",
    }
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_overwrite_spares_files_that_are_not_ours(warm, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(InputError, match="twinrun did not write it"):
        warm.command("run", *TINY, "overwrite=true", f"out={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


@pytest.mark.parametrize(
    ("horovod", "built_for", "problem"),
    [
        ({}, {}, "Horovod is not installed"),
        ({"horovod": "0.28.1"}, {"tensorflow": "2.21.0"}, "built without torch"),
        ({"horovod": "0.28.1"}, {"torch": "2.13.0+cpu"}, "for torch 2.13.0.cpu, but 2.14.1 is"),
    ],
)
def test_only_several_horovod_workers_need_a_fitting_horovod(
    monkeypatch, horovod, built_for, problem
):
    installed = Installed({"torch": "2.14.1", "lightning": "2.6.6", **horovod}, built_for)
    monkeypatch.setattr(requirements, "installed_in", lambda python: installed)
    requirements.require(load([]), "torch")
    requirements.require(load(["layout.workers=2"]), "lightning")
    with pytest.raises(InputError, match=f"(?s){problem}.*-m runners.install_horovod$"):
        requirements.require(load(["layout.workers=2"]), "torch")


def test_one_worker_imports_neither_horovod_nor_pytorchs_compiler(tmp_path):
    arguments = *TINY, "train.max_steps=2", f"out={tmp_path}"
    twinrun("run", *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    log = (tmp_path / "logs" / "rank-0.log").read_text()
    assert " torch.nn\n" in log
    assert not re.search(r" (horovod|torch\._dynamo)$", log, re.MULTILINE)
    assert result_in(tmp_path)["transport"] == "none"


def test_a_worker_count_that_contradicts_the_launcher(tmp_path):
    launcher = SCRIPTS / "horovodrun", "--gloo", "-np", 2
    ended = twinrun("run", "layout.workers=3", launcher=launcher, status=1, cwd=tmp_path)
    assert ended.stderr.count("layout.workers=3, but the launcher started 2") == 1
    assert "Exit code: 2" in ended.stderr


def test_doctor_runs_a_real_allreduce_on_each_framework():
    said = twinrun("doctor").stdout
    assert said.count("ok: 1 + 2 = 3 over 2 ranks") == 5
    assert "2.21" in said
