"""The Keras model that is to be ported, and the data on which its port is checked."""

from dataclasses import dataclass, field
from pathlib import Path

from runners.data_keys import has_default_data, names_no_data, without_data
from runners.experiment import Experiment, read_signature
from runners.launch import requirements
from runners.launch.launcher import Launcher
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.schema import Config, is_built_in
from twinrun.shared.data.made_up import InputSpec, Signature, TargetSpec
from twinrun.shared.errors import InputError

_MNIST_IMAGES = InputSpec((28, 28, 1), "floats")
_MNIST_LABELS = TargetSpec((10,), "labels"), TargetSpec((10,), "distribution")
_MADE_UP = "Data that was made up from the Keras model's input spec. Load your own instead."


@dataclass(frozen=True)
class Source:
    """An experiment that has only its Keras side."""

    experiment: Experiment
    data_origin: str = ""
    """Where the data came from, if no key names it."""
    warnings: list[str] = field(default_factory=list)

    @property
    def made_up(self) -> bool:
        return self.data_origin == _MADE_UP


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
    is_default = has_default_data(config, command_line)
    if is_built_in(config.model.tf) or not (is_default or names_no_data(config)):
        return Source(Experiment.ready(config, ["tf"], launcher))
    requirements.fingerprint(config, ["tf"])
    launcher.connect(config)
    signature = _signature(config, launcher)
    if is_default and signature.inputs == _MNIST_IMAGES and signature.targets in _MNIST_LABELS:
        return Source(Experiment.ready(config, ["tf"], launcher))
    experiment = Experiment.ready(without_data(config), ["tf"], launcher, make_up=signature)
    return Source(experiment, _MADE_UP)


def _signature(config: Config, launcher: Launcher) -> Signature:
    try:
        return read_signature(config, launcher, "signature")
    except InputError:
        # Targets are found by tracing the model. The port says where that fails, and why.
        return read_signature(config, launcher, "inputs")
