"""The same two-worker float64 run, under every launcher."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from runners.horovod_build.installed import installed_here
from tests.support import (
    ALIKE,
    AS_ROOT,
    EXAMPLES,
    FRAMEWORKS,
    SCRIPTS,
    TINY,
    factory,
    losses_in,
    needs,
    result_in,
    twinrun,
    wait_until,
)
from twinrun.shared.train import checkpoints
from twinrun.shared.train.checkpoints import Checkpoint

AWKWARD = """a b's "c" $d"""
SUBMIT = "sbatch", "--parsable", "--output=log", EXAMPLES / "slurm" / "compare.sbatch"


def launcher_named(name, request):
    """Its command line, and its variables."""
    if name in ("gloo", "mpi"):
        built = "openmpi" in installed_here().versions["horovod"] and shutil.which("mpirun")
        needs(name == "gloo" or built, "Open MPI, and Horovod built with it")
        return (SCRIPTS / "horovodrun", f"--{name}", "-np", 2, "-H", "localhost:2"), {}
    if name == "srun":
        return ("srun", "--ntasks=2"), request.getfixturevalue("slurm")
    if name == "torchrun":
        rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        return (SCRIPTS / "torchrun", *rendezvous, "--nproc-per-node=2", "--no-python"), {}
    needs(shutil.which(f"mpirun.{name}"), f"mpirun.{name}")
    if name == "mpich":
        return ("mpirun.mpich", "-hosts", "localhost", "-genv", "OMP_NUM_THREADS", 1, "-np", 2), {}
    return ("mpirun.openmpi", "--oversubscribe", "-np", 2), {}


@pytest.fixture
def under(request, tmp_path):
    def run(name, command, *arguments):
        launcher, variables = launcher_named(name, request)
        out = tmp_path / AWKWARD
        twinrun(command, *ALIKE, *arguments, f"out={out}", launcher=launcher, env=variables)
        return out

    return run


@pytest.fixture
def assert_as_usual(trained):
    def same(folder, framework):
        assert losses_in(folder) == losses_in(trained(framework, *ALIKE))
        assert result_in(folder)["workers"] == 2

    return same


@pytest.mark.parametrize(
    ("launcher", "framework", "transport"),
    [
        ("mpi", "tf", "horovod-mpi"),
        ("mpi", "lightning", "ddp-gloo"),
        ("openmpi", "torch", "horovod-mpi"),
        ("gloo", "torch", "horovod-gloo"),
        ("mpich", "torch_ddp", "ddp-gloo"),
        ("torchrun", "torch_ddp", "ddp-gloo"),
        ("srun", "torch", "horovod-gloo"),
    ],
)
def test_run(under, assert_as_usual, launcher, framework, transport):
    out = under(launcher, "run", f"framework={framework}")
    assert_as_usual(out, framework)
    assert result_in(out)["transport"] == transport
    assert {log.name for log in (out / "logs").iterdir()} == {"rank-0.log", "rank-1.log"}


@pytest.mark.parametrize(
    ("launcher", "frameworks"),
    [("gloo", FRAMEWORKS), ("mpich", FRAMEWORKS), ("torchrun", ("torch_ddp", "lightning"))],
)
def test_compare(under, assert_as_usual, launcher, frameworks):
    out = under(launcher, "compare", f"frameworks={','.join(frameworks)}")
    for framework in frameworks:
        assert_as_usual(out / framework, framework)
    assert "% of a step spent waiting" in (out / "report.html").read_text()


@pytest.mark.parametrize("launcher", ["gloo", "mpi", "mpich", "torchrun", "srun"])
def test_check(under, launcher):
    result = result_in(
        under(launcher, "check", "frameworks=[torch,torch_ddp]", "train.max_steps=2")
    )
    assert (result["verdict"], result["workers"]) == ("pass", 2)


