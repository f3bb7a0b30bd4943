"""`twinrun convert`: write Keras's weights for the user's PyTorch module, and prove them."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from runners import console, output
from runners.cli import execute
from runners.data_keys import has_default_data, names_no_data, without_data
from runners.experiment import Experiment, config_from
from runners.launch.launcher import Launcher
from runners.verdicts import STATUS
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Config
from twinrun.shared.conversion.result import STATE_DICT, Proof
from twinrun.shared.errors import ExitStatus
from twinrun.shared.train import run_folder
from twinrun.shared.train.results import ResultHeader

USAGE = """
usage: twinrun convert model.tf=FACTORY|FILE model.torch=FACTORY [out=FOLDER] [key=value ...]

Writes out/state_dict.pt for your PyTorch module from the Keras model's weights. Then it loads that
file into a fresh module, and proves that it predicts as Keras does, in float64 and in float32: on
your data.path or data.load, or else on inputs made from the Keras model's input spec.

Examples:
  twinrun convert model.tf=trained.keras model.torch=new.py:build out=converted
  twinrun convert model.tf=old.py:trained model.torch=new.py:Net data.path=x.npz

Exit status: 0 proved, 1 the predictions differ, 2 bad input or set-up, 3 a run failed,
4 inconclusive. Only with 0 is there a state_dict.pt.
"""
UNPROVEN = "state_dict.unproven.pt"
_FILES = {"pass": STATE_DICT, "inconclusive": UNPROVEN}


@dataclass(frozen=True, kw_only=True)
class ConvertResult(Proof, ResultHeader):
    """The `result.json` of `twinrun convert`."""

    file: str | None
    """The name of the state dict in the folder. A failure leaves none."""
    made_up_inputs: bool
    data_sha256: str
    summary: str = ""


def command(command_line: CommandLine, launcher: Launcher) -> ExitStatus:
    config = config_from(command_line, launcher)
    made_up = names_no_data(config) or has_default_data(config, command_line)
    config = _for_inference(without_data(config) if made_up else config)
    experiment = Experiment.ready(
        config, ("tf", "torch"), launcher, make_up="inputs" if made_up else None
    )
    folder = output.folder_for(config, "convert")
    with output.claim(folder, config, also=list(_FILES.values())):
        proof = _convert(experiment, folder)
        result = ConvertResult(
            command="convert",
            experiment=config.name,
            file=_FILES.get(proof.verdict),
            made_up_inputs=made_up,
            data_sha256=experiment.data.sha256,
            **vars(proof),
        )
        result = replace(result, summary="\n".join(_summary_lines(result, config, folder)))
        run_folder.write_result(folder, result)
    console.out.print(result.summary)
    console.print_notes("warning", result.warnings)
    console.print_notes("note", experiment.data.notes if made_up else ())
    return STATUS[result.verdict]


def _for_inference(config: Config) -> Config:
    """One CPU worker, and the models as they are built, whatever is set for training."""
    model = replace(config.model, init="own", recipe="config")
    config = replace(config, model=model, precision="float32", semantics="keras", dropout="shared")
    return config.on("tf", workers=1, hosts=None, device="cpu")


def _convert(experiment: Experiment, folder: Path) -> Proof:
    shared = folder / output.REFERENCE
    keras, torch = (
        experiment.job("convert", experiment.config.on(side), folder / side, reference=shared)
        for side in experiment.sides
    )
    try:
        with console.status.status("Predicting with Keras"):
            experiment.launcher.run(keras, type(None))
        with console.status.status("Converting, and predicting with PyTorch"):
            proof = experiment.launcher.run(torch, Proof).reply
        if name := _FILES.get(proof.verdict):
            (shared / STATE_DICT).rename(folder / name)
        return proof
    finally:
        shutil.rmtree(shared, ignore_errors=True)


def _summary_lines(result: ConvertResult, config: Config, folder: Path) -> Iterator[str]:
    inputs = "inputs made up from the Keras model's input spec"
    inputs = inputs if result.made_up_inputs else "samples of the data"
    if found := result.divergence:
        yield f"FAIL: the module does not predict like Keras, so no {STATE_DICT} was written."
        probe = ", in a probe with other weights" * (found.stage == "probe")
        if found.stage != "settings":
            names = ", ".join(f"{layer} in {side}" for side, layer in found.own_names.items())
            yield f"  where: {names or found.layer}, {found.tensor}{probe}"
            yield f"  by:    {found.amount}, on {inputs}"
        yield from found.explanation()
        return
    if result.reason:
        yield f"INCONCLUSIVE: nothing differs, but that proves little. {result.reason}"
    else:
        yield f"PASS: a fresh module that loads {STATE_DICT} predicts like Keras."
    for each in result.agreements:
        yield (
            f"  {each.precision}: within {each.difference:.2g}, against a tolerance of "
            f"{each.tolerance:.2g}, on {each.samples} {inputs}"
        )
    yield from (f"  {sentence}" for sentence in result.links)
    yield from (f"  {name} holds {source}" for name, source in result.placed.items())
    if result.left_as_built:
        yield f"  left as built: {', '.join(result.left_as_built)}"
    arguments = ", ".join(f"{key}={value!r}" for key, value in config.model.args.items())
    yield "To load it:"
    yield f"  model = {str(config.model.torch).rpartition(':')[2]}({arguments}).eval()"
    file = str(folder / _FILES[result.verdict])
    yield f"  model.load_state_dict(torch.load({file!r}, weights_only=True))"


if __name__ == "__main__":
    sys.exit(execute(command, USAGE))
