"""Mirrored replicas, parameter servers, and the options of a step."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support import (
    EXACT,
    SMALL,
    TINY,
    assert_same_losses,
    ended,
    factory,
    free_ports,
    losses_in,
    models,
    result_in,
    started,
    twinrun,
)
from twinrun.shared.train.run_folder import Run, load_tensors

SERVERS = "tf_ps", "torch_ps"
PLAIN = *TINY, *EXACT, "train.max_steps=5", "optimizer.scale_with_workers=false"


@pytest.mark.parametrize("framework", SERVERS)
def test_three_asynchronous_workers_fit_the_line(forked, tmp_path, framework):
    keys = "experiment=linear_fit", "layout=cluster", "optimizer.lr=2e-3", "train.max_steps=4000"
    forked.command("run", f"framework={framework}", *keys, f"out={tmp_path}")
    weights, run = load_tensors(tmp_path / "weights.safetensors"), Run.open(tmp_path)
    assert weights["dense_1/kernel"].item() == pytest.approx(2, abs=0.05)
    assert weights["dense_1/bias"].item() == pytest.approx(10, abs=0.05)
    assert min(run.result.asynchronous.shares) > 0.05
    assert {line.worker for line in run.steps} == {0, 1, 2}
    assert run.result.asynchronous.max_staleness > 0
    assert [line.step for line in run.steps if line.weights] == [1000, 2000, 3000, 4000]


@pytest.mark.parametrize("framework", SERVERS)
def test_one_asynchronous_worker_matches_the_synchronous_run(trained, framework):
    keys = "experiment=mnist_cnn", *EXACT, "train.max_steps=5", "train.batch_size=16"
    alone = trained(framework, *keys, workers=1)
    assert_same_losses(alone, trained("torch", *keys, workers=1))
    assert result_in(alone)["asynchronous"]["max_staleness"] == 0


@pytest.mark.parametrize("framework", SERVERS)
def test_tasks_started_by_hand_with_two_servers_resume_a_run(trained, tmp_path, framework):
    worker, *servers = (f"127.0.0.1:{port}" for port in free_ports(3))
    side = framework.removesuffix("_ps")
    half = trained(side, *SMALL, "train.max_steps=2", workers=1)
    cluster = f"ps_hosts={','.join(servers)}", f"worker_hosts={worker}", f"out={tmp_path}/out"
    keys = f"resume={half}", f"framework={framework}", "train.max_steps=4", *cluster
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(started(*keys, f"job_name={name}", f"task_index={index}"))
            for name, index in (("ps", 0), ("worker", 0), ("ps", 1))
        ]
        for task in reversed(tasks):
            ended(task, 0)
    assert_same_losses(tmp_path / "out", trained(side, *SMALL, workers=1))


def test_a_server_started_by_hand_ends_with_a_chief_that_fails(tmp_path):
    worker, server = (f"127.0.0.1:{port}" for port in free_ports(2))
    keys = *TINY, factory("model.torch", "troubled", "turns_nan_alone"), "framework=torch_ps"
    keys += f"ps_hosts={server}", f"worker_hosts={worker}", "task_index=0", f"out={tmp_path}/out"
    with started(*keys, "job_name=ps") as serving:
        assert "loss became nan" in twinrun("run", *keys, "job_name=worker", status=3).stderr
        ended(serving, 0)


def test_check_says_why_asynchronous_steps_are_not_compared(tmp_path):
    said = twinrun("check", "frameworks=[tf_ps,torch_ps]", status=2, cwd=tmp_path).stderr
    assert "depends on timing" in said


def test_compare_sets_an_asynchronous_run_beside_a_synchronous_one(forked, tmp_path, capsys):
    keys = *TINY, "layout.workers=2", "train.epochs=1", f"out={tmp_path}"
    forked.command("compare", "frameworks=[torch_ddp,torch_ps]", *keys)
    assert "staleness" in capsys.readouterr().out
    assert [run["steps"] for run in result_in(tmp_path)["runs"].values()] == [24, 47]


def test_mirrored_replicas_and_ddp_pass_check_with_several_passes(check):
    layout = "layout.workers=2", "train.backward_passes=2", "train.max_steps=2"
    result = check(*models(), "frameworks=[tf_mirrored,torch_ddp]", *layout)
    assert result["verdict"] == "pass", result["summary"]


def test_a_fault_is_found_with_mirrored_replicas_under_test(check):
    faulty = factory("optimizer.tf", "originals", "slight_decay")
    result = check(*TINY, faulty, "frameworks=[torch_ddp,tf_mirrored]", "layout.workers=2")
    assert (result["verdict"], result["divergence"]["stage"]) == ("fail", "update")


@pytest.mark.parametrize("framework", ["tf", "tf_mirrored", "torch", "torch_ddp", "lightning"])
def test_backward_passes_add_up_and_compression_only_rounds(trained, framework):
    whole = trained("torch", *PLAIN, "train.batch_size=32", workers=1)
    keys = *PLAIN, "train.batch_size=8", "train.backward_passes=2"
    # The trace and the log come with it, to spare the suite further runs.
    summed = trained(framework, *keys, "timeline=true", "layout.log_placement=true")
    assert_same_losses(summed, whole)
    assert 0 < result_in(summed)["communication_share"] < 1
    trace = json.loads((summed / "timeline.json").read_text())
    names = {
        e.get("name", "") for e in (trace if isinstance(trace, list) else trace["traceEvents"])
    }
    expected = {"tf": "ALLREDUCE", "torch": "ALLREDUCE", "tf_mirrored": "MatMul"}
    assert any(expected.get(framework, "aten::addmm") in name for name in names)
    if framework == "tf_mirrored":
        assert "device:CPU:1" in (summed / "logs" / "rank-0.log").read_text()
    if framework in ("tf", "torch", "torch_ddp"):
        rounded = losses_in(trained(framework, *keys, "layout.compression=fp16"))
        assert 1e-9 < np.abs(np.array(rounded) / losses_in(whole) - 1).max() < 1e-3


@pytest.mark.parametrize("side", ["tf", "torch"])
def test_a_device_cuts_the_same_batches_and_masks(trained, side):
    file = {"tf": "originals", "torch": "troubled"}[side]
    fed = trained(side, *PLAIN, factory(f"model.{side}", file, "fed_from_the_device"), workers=1)
    assert result_in(fed)["batches_made_on"] == "device"
    assert_same_losses(fed, trained("torch", *PLAIN, workers=1))


@pytest.mark.parametrize(("framework", "workers"), [("tf", 2), ("torch", 1)])
def test_a_compiled_step_gives_the_same_losses(trained, framework, workers):
    compiled = trained(framework, *PLAIN, "train.batch_size=32", "compile=true", workers=workers)
    assert result_in(compiled)["execution"] == ("xla" if framework == "tf" else "torch.compile")
    assert_same_losses(compiled, trained("torch", *PLAIN, "train.batch_size=32", workers=workers))


@pytest.mark.parametrize("framework", ["tf", "torch"])
def test_bfloat16_computes_coarsely_and_keeps_float32_weights(warm, tmp_path, framework):
    for precision in ("float32", "bfloat16"):
        keys = f"framework={framework}", f"precision={precision}", f"out={tmp_path / precision}"
        warm.command("run", *SMALL, *keys)
    ratios = np.array(losses_in(tmp_path / "bfloat16")) / losses_in(tmp_path / "float32")
    assert 1e-5 < np.abs(ratios - 1).max() < 0.03
    weights = load_tensors(tmp_path / "bfloat16" / "weights.safetensors")
    assert {value.dtype.name for value in weights.values()} == {"float32"}


def test_each_framework_in_an_environment_without_the_other(trained, tmp_path):
    site, keys = Path(np.__file__).parents[1], []
    for side, others in (("tf", ("torch", "lightning")), ("torch", ("tensorflow", "keras"))):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / side], check=True)
        packages = next((tmp_path / side).glob("lib/*/site-packages"))
        for name in (name for name in os.listdir(site) if not name.startswith(others)):  # noqa: PTH208
            (packages / name).symlink_to(site / name)
        keys.append(f"python.{side}={tmp_path / side}/bin/python")
    keys += ["frameworks=[tf,torch]", "layout.workers=2", f"out={tmp_path}/out"]
    twinrun("compare", *SMALL, *keys)
    for side, other in (("tf", "torch"), ("torch", "tensorflow")):
        assert losses_in(tmp_path / "out" / side) == losses_in(trained(side, *SMALL))
        assert other not in result_in(tmp_path / "out" / side)["versions"]


def test_a_chief_that_gets_no_step_records_the_others(trained):
    result = result_in(
        trained("torch_ps", *PLAIN, factory("model.torch", "troubled", "has_a_late_chief"))
    )
    assert (result["steps"], result["asynchronous"]["shares"]) == (5, [0, 1])
