"""`twinrun check`: compare training step by step; locate and explain a difference."""

import dataclasses
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runners import console, output
from runners.cli import KEYS_HELP, execute
from runners.experiment import Experiment, config_from
from runners.launch.launcher import Launcher
from runners.verdicts import STATUS, overall
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.schema import Config, Framework, Precision, is_asynchronous, side_of
from twinrun.shared.distributed.job import Task
from twinrun.shared.errors import ExitStatus, Float64UnavailableError, InputError
from twinrun.shared.files import write_json
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.parity.measures import SAFETY, Rounding
from twinrun.shared.parity.scope import Scope, scope_of
from twinrun.shared.parity.stepping import DEFAULT_STEPS
from twinrun.shared.records import from_json, to_json
from twinrun.shared.train import run_folder
from twinrun.shared.train.results import FORMAT_VERSION

USAGE = f"""
usage: twinrun check [frameworks=[tf,torch]] [key=value ...]

Takes {DEFAULT_STEPS} steps (or train.max_steps) on each framework in float64, from the same
state and on the same batches. Compares every layer's output, the loss, gradients, updates,
optimizer state and BatchNorm statistics. A failure says where it starts, why, and what to change.

Examples:
  twinrun check
  twinrun check model.tf=old.py:build model.torch=new.py:build data.path=digits.npz
  twinrun check experiment=alexnet_small semantics=native
  twinrun check layout.workers=2 frameworks=[tf,torch,lightning] parity.accept=[batchnorm_variance]
{KEYS_HELP}"""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher).with_recipe("own")
    if config.seeds > 1:
        raise InputError("check takes one seed=. For several, use compare.")
    frameworks = config.frameworks or ("tf", "torch")
    _refuse_what_has_no_exact_steps(config, frameworks)
    experiment = Experiment.ready(config, frameworks, launcher)
    folder = output.folder_for(config, "check")
    with output.claim(folder, config):
        experiment.announce("Checking")
        float32_asked = command_line.settings.get("precision") == "float32"
        result = checked(experiment, folder, float32_asked=float32_asked)
        write_json(folder / run_folder.RESULT, result)
        from runners.report.pages import write_check_report

        write_check_report(folder, config, result)
    console.out.print(result["summary"])
    for label in ("warning", "note"):
        console.print_notes(
            label, (n for n in result[f"{label}s"] if n not in experiment.data.notes)
        )
    console.out.print(f"Report: {folder / run_folder.REPORT}")
    return STATUS[result["verdict"]]


def _refuse_what_has_no_exact_steps(config: Config, frameworks: Sequence[Framework]) -> None:
    if config.dropout == "native":
        raise InputError("check needs the same masks on both sides. Leave out dropout=native.")
    if name := next(filter(is_asynchronous, frameworks), None):
        raise InputError(
            f"{name} is asynchronous: which weights a step reads depends on timing, so no two runs "
            "share their steps.\nCheck the models with frameworks=[tf,torch], and the servers by "
            "convergence, with `compare seeds=5`."
        )
    for key, value in (("precision", "bfloat16"), ("layout.compression", "fp16")):
        if as_flat(config)[key] == value:
            raise InputError(
                f"{key}={value} rounds so coarsely that it would hide faults. Check without it, "
                "and test its effect with `compare seeds=5`."
            )


