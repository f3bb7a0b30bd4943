"""`doctor layout.device=gpu`. The workers are real and run on the CPU; only the GPUs are faked."""

import json
from dataclasses import replace

import pytest

from runners.doctor import acceptance
from runners.doctor.result import DoctorResult
from runners.horovod_build.installed import installed_here
from runners.launch import requirements
from tests.support import PORTS, twinrun
from tests.warm import ForkingLauncher
from twinrun.shared.config.loading import load
from twinrun.shared.errors import InputError, StoppedError
from twinrun.shared.records import load_record

BRIEF = "bench.seconds=0.2", "bench.warmup_seconds=0"
NVIDIA_SMI = """#!/bin/sh
for n in $(seq {count}); do
  case "$1" in
    *driver_version*) echo "GPU-$n, 580.1, 9.0, 81559 MiB" ;;
    *) echo "$n, GPU-$n, Card, 3, 0" ;;
  esac
done
"""


class OnTheCpu(ForkingLauncher):
    """Places each job on the GPUs, as the command asks, and starts its workers without them."""

    def __init__(self, forking):
        super().__init__(forking)
        self.placed = []
        self.change = lambda job: job

    def _start(self, job, ranks, in_process):
        self.placed.append((job.config.framework, job.task, [each.gpus for each in job.places]))
        job = self.change(job)
        places = [replace(each, gpus=[]) for each in job.places]
        super()._start(replace(job, places=places), ranks, in_process)


