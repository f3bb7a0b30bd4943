"""Faults injected into real two-worker jobs."""

import itertools
import shlex
import signal
import subprocess

import pytest

from tests.support import (
    TINY,
    assert_same_weights,
    ended,
    factory,
    losses_in,
    needs,
    result_in,
    started,
    twinrun,
    until_gone,
    wait_until,
    workers_of,
)
from twinrun.shared.distributed.job import Failure, Outcome
from twinrun.shared.errors import RunError
from twinrun.shared.train import checkpoints
from twinrun.shared.train.checkpoints import Checkpoint

SHORT = *TINY, "train.max_steps=12", "train.checkpoint_every=5"
ENDLESS = *TINY, "layout.workers=2", "train.epochs=9999"


def troubled(framework, fault, out, *more, status=3):
    model = factory("model.torch", "troubled", fault)
    keys = f"framework={framework}", "layout.workers=2", *SHORT, model, *more, f"out={out}"
    return twinrun("run", *keys, status=status).stderr


def last_step(folder):
    return Checkpoint.open(checkpoints.in_folder(folder)[-1]).state.step


def until_training(out):
    wait_until(lambda: checkpoints.in_folder(out))


@pytest.mark.parametrize(
    ("framework", "fault", "words"),
    [
        ("lightning", "raises", "ZeroDivisionError"),
        ("torch", "raises", "troubled.py"),
        ("torch", "is_killed", "was killed"),
        ("torch_ddp", "runs_out_of_memory", "allocate"),
    ],
)
def test_a_workers_end_ends_the_job_with_the_real_error_first(tmp_path, framework, fault, words):
    message = troubled(framework, fault, tmp_path).partition("error: ")[2]
    assert message.startswith(f"{framework}, rank 1 on ")
    assert words in message
    assert f"twinrun run resume={tmp_path}" in message


def test_a_worker_that_hangs_ends_the_job_after_the_timeout(tmp_path):
    assert "no progress for 2 s" in troubled("torch", "hangs", tmp_path, "layout.timeout_seconds=2")
    assert "troubled.py" in (tmp_path / "logs" / "rank-1.log").read_text()


def test_a_frozen_worker_is_named(tmp_path):
    with started(
        "framework=tf", *ENDLESS, "layout.timeout_seconds=3", f"out={tmp_path}"
    ) as command:
        until_training(tmp_path)
        workers = workers_of(command)
        workers[1].suspend()
        assert "rank 1 on" in ended(command, 3).partition("frozen")[0]
    until_gone(workers.values())


def test_a_cause_is_named_before_its_effects_though_noticed_after_them():
    raised = Outcome(0, failure=Failure.of(RunError("Connection closed by peer")))
    stalled = Outcome.lost(1, "made no progress")
    killed_for_it = Outcome.lost(2, "was killed")
    frozen = Outcome.lost(3, "has been frozen", frozen=True)
    for seen in itertools.permutations([raised, stalled, killed_for_it, frozen]):
        assert sorted(seen, key=Outcome.causal_order) == [frozen, stalled, killed_for_it, raised]


def test_a_long_evaluation_is_no_stall(tmp_path):
    troubled("torch_ddp", "evaluates_slowly", tmp_path, "layout.timeout_seconds=2", status=0)
    assert result_in(tmp_path)["steps"] == 12


def test_a_nan_names_its_step_and_keeps_the_last_good_checkpoint(tmp_path):
    assert "loss became nan at step 7" in troubled("torch", "turns_nan", tmp_path, "restarts=3")
    assert last_step(tmp_path) == 5


def test_a_job_restarts_from_its_checkpoint(trained, tmp_path):
    keys = f"model.args.marker={tmp_path}/died", "restarts=1"
    troubled("torch", "is_killed_once", tmp_path, *keys, status=0)
    assert (result_in(tmp_path)["restarts"], result_in(tmp_path)["resumed_from_step"]) == (1, 5)
    assert_same_weights(tmp_path, trained("torch", *SHORT))


@pytest.mark.parametrize(
    ("framework", "number", "to_all"),
    [
        ("lightning", signal.SIGINT, False),
        ("tf", signal.SIGTERM, True),
        ("torch_ps", signal.SIGTERM, True),
    ],
    ids=["Ctrl-C", "as Slurm does", "with servers"],
)
def test_a_signal_stops_all_at_one_step_and_says_how_to_go_on(tmp_path, framework, number, to_all):
    out = tmp_path / "a b's"
    with started(f"framework={framework}", *ENDLESS, f"out={out}") as command:
        until_training(out)
        for process in [command, *(command.children(recursive=True) if to_all else ())]:
            process.send_signal(number)
        said = ended(command, 3)
    step = len(losses_in(out))
    assert last_step(out) == step
    assert f"after step {step}," in said
    twinrun(*shlex.split(said.rpartition("twinrun ")[2]), f"train.max_steps={step + 2}")
    assert result_in(out)["resumed_from_step"] == step


def test_a_signal_too_late_for_one_run_keeps_the_next_from_starting(tmp_path):
    model = factory("model.torch", "troubled", "is_preempted_after_its_last_step")
    twinrun("compare", "frameworks=[torch,torch_ddp]", *SHORT, model, f"out={tmp_path}", status=3)
    assert last_step(tmp_path / "torch") == 12
    assert not (tmp_path / "torch_ddp" / "metrics.jsonl").exists()


@pytest.mark.parametrize("framework", ["torch", "torch_ddp", "torch_ps"])
def test_nothing_outlives_a_command_killed_outright(tmp_path, framework):
    out = tmp_path / "out"
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    keys = f"framework={framework}", *ENDLESS, "train.checkpoint_every=1", f"out={out}"
    with started(*keys, env={"TMPDIR": str(temporary)}) as command:
        until_training(out)
        children = command.children(recursive=True)
        listening = [c for p in children for c in p.net_connections() if c.status == "LISTEN"]
        assert "Another run is writing" in twinrun("run", f"resume={out}", status=2).stderr
        command.kill()
        until_gone(children)
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert not [*temporary.iterdir(), *out.rglob(".*")]


def test_two_jobs_on_one_machine_do_not_collide(trained, tmp_path):
    keys = "framework=torch_ddp", "layout.workers=2", *SHORT
    with started(*keys, f"out={tmp_path}/a") as one, started(*keys, f"out={tmp_path}/b") as other:
        ended(one, 0), ended(other, 0)
    for name in "ab":
        assert_same_weights(tmp_path / name, trained("torch", *SHORT))


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path):
    private = "unshare", "--map-root-user", "--mount"
    needs(subprocess.run([*private, "true"]).returncode == 0, "mount namespaces")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=280k none "$0"; "$@"; s=$?; cp -r "$0"/out "$0"/..; exit $s'
    keys = "framework=torch", "layout.workers=2", *SHORT, f"out={disk}/out"
    said = twinrun("run", *keys, launcher=(*private, "sh", "-c", script, disk), status=3).stderr
    assert "Make room on that disk" in said
    assert last_step(tmp_path / "out") == 5
    assert len(list((tmp_path / "out" / "checkpoints").iterdir())) == 1


def test_an_asynchronous_job_survives_a_worker(tmp_path):
    for framework in ("tf_ps", "torch_ps"):
        out = tmp_path / framework
        keys = *ENDLESS, "train.max_steps=400", "train.checkpoint_every=20", f"out={out}"
        with started(f"framework={framework}", *keys) as command:
            until_training(out)
            workers_of(command)[1].kill()
            assert "rank 1 on" in ended(command, 0)
        assert len(losses_in(out)) == 400
        assert result_in(out)["asynchronous"]["lost_workers"] == 1
