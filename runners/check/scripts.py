"""Runs a check of scripts: each is observed on its workers, Keras's first."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from runners import console, output
from runners.check.result import CheckedPort, CheckedSide, CheckResult, summary_lines
from runners.check.running import float32_warning, in_widest_precision
from runners.experiment import device_for, hardware
from runners.launch import requirements
from runners.launch.launcher import Launcher
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.loading import built_in, load_settings, title
from twinrun.shared.config.schema import Config, Framework, Precision, Side
from twinrun.shared.config.script import Script
from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import InputError, WorkerLostError
from twinrun.shared.files import sha256_of, tail_of
from twinrun.shared.parity.scripts.verdict import Judged, Replies, judge_scripts
from twinrun.shared.parity.tolerances import Rounding
from twinrun.shared.script.log import WRITTEN, load_logs, log_path
from twinrun.shared.script.reply import ScriptReply
from twinrun.shared.train import run_folder

_FRAMEWORKS: dict[Side, Framework] = {"tf": "tf", "torch": "torch_ddp"}
"""A PyTorch script needs Horovod only if it imports it."""
_KEYS = (
    *("script.", "layout.", "python.", "name", "out", "overwrite", "seed", "precision"),
    *("parity.accept", "train.max_steps", "model.pairs", "model.keep_order", "model.keras"),
    *("model.init", "model.explicit_keys"),
)
"""How those begin that a check of scripts takes."""
_NOT_FOR_SCRIPTS = ("layout.compression", "layout.servers")


def check_scripts(config: Config, launcher: Launcher, *, float32_asked: bool) -> CheckResult:
    config = _ready(config, launcher)
    stem = Path(Script.of(config, config.script.sides[-1]).name).stem
    named = config if config.name not in built_in("experiment") else replace(config, name=stem)
    folder = output.folder_for(named, "check")
    with output.claim(folder, config, also=[f"{side}/{WRITTEN}" for side in _FRAMEWORKS]):
        workers = config.layout.workers
        console.out.print(
            f"Checking {title(config)}: {workers} {config.layout.device.upper()} "
            f"worker{'s' * (workers > 1)}."
        )
        both = len(config.script.sides) > 1
        result, judged = in_widest_precision(
            lambda precision, warnings: _check_in(precision, config, launcher, folder, warnings),
            float32_asked=float32_asked or not both,
        )
        run_folder.write_result(folder, result)
        from runners.report.pages import write_check_report

        write_check_report(folder, config, result, judged.samples)
    console.print_verdict(result.summary, result.warnings, result.notes, folder / run_folder.REPORT)
    return result


def _ready(config: Config, launcher: Launcher) -> Config:
    """Raises for every problem that shows without running a script. Chooses the device."""
    default = as_flat(load_settings({}))
    for key, value in as_flat(config).items():
        applies = key.startswith(_KEYS) and key not in _NOT_FOR_SCRIPTS
        if value != default.get(key) and not applies:
            raise InputError(
                f"{key} does not apply to scripts, which bring their own model, data and loop. "
                "Leave it out, or give the script an argument."
            )
    frameworks = [_FRAMEWORKS[side] for side in config.script.sides]
    for side, framework in zip(config.script.sides, frameworks, strict=True):
        script = Script.of(config, side)
        if not (script.is_module or Path(script.target).is_file()):
            raise InputError(f"script.{side}: there is no file {script.target}. Check the path.")
        requirements.require(config, framework)
    launcher.connect(config)
    launcher.require_shared_files()
    device, warnings = device_for(config, frameworks, launcher)
    for framework in frameworks:
        warnings += launcher.validate_layout(config.on(framework, device=device))
    console.print_notes("warning", dict.fromkeys(warnings))
    return config.on(config.framework, device=device)


def _check_in(
    precision: Precision, config: Config, launcher: Launcher, folder: Path, warnings: list[str]
) -> tuple[CheckResult, Judged]:
    config = replace(config, precision=precision)
    shared = folder / output.REFERENCE
    replies: Replies = {}
    sides: dict[Side, CheckedSide] = {}
    try:
        for side in config.script.sides:
            shutil.rmtree(folder / side / WRITTEN, ignore_errors=True)
            job = Job(
                task="script",
                config=config.on(_FRAMEWORKS[side]),
                folder=folder / side,
                reference=shared,
            )
            if replies and (recorded := replies["tf"].check):
                job = replace(
                    job, guide=recorded.info.description, keras_recipe=recorded.info.recipe
                )
            replies[side], sides[side] = _observe(job, side, launcher)
        with console.status.status("Comparing what the scripts did"):
            logs = {side: load_logs(shared, side, config.layout.workers) for side in replies}
            judged = judge_scripts(config, logs, replies)
    finally:
        shutil.rmtree(shared, ignore_errors=True)
    errors = [reply.error for reply in replies.values() if reply.error]
    if errors and judged.verdict.verdict != "fail":
        raise InputError(errors[0])
    warnings += [f"The steps could not be compared: {error}" for error in errors]
    return _result(config, judged, replies, sides, warnings), judged


def _observe(job: Job, side: Side, launcher: Launcher) -> tuple[ScriptReply, CheckedSide]:
    script = Script.of(job.config, side)
    try:
        with console.status.status(f"Observing {script.name}"):
            done = launcher.run(job, ScriptReply)
    except WorkerLostError as error:
        assert job.reference
        if log_path(job.reference, side, 0).exists():  # The script was no longer running.
            raise
        logs = sorted(job.log(0).parent.glob("rank-*.log"))
        tails = "".join(f"\n{each.name} ends:\n{tail_of(each)}" for each in logs[:2])
        raise InputError(f"script.{side}: {script.name} did not go on: {error}{tails}") from None
    assert job.reference
    samples = log_path(job.reference, side, 0).with_suffix(".train")
    return done.reply, CheckedSide(
        code_sha256=done.reply.code_sha256,
        transport="the script's" if job.config.layout.workers > 1 else "none",
        lost=done.lost,
        **vars(done.layout),
        versions=requirements.installed_for(job.config, job.config.framework).versions,
        hardware=hardware(),
        launcher=launcher.rank_info.launcher or "twinrun",
        data_sha256=sha256_of(samples) if samples.exists() else "",
    )


def _result(
    config: Config,
    judged: Judged,
    replies: Replies,
    sides: Mapping[Side, CheckedSide],
    warnings: list[str],
) -> CheckResult:
    first, last = config.script.sides[0], config.script.sides[-1]
    verdict = judged.verdict
    replayed = replies[last].check if first != last else None
    if replayed and config.precision == "float32":
        warnings.append(float32_warning())
    result = CheckResult(
        command="check",
        experiment=config.name,
        verdict=verdict.verdict,
        divergence=verdict.divergence,
        frameworks=list(sides),
        workers=config.layout.workers,
        steps=replayed.steps if replayed else 0,
        precision=config.precision,
        tolerance_floor=Rounding.of(config.precision).tolerance(0, 1),
        scope=judged.scope,
        accepted=verdict.accepted,
        warnings=[*warnings, *verdict.warnings],
        notes=verdict.notes,
        reference=sides[first],
        ports={last: CheckedPort(**vars(verdict), **vars(sides[last]))},
        scripts={side: str(Script.of(config, side)) for side in sides},
    )
    return replace(result, summary="\n".join(summary_lines(result)))
