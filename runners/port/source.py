"""The Keras model that is to be ported, and the data on which its port is checked."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runners import console, output
from runners.data_keys import has_default_data, names_no_data, without_data
from runners.experiment import Experiment, read_signature
from runners.launch import requirements
from runners.launch.launcher import Launcher
from runners.port import scripts
from runners.port.formatting import formatted
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Config, DataConfig, PerSide, is_built_in
from twinrun.shared.config.script import AS_FACTORY, Script
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.made_up import InputSpec, TargetSpec
from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import InputError
from twinrun.shared.files import write_text
from twinrun.shared.port.code import as_words
from twinrun.shared.port.graph import FitCall

_MNIST_IMAGES = InputSpec((28, 28, 1), "floats")
_MNIST_LABELS = TargetSpec((10,), "labels"), TargetSpec((10,), "distribution")


@dataclass(frozen=True)
class Source:
    """An experiment that has only its Keras side."""

    experiment: Experiment
    made_up: bool = False
    warnings: list[str] = field(default_factory=list)


def source_of(
    config: Config, command_line: CommandLine, launcher: Launcher, folder: Path
) -> Source:
    keys = {key.strip().lower() for key in command_line.settings}
    if given := sorted(key for key in keys if key.endswith(".torch") and key != "python.torch"):
        raise InputError(f"port writes the PyTorch side. Leave out {given[0]}, or use check.")
    if not keys & {"model.tf", "script.tf", "experiment"}:
        raise InputError(
            "Name the model to port: model.tf=old.py:build, a saved model, or script.tf."
        )
    requirements.require(config, "torch")
    if config.script.tf:
        if given := sorted(
            key for key in keys if key.startswith(("model.tf", "model.args", "data"))
        ):
            raise InputError(f"A script brings its own model and data. Leave out {given[0]}.")
        return _from_script(config, keys, launcher, folder)
    is_default = has_default_data(config, command_line)
    if is_built_in(config.model.tf) or not (is_default or names_no_data(config)):
        return Source(Experiment.ready(config, ["tf"], launcher))
    requirements.fingerprint(config, ["tf"])
    launcher.connect(config)
    signature = read_signature(config, launcher, "signature")
    if is_default and signature.inputs == _MNIST_IMAGES and signature.targets in _MNIST_LABELS:
        return Source(Experiment.ready(config, ["tf"], launcher))
    experiment = Experiment.ready(without_data(config), ["tf"], launcher, make_up=signature)
    return Source(experiment, made_up=True)


def _from_script(config: Config, keys: set[str], launcher: Launcher, folder: Path) -> Source:
    script = Script.of(config, "tf")
    if not (script.is_module or script.target.endswith(".py")):
        raise InputError(f"script.tf: port needs {script.name} to have a name that ends in .py.")
    arguments = {"argv": script.arguments} if script.arguments else {}
    model = replace(config.model, tf=script.target + AS_FACTORY, args=arguments)
    parity = replace(config.parity, floor=None)
    config = replace(without_data(config), model=model, script=PerSide(), parity=parity)
    requirements.fingerprint(config, ["tf"])
    launcher.connect(config)
    saved = folder / output.REFERENCE / "data"
    job = Job(
        task="fit",
        config=config.on("tf", workers=1, device="cpu"),
        folder=saved.parent,
        reference=saved,
    )
    with console.status.status(f"Running {script.name} up to its fit"):
        fit = launcher.run(job, FitCall).reply
    data = Dataset.open(saved)
    origin = f"The data that {as_words(script.name)} gave to fit, as one pass over it yielded it."
    if not scripts.save_data(folder / scripts.DATA, data):
        raise InputError(
            f"{script.name} has too much data to copy. Give it arguments for less, or port "
            f"model.tf={script.name}{AS_FACTORY} with a data.load that gives a part."
        )
    write_text(folder / "data.py", formatted(scripts.data_loader(data, origin)))
    given: dict[str, Any] = {"epochs": fit.epochs, "batch_size": fit.batch_size}
    train = replace(config.train, **{k: v for k, v in given.items() if f"train.{k}" not in keys})
    config = replace(config, train=train, data=DataConfig(load=f"{folder / 'data.py'}:load"))
    warnings = [f"{script.name}'s {each} was not ported to train.py." for each in fit.left_out]
    return Source(Experiment.ready(config, ["tf"], launcher), warnings=warnings)