@pytest.fixture
def launcher(_forking):
    return OnTheCpu(_forking)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives the host some GPUs, and says what is installed."""

    def set_up(cards, without=("lightning",), with_cuda=("torch",)):
        (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI.format(count=cards))
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        here = installed_here()
        versions = {name: each for name, each in here.versions.items() if name not in without}
        installed = replace(here, versions=versions, with_cuda=with_cuda)
        monkeypatch.setattr(requirements, "installed_in", lambda _: installed)
        monkeypatch.chdir(tmp_path)

    return set_up


@pytest.fixture
def doctor(launcher, tmp_path):
    """Runs the command on `torch_ddp`, with `tf` as a framework without CUDA. Gives its file."""

    def run(*keys, status=0, frameworks="[tf,torch_ddp]"):
        keys = "layout.device=gpu", f"frameworks={frameworks}", *BRIEF, *keys
        assert launcher.command("doctor", *keys) == status
        return load_record(DoctorResult, tmp_path / "twinrun-doctor.json")

    return run


@pytest.fixture
def only_allreduce(monkeypatch):
    monkeypatch.setattr(acceptance, "TESTS", {"allreduce": acceptance.TESTS["allreduce"]})


def outcomes(result):
    return [(each.test, each.passed) for each in result.tests]


def test_every_framework_passes_with_the_cpu_as_the_device(forked, tmp_path):
    config = load(["layout.device=cpu", "layout.workers=2", *BRIEF, f"out={tmp_path}/a/b.json"])
    forked.connect(config)
    result = acceptance.accept(config, forked)
    assert load_record(DoctorResult, tmp_path / "a" / "b.json") == result
    assert outcomes(result) == [(test, True) for test in acceptance.TESTS] * 5
    assert (result.verdict, result.not_tested, result.nccl_passed) == ("pass", {}, [])
    assert [path.name for path in tmp_path.rglob("*")] == ["a", "b.json"]


@pytest.mark.gpu
def test_this_machines_gpus_pass(gpus, tmp_path):
    if not gpus or not installed_here().with_cuda:
        pytest.skip("needs a GPU, and a framework with CUDA")
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
    twinrun("doctor", "layout.device=gpu", *BRIEF, env=variables, cwd=tmp_path)
    result = load_record(DoctorResult, tmp_path / "twinrun-doctor.json")
    assert bool(result.nccl_passed) == (len(gpus) > 1)


def test_each_card_gets_a_worker_and_what_is_lacking_is_named(machine, doctor, launcher):
    machine(cards=3)
    result = doctor(frameworks="[tf,torch_ddp,lightning,torch_ps]")
    cards = [["GPU-1"], ["GPU-2"], ["GPU-3"]]
    jobs = [("allreduce", cards), ("train", cards), ("train", [[]] * 3), ("time", cards)]
    jobs.append(("train", cards))
    assert launcher.placed == [("torch_ddp", *job) for job in jobs]
    assert list(result.not_tested) == ["tf", "lightning", "torch_ps"]
    assert result.not_tested["tf"] == "tensorflow came without CUDA."
    assert "needs lightning" in result.not_tested["lightning"]
    assert result.machine.driver == "580.1"
    assert [each.compute_capability for each in result.machine.gpus] == ["9.0"] * 3
    assert "nvidia-nccl-cu13" in result.machine.versions["torch"]
    added, losses, speed, _ = (each.figures for each in result.tests)
    assert result.tests[-1].summary.startswith("not tested. The step was not captured")
    assert (added.sum, len(losses.losses), speed.performance.workers) == (6, 5, 3)
    assert result.nccl_passed == []  # These workers said that they used Gloo.


@pytest.mark.parametrize("total", [3, 4])
def test_nccl_passes_only_with_the_right_sum(
    machine, doctor, launcher, only_allreduce, monkeypatch, capsys, total
):
    machine(cards=2)
    run = launcher.run

    def over_nccl(job, reply_type):
        done = run(job, reply_type)
        return replace(done, reply=replace(done.reply, transport="ddp-nccl", sum=total))

    monkeypatch.setattr(launcher, "run", over_nccl)
    result = doctor(status=0 if total == 3 else 2)
    assert result.nccl_passed == (["torch_ddp"] if total == 3 else [])
    assert "NCCL did not run" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "gpus", "words"),
    [
        ((), [], "on the CPU"),
        (("layout.share_gpus=true",), ["GPU-1"], "sharing a GPU"),
        (("layout.share_gpus=true", "layout.workers=2"), ["GPU-1"], "sharing a GPU"),
    ],
)
def test_one_card_cannot_test_nccl(
    machine, doctor, launcher, only_allreduce, capsys, keys, gpus, words
):
    machine(cards=1, with_cuda=("tensorflow", "torch"))
    result = doctor(*keys, frameworks="[torch_ddp,tf_mirrored]")
    assert [places for *_, places in launcher.placed] == [[gpus, gpus], [gpus]]
    assert (result.verdict, result.nccl_passed) == ("pass", [])
    assert all(each.summary.endswith(f"{words}; NCCL did not run") for each in result.tests)
    assert "does not show that NCCL" in capsys.readouterr().out


def test_losses_that_differ_a_little_fail_and_the_benchmark_still_runs(machine, doctor, launcher):
    def with_another_rate(job):
        optimizer = replace(job.config.optimizer, lr=job.config.optimizer.lr * (1 + 1e-6))
        return replace(job, config=replace(job.config, optimizer=optimizer)) if job.on_gpu else job

    machine(cards=1)
    launcher.change = with_another_rate
    result = doctor(status=2)
    assert outcomes(result)[:3] == [("allreduce", True), ("losses", False), ("benchmark", True)]
    assert 1e-9 < result.tests[1].figures.relative_difference < 1e-6
    assert result.verdict == "fail"


@pytest.mark.parametrize(
    ("name", "passed"), [("small", True), ("with_a_stale_step", False), ("refused_by_cuda", False)]
)
def test_capture_passes_only_with_the_eager_losses(
    machine, doctor, launcher, monkeypatch, name, passed
):
    def with_graphs(job):
        model = replace(job.config.model, torch=f"{PORTS}/captured.py:{name}")
        return replace(job, config=replace(job.config, model=model))

    machine(cards=1)
    monkeypatch.setattr(acceptance, "TESTS", {"capture": acceptance.TESTS["capture"]})
    launcher.change = with_graphs
    (outcome,) = doctor(status=0 if passed else 2).tests
    compared = "cuda graph: float64 losses over 12 steps differ from eager"
    assert ("CUDA refused it" if name == "refused_by_cuda" else compared) in outcome.summary


def test_a_failure_brings_its_log_and_no_secret(machine, doctor, launcher, monkeypatch, tmp_path):
    model = tmp_path / "model.py"
    model.write_text(
        "def build():\n"
        "    print('noise ' * 2000, 'fetching https://me:hunter2@localhost/', flush=True)\n"
        "    raise ValueError('refused made-up-value')\n"
    )

    def broken(job):
        changed = replace(job.config, model=replace(job.config.model, torch=f"{model}:build"))
        return replace(job, config=changed) if job.task == "train" else job

    machine(cards=1)
    monkeypatch.setenv("SOME_API_TOKEN", "made-up-value")
    launcher.change = broken
    result = doctor(status=2)
    assert outcomes(result)[:3] == [("allreduce", True), ("losses", False), ("benchmark", True)]
    (log,) = result.tests[1].logs.values()
    assert len(log) == 4000
    assert "ValueError: refused [removed]" in log and "https://[removed]@localhost" in log
    text = (tmp_path / "twinrun-doctor.json").read_text()
    assert "made-up-value" not in text and "SOME_API_TOKEN" not in text


def test_a_signal_ends_the_tests_and_leaves_what_was_found(machine, doctor, launcher, tmp_path):
    def stopped(job):
        if job.task == "train":
            raise StoppedError("Stopped by a signal.")
        return job

    machine(cards=1)
    launcher.change = stopped
    with pytest.raises(StoppedError):
        doctor()
    result = load_record(DoctorResult, tmp_path / "twinrun-doctor.json")
    assert (result.verdict, outcomes(result)) == ("unfinished", [("allreduce", True)])


def test_it_is_an_error_if_nothing_came_with_cuda(machine, doctor):
    machine(cards=1, with_cuda=())
    with pytest.raises(InputError, match="No framework can be tested"):
        doctor()


def test_a_broken_driver_is_in_the_file_which_replaces_the_last(machine, tmp_path):
    machine(cards=0)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho version mismatch; exit 18")
    for _ in range(2):
        assert "shows no GPU" in twinrun("doctor", "layout.device=gpu", status=2).stdout
    found = json.loads((tmp_path / "twinrun-doctor.json").read_text())
    assert (found["verdict"], found["tests"]) == ("fail", [])
    assert "version mismatch" in found["machine"]["driver_problem"]


@pytest.mark.parametrize("text", [b"", b"\xff", b"[]", b'{"format_version": 1, "command": "run"}'])
def test_anothers_file_is_replaced_only_if_asked(machine, doctor, tmp_path, text):
    machine(cards=0)
    (tmp_path / "twinrun-doctor.json").write_bytes(text)
    with pytest.raises(InputError, match=r"did not write it.*overwrite=true"):
        doctor()
    assert (tmp_path / "twinrun-doctor.json").read_bytes() == text
    with pytest.raises(InputError, match="No framework"):
        doctor("overwrite=true")
    assert load_record(DoctorResult, tmp_path / "twinrun-doctor.json").verdict == "fail"


@pytest.mark.parametrize(("out", "words"), [(".", "not a plain file"), ("nvidia-smi/a", "Cannot")])
def test_an_out_that_cannot_be_written_is_refused_before_any_test(
    machine, doctor, launcher, out, words
):
    machine(cards=1)
    with pytest.raises(InputError, match=words):
        doctor(f"out={out}", "overwrite=true")
    assert not launcher.placed
