"""A port's `experiment.yaml`: the Keras model and the written files, as one experiment."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from twinrun.shared.config.keys import as_flat
from twinrun.shared.config.loading import FACTORIES, yaml_of
from twinrun.shared.config.schema import Config, DataConfig
from twinrun.shared.data.arrays import members
from twinrun.shared.port.graph import KERAS_WEIGHTS, Graph
from twinrun.shared.port.model_file import Port

_HEADER = (
    "# The Keras model and its port. Give this file to check, compare or bench as experiment=.\n"
)
_PATHS = (*FACTORIES, "data.path", "data.load", "model.weights", "parity.baseline")


def paired(config: Config, folder: Path, graph: Graph, port: Port, *, own_data: bool) -> Config:
    """The config with the port as its PyTorch side. `own_data` is the folder's `data.py`."""
    model = config.model
    starts_from_keras = model.init == "keras" or port.loads_weights or port.freezes_drawn_weights
    weights = model.weights
    if port.freezes_drawn_weights and not weights:  # Another build would draw other ones.
        weights = str(folder / KERAS_WEIGHTS)
    trace = graph.training
    ranks = (len(trace.values[each].shape) for each in members(trace.inputs["inputs"]))
    moved = {is_image for rank, is_image in zip(ranks, port.image_inputs, strict=True) if rank > 2}
    channels: Any = "first" if moved == {True} else "stored" if moved == {False} else "auto"
    model = replace(
        model,
        torch=f"{folder / 'model.py'}:{'pretrained' if starts_from_keras else 'build'}",
        init="keras" if starts_from_keras else model.init,
        weights=weights,
        keep_order=tuple(port.in_keras_order),
        channels="auto" if graph.channels_first else channels,
    )
    return replace(
        config,
        name=folder.name,
        train=replace(config.train, max_steps=None),  # It was for the check alone.
        model=model,
        loss=replace(config.loss, torch=f"{folder / 'model.py'}:loss"),
        # The port's optimizer has one rate, whatever the number of workers.
        optimizer=replace(
            config.optimizer,
            torch=f"{folder / 'model.py'}:optimizer",
            scale_with_workers=False,
            warmup_epochs=0.0,
        ),
        data=DataConfig(load=f"{folder / 'data.py'}:load") if own_data else config.data,
    )


def experiment_yaml(config: Config, folder: Path) -> str:
    """Only what is not the default. Paths in the working folder are relative, so it can move."""
    defaults = as_flat(Config())
    values = {key: value for key, value in as_flat(config).items() if value != defaults.get(key)}
    values["model.explicit_keys"] = list(config.model.explicit_keys)
    for key in (each for each in _PATHS if os.path.isabs(values.get(each) or "")):  # noqa: PTH117
        path = Path(values[key])
        together = all(each.is_relative_to(Path.cwd()) for each in (path, folder))
        if together or path.is_relative_to(folder):
            values[key] = os.path.relpath(path, folder)
    return _HEADER + yaml_of(values)