def checked(experiment: Experiment, folder: Path, float32_asked: bool = False) -> dict[str, Any]:
    precision: Precision = "float32" if float32_asked else "float64"
    warnings = []
    try:
        recorded, ports = _steps(experiment, folder, precision)
    except Float64UnavailableError as error:
        precision = "float32"
        recorded, ports = _steps(experiment, folder, precision)
        warnings.append(f"float64 is not available for this model. {error}")
    floor = SAFETY * Rounding.of(precision).unit
    if precision == "float32":
        warnings.append(
            f"Single steps were checked in float32, with a weaker tolerance: at least {floor:.1e} "
            "of a tensor's size, and far more for gradients. Small faults can pass."
        )

    def gathered(key: str) -> list[Any]:
        every = [item for port in ports.values() for item in port[key]]
        return [item for index, item in enumerate(every) if item not in every[:index]]

    config, reference = experiment.config, experiment.frameworks[0]
    every = {reference: recorded, **ports}
    infos = {
        side_of(name): from_json(ModelInfo, each.pop("survey")) for name, each in every.items()
    }
    scope = scope_of(config, dict(infos), precision)
    result = {
        "format_version": FORMAT_VERSION,
        "command": "check",
        "experiment": config.name,
        "verdict": overall(port["verdict"] for port in ports.values()),
        "divergence": next((p["divergence"] for p in ports.values() if p["divergence"]), None),
        "frameworks": list(experiment.frameworks),
        "workers": config.layout.workers,
        "steps": recorded.pop("steps"),
        "precision": precision,
        "tolerance_floor": floor,
        "scope": dataclasses.asdict(scope),
        "accepted": gathered("accepted"),
        "warnings": warnings + gathered("warnings"),
        "notes": experiment.data.notes + gathered("notes"),
        "reference": recorded | to_json(experiment.provenance(reference)),
        "ports": {
            name: port | to_json(experiment.provenance(name)) for name, port in ports.items()
        },
    }
    return result | {"summary": _summary(result, scope)}


def _steps(
    experiment: Experiment, folder: Path, precision: Precision
) -> tuple[dict[str, Any], dict[Framework, dict[str, Any]]]:
    """The reference records its steps; then each other framework replays them."""

    def run(task: Task, framework: Framework) -> dict[str, Any]:
        config: Config = dataclasses.replace(
            experiment.config, framework=framework, precision=precision
        )
        own, reference = folder / framework, folder / output.REFERENCE
        start = experiment.start_from(config, own) if task == "record" else None
        if side_of(framework) == "torch":
            experiment.read_keras_recipe(own)
        job = experiment.job(task, config, own, start_from=start, reference=reference)
        with console.status.status(f"Stepping {framework}"):
            done = experiment.launcher.run(job, dict[str, Any])
        value: dict[str, Any] = done.reply | to_json(done.layout) | {"lost": done.lost}
        if task == "record":
            experiment.infos[side_of(framework)] = from_json(ModelInfo, value["survey"])
        return value

    reference, *others = experiment.frameworks
    try:
        return run("record", reference), {name: run("replay", name) for name in others}
    finally:
        shutil.rmtree(folder / output.REFERENCE, ignore_errors=True)


def _summary(result: dict[str, Any], scope: Scope) -> str:
    reference, steps = result["frameworks"][0], result["steps"]
    lines = []
    for name, port in result["ports"].items():
        if found := port["divergence"]:
            own = ", ".join(f"{layer} in {side}" for side, layer in found["own_names"].items())
            layer = f"{own} (twinrun's {found['layer']})" if own else found["layer"]
            lines += [
                f"FAIL: {name} does not train like {reference}.",
                f"  where: step {found['step']}, {found['stage']}, {layer}, {found['tensor']}",
                f"  by:    {found['amount']}",
                *(
                    f"  cause: {c['words']}" + (f"\n  fix:   {c['fix']}" if c["fix"] else "")
                    for c in found["causes"]
                ),
                *([found["pairing"]] if found["pairing"] else []),
            ]
        elif port["reason"]:
            lines.append(f"INCONCLUSIVE for {name} against {reference}. {port['reason']}")
        else:
            lines.append(
                f"PASS: {name} trains like {reference}. {len(port['measures']):,} comparisons over "
                f"{steps} step{'s' * (steps > 1)} in {result['precision']}; the largest difference "
                f"is {port['worst_ratio']:.2g} of its tolerance."
            )
        lines += [f"  accepted: {each['name']}: {each['difference']}" for each in port["accepted"]]
    return "\n".join(lines + scope.lines())


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
