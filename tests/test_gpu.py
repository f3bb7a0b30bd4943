"""On a real GPU. Each test skips without one."""

import json

import pytest

from runners.horovod_build.installed import installed_here
from tests.support import (
    EXACT,
    SMALL,
    TINY,
    assert_same_losses,
    factory,
    models,
    result_in,
    twinrun,
)

pytestmark = pytest.mark.gpu
SHARED = "layout.workers=2", "layout.share_gpus=true"


@pytest.fixture
def on_gpu(gpus, tmp_path):
    def run(command, framework, *keys, status=0, out="out"):
        library = "tensorflow" if framework.startswith("tf") else "torch"
        if not gpus or library not in installed_here().with_cuda:
            pytest.skip(f"needs a GPU, and {library} with CUDA")
        named = [f"framework={framework}"] if command == "run" else []
        variables = {"CUDA_VISIBLE_DEVICES": gpus[0].uuid}
        said = twinrun(
            command, *named, *keys, f"out={tmp_path / out}", env=variables, status=status
        )
        return said.stderr if status else tmp_path / out

    return run


@pytest.mark.parametrize("framework", ["tf", "torch", "lightning", "torch_ps"])
def test_a_gpu_gives_the_cpus_losses(on_gpu, trained, framework):
    keys = *SMALL, "train.max_steps=45"
    out = on_gpu("run", framework, *keys)
    assert_same_losses(out, trained("torch", *keys, workers=1))
    result = result_in(out)
    assert (result["device"], result["batches_made_on"]) == ("gpu", "device")
    assert result["peak_device_bytes"] > 0


@pytest.mark.parametrize("framework", ["tf", "tf_mirrored", "torch", "torch_ddp", "lightning"])
def test_two_workers_share_a_card(on_gpu, trained, framework):
    keys = "experiment=alexnet_small", *EXACT, "train.max_steps=3"
    out = on_gpu("run", framework, *keys, *SHARED, "layout.gpu_memory_mb=2048")
    assert_same_losses(out, trained("torch_ddp", *keys))


@pytest.mark.parametrize("framework", ["tf", "torch", "lightning"])
@pytest.mark.parametrize("experiment", ["mnist_cnn", "alexnet_small"])
def test_a_captured_step_gives_the_eager_losses(on_gpu, framework, experiment):
    keys = f"experiment={experiment}", *EXACT, "train.max_steps=10"
    captured = on_gpu("run", framework, *keys, "capture=true", out="captured")
    assert result_in(captured)["execution"] == ("xla" if framework == "tf" else "cuda graph")
    assert_same_losses(captured, on_gpu("run", framework, *keys))


def test_horovod_sums_between_two_graphs(on_gpu):
    keys = *SMALL, *SHARED, "train.max_steps=10"
    captured = on_gpu("run", "torch", *keys, "capture=true", out="captured")
    assert result_in(captured)["execution"] == "cuda graph"
    assert_same_losses(captured, on_gpu("run", "torch", *keys))


def test_more_workers_than_gpus_are_refused(on_gpu):
    assert "share_gpus" in on_gpu("run", "torch_ddp", *TINY, "layout.workers=2", status=2)


def test_check_runs_on_a_gpu(on_gpu):
    out = on_gpu("check", "torch", *models(), "frameworks=[torch,lightning]", "train.max_steps=2")
    assert (result_in(out)["verdict"], result_in(out)["reference"]["device"]) == ("pass", "gpu")


def test_a_gpu_run_resumes_a_cpu_run_and_the_two_are_not_compared(on_gpu, trained):
    keys = f"resume={trained('torch', *SMALL, 'train.max_steps=2', workers=1)}", "train.max_steps=4"
    out, on_cpu = on_gpu("run", "torch", *keys), trained("torch", *SMALL, workers=1)
    assert_same_losses(out, on_cpu)
    assert "layout.device" in twinrun("compare", out, on_cpu, status=2).stderr


@pytest.mark.parametrize("framework", ["torch", "lightning"])
def test_no_step_waits_for_the_gpu(on_gpu, framework):
    keys = "train.max_steps=32", "timeline=true", "precision=bfloat16", "eval.max_samples=1"
    trace = json.loads((on_gpu("run", framework, *keys) / "timeline.json").read_text())
    on_host = [event for event in trace["traceEvents"] if event.get("cat") != "gpu_user_annotation"]
    names = [event["name"] for event in sorted(on_host, key=lambda event: event.get("ts", 0))]
    steps = [index for index, name in enumerate(names) if name.startswith("Optimizer.step")]
    steady = names[steps[6] : steps[-1]]
    assert "cudaLaunchKernel" in steady
    assert not [name for name in steady if "Synchronize" in name]


def test_a_nan_is_named_though_the_gpu_runs_ahead(on_gpu):
    keys = *TINY, factory("model.torch", "troubled", "turns_nan_alone")
    assert "at step 17." in on_gpu("run", "torch", *keys, status=3)
