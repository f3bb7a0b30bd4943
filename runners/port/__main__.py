"""`twinrun port`: write a Keras model as PyTorch code, and prove that it trains alike."""

import shlex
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
from runners.port.folder import CHECK, EXPERIMENT, FILES, MAIN_FILES, write_folder
from runners.port.source import source_of
from runners.verdicts import STATUS
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.loading import load_settings
from twinrun.shared.config.schema import Config
from twinrun.shared.config.script import Script
from twinrun.shared.errors import ExitStatus, InputError
from twinrun.shared.model.factories import file_of
from twinrun.shared.port.graph import KERAS_WEIGHTS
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
    # A folder with the user's own code in it is theirs, whatever its files are called.
    replaceable = (
        MAIN_FILES if output.is_twinrun_folder(folder) or not _is_users(config, folder) else ()
    )
    others = [*(name for name in FILES if name not in replaceable), f"{CHECK}/*/logs/rank-*.log"]
    with output.claim(folder, config, also=others, sources=replaceable):
        try:
            source = source_of(config, command_line, launcher, folder)
            written = write_folder(source, folder)
            holes = written.holes
            check, obstacle = (None, "") if holes else _check(source.experiment, folder)
        finally:
            for leftover in (output.REFERENCE, "__pycache__"):
                shutil.rmtree(folder / leftover, ignore_errors=True)
        files = [name for name in FILES if (folder / name).exists()]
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
            warnings=source.warnings + written.warnings + (check.warnings if check else []),
            summary="\n".join([wrote, *_verdict_lines(check, holes, obstacle, folder)]),
        )
        run_folder.write_result(folder, result)
        if check:
            from runners.report.pages import write_check_report

            write_check_report(folder, config, check)
    if not check:
        print(f"error: {result.summary}", file=sys.stderr)
        return ExitStatus.BAD_INPUT
    console.print_verdict(
        result.summary, result.warnings, [*written.notes, *check.notes], folder / run_folder.REPORT
    )
    return STATUS[check.verdict]


def _inputs_of(config: Config) -> list[Path]:
    references = config.model.tf, config.loss.tf, config.optimizer.tf, config.data.load
    paths = (
        config.data.path,
        config.model.weights,
        config.script.tf and Script.of(config, "tf").target,
    )
    files = [*(file_of(each) for each in references if each), *(Path(x) for x in paths if x)]
    return [each.resolve() for each in files if each]


def _is_users(config: Config, folder: Path) -> bool:
    return folder.resolve() in (Path.cwd().resolve(), *(x.parent for x in _inputs_of(config)))


def _refuse_to_replace_inputs(config: Config, folder: Path) -> None:
    written = {(folder / name).resolve() for name in FILES}
    for file in (each for each in _inputs_of(config) if each in written):
        raise InputError(
            f"The port would replace {file}, which it is made from. Choose another out."
        )


def _check(experiment: Experiment, folder: Path) -> tuple[CheckResult | None, str]:
    """Checks the files as they were written, with each side starting from the saved weights."""
    config = load_settings(
        {"experiment": str(folder / EXPERIMENT)}, experiment.launcher.external_size
    )
    weights = folder / output.REFERENCE / KERAS_WEIGHTS
    model = replace(
        config.model, torch=f"{folder / 'model.py'}:pretrained", init="own", weights=str(weights)
    )
    experiment = replace(
        experiment,
        config=replace(config, model=model, train=experiment.config.train),
        frameworks=("tf", "torch"),
    )
    try:
        requirements.fingerprint(experiment.config, experiment.frameworks)
        return run_check(experiment, folder / CHECK), ""
    except InputError as error:
        return None, str(error)


def _verdict_lines(
    check: CheckResult | None, holes: list[str], obstacle: str, folder: Path
) -> Iterator[str]:
    if check:
        yield check.summary
    elif obstacle:
        yield f"NOT PROVED: the check could not run. {obstacle}"
    else:
        yield "NOT PORTED, so that each of these places raises NotImplementedError:"
        yield from (f"  {hole}" for hole in holes)
        experiment = shlex.quote(f"experiment={folder / EXPERIMENT}")
        yield f"Write them in model.py, and then run: twinrun check {experiment}"


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
