"""`twinrun port`: write a Keras model as PyTorch code, and prove that it trains alike."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from runners import console, output
from runners.check.result import CheckResult
from runners.check.running import run_check
from runners.cli import execute
from runners.experiment import Experiment, config_from
from runners.launch import requirements
from runners.launch.launcher import Launcher
from runners.port import scripts
from runners.port.experiment_file import experiment_yaml, paired
from runners.port.formatting import formatted
from runners.port.source import Source, source_of
from runners.verdicts import STATUS
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.loading import load_settings
from twinrun.shared.config.schema import Config
from twinrun.shared.config.script import Script
from twinrun.shared.errors import ExitStatus, InputError
from twinrun.shared.files import write_text
from twinrun.shared.model.factories import file_of
from twinrun.shared.model.initializers import initializer_warnings, spreads
from twinrun.shared.port.graph import ARRAYS, CONVERTED, KERAS_WEIGHTS, STATE_DICT, Graph
from twinrun.shared.port.model_file import write_port
from twinrun.shared.train import run_folder
from twinrun.shared.train.results import ResultHeader

USAGE = """
usage: twinrun port model.tf=FACTORY|FILE [out=FOLDER] [key=value ...]
       twinrun port script.tf="FILE ARGUMENTS" [out=FOLDER] [key=value ...]

Writes the Keras model, its loss and its optimizer as PyTorch code that needs neither twinrun nor
Keras, with the converted weights and a training script. Then it runs `check` on those files: on
your data.path or data.load, or else on MNIST or on inputs made from the Keras model's input spec.

Examples:
  twinrun port model.tf=old.py:build data.path=data.npz out=ported
  twinrun port model.tf=trained.keras out=ported
  twinrun port script.tf="train.py --epochs 5" out=ported
  twinrun compare experiment=ported/experiment.yaml seeds=5

