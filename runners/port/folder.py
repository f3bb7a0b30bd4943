"""Writes a port's files."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from runners import console, output
from runners.experiment import Experiment
from runners.port import scripts
from runners.port.experiment_file import experiment_yaml, paired
from runners.port.formatting import formatted
from runners.port.source import Source
from twinrun.shared.config.schema import Config, Side
from twinrun.shared.data.arrays import members
from twinrun.shared.files import write_text
from twinrun.shared.model.initializers import Spreads, initializer_warnings, spreads
from twinrun.shared.port.graph import ARRAYS, CONVERTED, KERAS_WEIGHTS, STATE_DICT, Graph
from twinrun.shared.port.model_file import write_port
from twinrun.shared.train import run_folder

T = TypeVar("T")
EXPERIMENT = "experiment.yaml"
CHECK = "check"
"""The subfolder for the workers' logs. Beside the code, a folder `torch` would mislead tools."""
MAIN_FILES = "model.py", "keras_compat.py", STATE_DICT, "train.py", EXPERIMENT
FILES = *MAIN_FILES, scripts.DATA, "data.py", KERAS_WEIGHTS
_MADE_UP = "Data that was made up from the Keras model's input spec. Load your own instead."


@dataclass(frozen=True)
class Written:
    """What there is to say about a port before it is checked."""

    holes: list[str]
    warnings: list[str]
    notes: list[str]


def write_folder(source: Source, folder: Path) -> Written:
    """It leaves the Keras model's weights in the folder's `REFERENCE`, for the check."""
    experiment = source.experiment
    config = experiment.config
    scratch = folder / output.REFERENCE
    with console.status.status("Reading the Keras model"):
        graph = _export(experiment, config, "tf", folder, Graph)
    with console.status.status("Writing the port"):
        arrays = run_folder.load_tensors(scratch / ARRAYS)
        write = partial(write_port, arrays=arrays, takes_arguments=bool(config.model.args))
        port = write(graph)
        has_fixed_lengths = not graph.input_names and _has_lengths(graph)
        if graph.of_any_length:
            general = replace(
                graph, training=graph.of_any_length[0], evaluation=graph.of_any_length[1]
            )
            if (other := write(general)).holes == port.holes:
                graph, port, has_fixed_lengths = general, other, False
        pair = paired(config, folder, graph, port, own_data=source.made_up)
        train = scripts.train_script(pair, experiment.data, graph, port, made_up=source.made_up)
        texts = {"model.py": port.model, "keras_compat.py": port.keras_compat, "train.py": train}
        if source.made_up:
            texts["data.py"] = scripts.data_loader(experiment.data, _MADE_UP)
        for name, text in texts.items():
            write_text(folder / name, formatted(text))
        write_text(folder / EXPERIMENT, experiment_yaml(pair, folder))
        if pair.model.weights == str(folder / KERAS_WEIGHTS):
            shutil.copyfile(scratch / KERAS_WEIGHTS, folder / KERAS_WEIGHTS)
        run_folder.save_tensors(scratch / CONVERTED, port.state)
        fresh = replace(config, model=replace(config.model, torch=f"{folder / 'model.py'}:build"))
        built = _export(experiment, fresh, "torch", folder, Spreads)
    notes = []
    if not scripts.save_data(folder / scripts.DATA, experiment.data):
        notes.append("The data was too large to copy. Read yours in train.py's load_data.")
    if config.optimizer.scale_with_workers and config.name != "quickstart":
        notes.append("The port does not scale its rate with the workers, nor does experiment.yaml.")
    # The check starts from the converted weights, so it would not see another initializer.
    drawn = {} if config.model.init == "keras" else built
    warnings = initializer_warnings({"Keras": spreads(port.state), "the port": drawn})
    if has_fixed_lengths:
        warnings.append(
            "The Keras model declares no shapes, and the port is written for the data's lengths. "
            "For others, wrap the model in one whose Input has None there."
        )
    if off := port.dropout_switched_off:
        warnings.append(f"Keras never switches on {', '.join(off[:3])}, so neither does the port.")
    if config.train.steps_per_epoch:
        notes.append("An epoch of train.py is one pass over the data, whatever steps_per_epoch is.")
    if config.train.backward_passes > 1:
        warnings.append("train.py updates after each batch, whatever train.backward_passes is.")
    return Written(port.holes, warnings, notes)


def _has_lengths(graph: Graph) -> bool:
    """Whether an input is an image or a sequence."""
    inputs = (graph.training.values[each] for each in members(graph.training.inputs["inputs"]))
    return any(len(each.shape) > (1 if each.kind == "int" else 2) for each in inputs)


def _export(experiment: Experiment, config: Config, side: Side, folder: Path, reply: type[T]) -> T:
    config = replace(config.on(side, workers=1, hosts=None), precision="float32")
    on_cpu = replace(experiment, device="cpu")
    job = on_cpu.job("port", config, folder / CHECK / side, reference=folder / output.REFERENCE)
    return experiment.launcher.run(job, reply).reply