@pytest.fixture(params=["srun", "mpirun"])
def ask(request, slurm, tmp_path):
    """Runs one of Slurm's commands, in which the sbatch example takes each launcher in turn."""
    needs(shutil.which(request.param), request.param)
    path = f"{SCRIPTS}:{os.environ['PATH']}"
    variables = os.environ | slurm | AS_ROOT | {"PATH": path, "LAUNCHER": request.param}

    def run(*command):
        return subprocess.check_output(command, env=variables, cwd=tmp_path, text=True).strip()

    yield run
    run("scancel", "--name=twinrun")


def test_the_sbatch_example(ask, assert_as_usual, tmp_path):
    out = tmp_path / AWKWARD
    job = ask(*SUBMIT, *ALIKE, "frameworks=[torch,lightning]", f"out={out}")
    wait_until(lambda: not ask("squeue", "--noheader"))
    log = (tmp_path / "log").read_text()
    assert "JobState=COMPLETED" in ask("scontrol", "show", "job", job), log
    for framework in ("torch", "lightning"):
        assert_as_usual(out / framework, framework)


def test_the_sbatch_example_saves_and_stops_before_its_time_is_up(ask, tmp_path):
    run = tmp_path / "out" / "torch_ddp"
    endless = "train.epochs=9999", "train.checkpoint_every=1000000"
    job = ask(*SUBMIT, *TINY, *endless, "frameworks=[torch_ddp,lightning]", f"out={run.parent}")
    metrics = run / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size)
    ask("scontrol", "update", f"JobId={job}", "EndTime=now+80")  # Slurm looks every 30 seconds.
    wait_until(lambda: not ask("squeue", "--noheader"))
    log = (tmp_path / "log").read_text()
    state = ask("scontrol", "show", "job", job)
    assert "JobState=FAILED" in state and "ExitCode=3:0" in state, state + log
    step = len(losses_in(run))
    assert Checkpoint.open(checkpoints.in_folder(run)[-1]).state.step == step
    assert f"after step {step}," in log


def test_horovods_python_launcher_gives_every_rank_the_result(assert_as_usual, tmp_path):
    arguments = *ALIKE, "framework=lightning", f"out={tmp_path}"
    script = (
        "import horovod, json, twinrun\n"
        f"train = lambda: twinrun.run(*{arguments!r}).loss\n"
        "print(json.dumps(horovod.run(train, num_proc=2, use_gloo=True)))"
    )
    said = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=600
    )
    assert said.returncode == 0, said.stderr
    assert_as_usual(tmp_path, "lightning")
    assert json.loads(said.stdout.splitlines()[-1]) == [result_in(tmp_path)["eval"]["loss"]] * 2


@pytest.mark.parametrize("name", ["gloo", "mpi"])
def test_horovodruns_timeline_option_yields_valid_json(request, tmp_path, name):
    launcher = *launcher_named(name, request)[0], "--timeline-filename", tmp_path / "trace.json"
    twinrun("run", "framework=torch", *ALIKE, f"out={tmp_path / 'out'}", launcher=launcher)
    events = json.loads((tmp_path / "trace.json").read_text())
    assert any(event.get("name") == "ALLREDUCE" for event in events)


def test_a_failure_under_mpi_says_how_to_go_on(request, tmp_path):
    keys = *TINY, factory("model.torch", "troubled", "turns_nan_alone"), "train.checkpoint_every=5"
    launcher = launcher_named("openmpi", request)[0]
    ended = twinrun("run", "framework=torch", *keys, f"out={tmp_path}", launcher=launcher, status=3)
    assert "at step 17" in ended.stderr
    assert f"twinrun run resume={tmp_path}" in ended.stderr


def test_every_rank_ends_with_the_commands_status(request, tmp_path):
    launcher = launcher_named("mpich", request)[0]
    ended = twinrun("run", "layout.workers=3", launcher=launcher, status=2, cwd=tmp_path)
    assert ended.stderr.count("layout.workers=3, but the launcher started 2") == 1