Exit status: 0 proved, 1 the port trains otherwise, 2 bad input, or something could not be ported
and the rest was written, 3 a run failed, 4 inconclusive.
"""
EXPERIMENT = "experiment.yaml"
_MADE_UP = "Data that was made up from the Keras model's input spec. Load your own instead."
_FILES = (
    *("keras_compat.py", "train.py", "data.py", scripts.DATA, KERAS_WEIGHTS),
    *(STATE_DICT, EXPERIMENT, "model.py"),
)


@dataclass(frozen=True, kw_only=True)
class PortResult(ResultHeader):
    """The `result.json` of `twinrun port`."""

    verdict: str
    """That of the check, or `incomplete` if there was none."""
    not_ported: list[str]
    files: list[str]
    lines: int
    """Those of `model.py`."""
    check: CheckResult | None
    warnings: list[str]
    summary: str


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher).with_recipe("own")
    folder = output.folder_for(config, "port")
    _refuse_to_replace_inputs(config, folder)
    with output.claim(folder, config, sources=_FILES):
        try:
            source = source_of(config, command_line, launcher, folder)
            holes, notes = _write(source, folder)
            check, obstacle = (None, "") if holes else _check(source.experiment, folder)
        finally:
            for leftover in (output.REFERENCE, "__pycache__"):
                shutil.rmtree(folder / leftover, ignore_errors=True)
        files = [name for name in reversed(_FILES) if (folder / name).exists()]
        lines = len((folder / "model.py").read_text(encoding="utf-8").splitlines())
        wrote = f"Wrote {folder}: model.py ({lines} lines), {', '.join(files[1:])}."
        result = PortResult(
            command="port",
            experiment=config.name,
            verdict=check.verdict if check else "incomplete",
            not_ported=holes,
            files=files,
            lines=lines,
            check=check,
            warnings=source.warnings + (check.warnings if check else []),
            summary="\n".join([wrote, *_verdict_lines(check, holes, obstacle)]),
        )
        run_folder.write_result(folder, result)
        if check:
            from runners.report.pages import write_check_report

            write_check_report(folder, config, check)
    if not check:
        print(f"error: {result.summary}", file=sys.stderr)
        return ExitStatus.BAD_INPUT
    console.print_verdict(
        result.summary, result.warnings, [*notes, *check.notes], folder / run_folder.REPORT
    )
    return STATUS[check.verdict]


def _refuse_to_replace_inputs(config: Config, folder: Path) -> None:
    references = config.model.tf, config.loss.tf, config.optimizer.tf, config.data.load
    given = [file_of(each) for each in references if each]
    given += [Path(each) for each in (config.data.path, config.model.weights) if each]
    given += [Path(Script.of(config, "tf").target)] if config.script.tf else []
    written = {(folder / name).resolve() for name in _FILES}
    for file in (each for each in given if each and each.resolve() in written):
        raise InputError(
            f"The port would replace {file}, which it is made from. Choose another out."
        )


def _write(source: Source, folder: Path) -> tuple[list[str], list[str]]:
    """Writes the port's files. Returns what could not be ported, and any notes."""
    experiment = source.experiment
    config = experiment.config
    scratch = folder / output.REFERENCE
    on_cpu = replace(experiment, device="cpu")
    exporting = replace(config.on("tf", workers=1, hosts=None), precision="float32")
    with console.status.status("Reading the Keras model"):
        job = on_cpu.job("port", exporting, folder / "tf", reference=scratch)
        graph = experiment.launcher.run(job, Graph).reply
    with console.status.status("Writing the port"):
        arrays = run_folder.load_tensors(scratch / ARRAYS)
        port = write_port(graph, arrays, takes_arguments=bool(config.model.args))
        pair = paired(config, folder, graph, port, own_data=source.made_up)
        factory = str(pair.model.torch).rpartition(":")[2]
        train = scripts.train_script(
            config, experiment.data, graph, port, factory=factory, made_up=source.made_up
        )
        sources = {"model.py": port.model, "keras_compat.py": port.keras_compat, "train.py": train}
        if source.made_up:
            sources["data.py"] = scripts.data_loader(experiment.data, _MADE_UP)
        for name, text in sources.items():
            write_text(folder / name, formatted(text))
        write_text(folder / EXPERIMENT, experiment_yaml(pair, folder))
        notes = []
        if not scripts.save_data(folder / scripts.DATA, experiment.data):
            notes.append("The data was too large to copy. Read yours in train.py's load_data.")
        if pair.model.weights == str(folder / KERAS_WEIGHTS):
            shutil.copyfile(scratch / KERAS_WEIGHTS, folder / KERAS_WEIGHTS)
        run_folder.save_tensors(scratch / CONVERTED, port.state)
        fresh = replace(exporting.model, torch=f"{folder / 'model.py'}:build")
        job = on_cpu.job(
            "port", replace(exporting.on("torch"), model=fresh), folder / "torch", reference=scratch
        )
        built = experiment.launcher.run(job, dict[str, list[float]]).reply
    # The check starts from the converted weights, so it would not see another initializer.
    if config.model.init != "keras":
        source.warnings.extend(
            initializer_warnings({"Keras": spreads(port.state), "the port": built})
        )
    if config.optimizer.scale_with_workers and config.name != "quickstart":
        notes.append("The port does not scale its rate with the workers, nor does experiment.yaml.")
    return port.holes, notes


def _check(experiment: Experiment, folder: Path) -> tuple[CheckResult | None, str]:
    """Checks the files as they were written, with each side starting from the saved weights."""
    config = load_settings(
        {"experiment": str(folder / EXPERIMENT)}, experiment.launcher.external_size
    )
    # The check clears its own folder, in which these lie.
    weights = (folder / output.REFERENCE / KERAS_WEIGHTS).rename(folder / f".{KERAS_WEIGHTS}")
    model = replace(
        config.model, torch=f"{folder / 'model.py'}:pretrained", init="own", weights=str(weights)
    )
    experiment = replace(
        experiment, config=replace(config, model=model), frameworks=("tf", "torch")
    )
    try:
        requirements.fingerprint(experiment.config, experiment.frameworks)
        return run_check(experiment, folder), ""
    except InputError as error:
        return None, str(error)
    finally:
        weights.unlink()


def _verdict_lines(check: CheckResult | None, holes: list[str], obstacle: str) -> Iterator[str]:
    if check:
        yield check.summary
    elif obstacle:
        yield f"NOT PROVED: the check could not run. {obstacle}"
    else:
        yield "NOT PORTED, so that each of these places raises NotImplementedError:"
        yield from (f"  {hole}" for hole in holes)
        yield f"Write them in model.py, and then run: twinrun check experiment=.../{EXPERIMENT}"


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
