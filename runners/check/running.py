"""Runs a check: the reference records its steps, and each other framework replays them."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from runners import console, output
from runners.check.result import CheckedPort, CheckedSide, CheckResult, summary_lines
from runners.experiment import Experiment
from runners.launch.launcher import JobResult
from runners.verdicts import overall
from twinrun.shared.config.schema import Framework, Precision, side_of
from twinrun.shared.distributed.job import Job, Task
from twinrun.shared.errors import Float64UnavailableError
from twinrun.shared.parity.scope import scope_of
from twinrun.shared.parity.tolerances import Rounding
from twinrun.shared.parity.tracing.tracer import CheckReply

T = TypeVar("T")


def run_check(experiment: Experiment, folder: Path, float32_asked: bool = False) -> CheckResult:
    return in_widest_precision(
        lambda precision, warnings: _check_in(precision, experiment, folder, warnings),
        float32_asked=float32_asked,
    )


def in_widest_precision(check: Callable[[Precision, list[str]], T], *, float32_asked: bool) -> T:
    """Calls `check` with a precision, and with the warnings that its choice calls for."""
    if float32_asked:
        return check("float32", [])
    try:
        return check("float64", [])
    except Float64UnavailableError as error:
        warning = f"float64 is not available for this model. {str(error).splitlines()[0]}"
    return check("float32", [warning])


def float32_warning() -> str:
    floor = Rounding.of("float32").tolerance(0, 1)
    return (
        f"Single steps were checked in float32, with a weaker tolerance: at least {floor:.1e} "
        "of a tensor's size, and far more for gradients. Small faults can pass."
    )


def _run_sides(experiment: Experiment, folder: Path) -> dict[Framework, JobResult[CheckReply]]:
    """Where it can, the first candidate runs beside the reference. Others follow one by one."""
    launcher = experiment.launcher
    first = experiment.frameworks[0]

    def job(framework: Framework) -> Job:
        config = replace(experiment.config, framework=framework)
        subfolder = folder / framework
        start = experiment.start_from(config, subfolder) if framework == first else None
        if side_of(first) == side_of(framework) == "torch":  # Else the trace has that recipe.
            experiment.read_keras_recipe(subfolder)
        task: Task = "record" if framework == first else "replay"
        traces = folder / output.REFERENCE
        return experiment.job(task, config, subfolder, start_from=start, reference=traces)

    recording, *replays = map(job, experiment.frameworks)
    with console.showing_stages(launcher):
        if launcher.can_run_together(recording.config):
            done = launcher.run_together(recording, replays.pop(0), CheckReply)
        else:
            done = [launcher.run(recording, CheckReply)]
        experiment.infos[side_of(first)] = done[0].reply.info
        done += [launcher.run(each, CheckReply) for each in replays]
    return dict(zip(experiment.frameworks, done, strict=True))


def _check_in(
    precision: Precision, experiment: Experiment, folder: Path, warnings: list[str]
) -> CheckResult:
    config = replace(experiment.config, precision=precision)
    first, *others = experiment.frameworks
    try:
        done = _run_sides(replace(experiment, config=config), folder)
    finally:
        shutil.rmtree(folder / output.REFERENCE, ignore_errors=True)
    sides = {
        name: CheckedSide(
            code_sha256=each.reply.code_sha256,
            transport=each.reply.transport,
            lost=each.lost,
            **vars(each.layout),
            **vars(experiment.provenance(name)),
        )
        for name, each in done.items()
    }
    recorded = done[first].reply
    infos = {side_of(name): each.reply.info for name, each in done.items()}
    ports = {n: CheckedPort(**vars(done[n].reply.verdict), **vars(sides[n])) for n in others}
    if precision == "float32":
        warnings.append(float32_warning())
    samples = recorded.samples, len(experiment.data.train)
    scope = scope_of(experiment.config, dict(infos), precision, samples)
    every = ports.values()
    result = CheckResult(
        command="check",
        experiment=experiment.config.name,
        verdict=overall(port.verdict for port in every),
        divergence=next((port.divergence for port in every if port.divergence), None),
        frameworks=list(experiment.frameworks),
        workers=experiment.config.layout.workers,
        steps=recorded.steps,
        precision=precision,
        tolerance_floor=Rounding.of(precision).tolerance(0, 1),
        scope=scope,
        accepted=list(dict.fromkeys(each for port in every for each in port.accepted)),
        warnings=[*warnings, *dict.fromkeys(each for port in every for each in port.warnings)],
        notes=[*experiment.data.notes, *dict.fromkeys(n for port in every for n in port.notes)],
        reference=sides[first],
        ports=ports,
    )
    return replace(result, summary="\n".join(summary_lines(result)))
