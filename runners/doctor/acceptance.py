"""Accepts a machine: runs every test on every framework that it has, and writes the file."""

import shutil
from collections.abc import Callable
from itertools import filterfalse, product
from pathlib import Path
from typing import get_args

from runners import console
from runners.doctor import allreduce, environment, file, training
from runners.doctor.result import AllreduceFigures, DoctorResult, Outcome
from runners.doctor.subject import Measurement, Subject, new_log_folder
from runners.launch import requirements
from runners.launch.host_info import visible_gpus
from runners.launch.launcher import Launcher
from twinrun.shared.config.hosts import slots_by_host
from twinrun.shared.config.schema import Config, Framework, is_asynchronous
from twinrun.shared.errors import InputError, RunError

TESTS: dict[str, Callable[[Subject], Measurement]] = {
    "allreduce": allreduce.over_nccl,
    "losses": training.against_the_cpu,
    "benchmark": training.benchmark,
    "capture": training.captured,
}
_SHARED_REPLICA_MB = 1024
_WITHOUT_NCCL = (
    "NCCL needs two workers with a GPU each. An allreduce without it shows that workers find each "
    "other and add correctly. It does not show that NCCL, or any job on several GPUs, works."
)


def accept(config: Config, launcher: Launcher) -> DoctorResult:
    """Tests on `layout.device`, `cpu` or `gpu`. Raises if no framework can be tested.

    The file is written after each test, so it also tells of a run that hung or was stopped.
    """
    path = file.choose(config)
    frameworks = config.frameworks or tuple(filterfalse(is_asynchronous, get_args(Framework)))
    reasons = {name: _why_not_tested(config, name, launcher) for name in frameworks}
    result = DoctorResult(
        device=config.layout.device,
        workers=config.layout.workers,
        machine=environment.machine(config),
        not_tested={name: reason for name, reason in reasons.items() if reason},
    )
    file.save(path, result)
    tested = [name for name in frameworks if name not in result.not_tested]
    problems = []
    for framework, test in product(tested, TESTS):
        logs = new_log_folder(f"{framework}-{test}")
        with console.status.status(f"Testing {framework}: {test}"):
            outcome = _run(test, Subject(_layout_for(config, framework), launcher, logs))
        if not outcome.passed:
            kept = f"\nThe logs are in {logs}" if outcome.logs else ""
            problems.append(f"{framework}, {test}: {outcome.summary}{kept}")
        if not outcome.logs:
            shutil.rmtree(logs)
        figures = outcome.figures
        if outcome.passed and isinstance(figures, AllreduceFigures) and figures.used_nccl:
            result.nccl_passed.append(framework)
        result.tests.append(outcome)
        file.save(path, result)
    result.verdict = "pass" if tested and not problems else "fail"
    file.save(path, result)
    _print(result, problems, path)
    if not tested:
        raise InputError("No framework can be tested here. docs/gpus.md has the set-up.")
    return result


def _why_not_tested(config: Config, framework: Framework, launcher: Launcher) -> str | None:
    layout = config.layout
    if is_asynchronous(framework):
        return "It has no allreduce, and no common step to compare or time."
    try:
        requirements.require(Config(python=config.python), framework)
    except InputError as error:
        return str(error)
    if layout.device == "gpu" and (lacking := requirements.without_cuda(config, [framework])):
        return f"{lacking[0]} came without CUDA."
    if layout.device == "gpu" and not launcher.has_gpus():
        return "The host shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    several_hosts = layout.hosts and len(slots_by_host(layout.hosts)) > 1
    if framework == "tf_mirrored" and (several_hosts or not launcher.rank_info.one_host):
        return "It has all its replicas on one host."
    return None


def _layout_for(config: Config, framework: Framework) -> Config:
    """Mirrored replicas share a GPU only if each is given a part of its memory."""
    layout = config.layout
    shared = layout.share_gpus and max(layout.workers, 2) > len(visible_gpus())
    if framework == "tf_mirrored" and shared and not layout.gpu_memory_mb:
        return config.on(framework, gpu_memory_mb=_SHARED_REPLICA_MB)
    return config.on(framework)


def _run(test: str, subject: Subject) -> Outcome:
    """Runs one test. Only a signal keeps the next from starting."""
    try:
        found = TESTS[test](subject)
    except (InputError, RunError, OSError) as error:
        found = Measurement(passed=False, summary=file.redacted(str(error)), figures=None)
    return Outcome(
        framework=subject.config.framework,
        test=test,
        passed=found.passed,
        summary=found.summary,
        figures=found.figures,
        logs={} if found.passed else file.log_tails(subject.folder),
    )


def _print(result: DoctorResult, problems: list[str], path: Path) -> None:
    if result.tests:
        rows = [
            (each.framework, each.test, f"ok: {each.summary}" if each.passed else "FAILED")
            for each in result.tests
        ]
        console.print_table([("Framework", "Test", "Outcome"), *rows])
    console.print_notes("not tested", (f"{name}: {why}" for name, why in result.not_tested.items()))
    console.print_notes("problem", problems)
    allreduces = (each.figures for each in result.tests if each.passed)
    if any(isinstance(each, AllreduceFigures) and not each.used_nccl for each in allreduces):
        console.print_notes("note", [_WITHOUT_NCCL])
    console.out.print(f"Report: {path}")
