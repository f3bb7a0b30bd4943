"""The config's loss: which formula suits each target, once the model's outputs are known."""

import math
from dataclasses import replace

import numpy as np

from twinrun.shared.config.schema import Config
from twinrun.shared.data.arrays import named
from twinrun.shared.data.dataset import Dataset, TargetKind
from twinrun.shared.data.prepare import prepare
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Output
from twinrun.shared.model.recipe import LossSpec


def with_targets(outputs: list[Output], data: Dataset) -> list[tuple[Output, int]]:
    """Each output that has a target, and that target's position. Names go before order."""
    keys = list(named(data.train.targets))
    by_name = {output.own_name: output for output in outputs}
    if keys and all(key in by_name for key in keys):
        return [(by_name[key], index) for index, key in enumerate(keys)]
    return list(zip(outputs, range(len(keys)), strict=False))


def classifies(outputs: list[Output], data: Dataset) -> bool:
    """Whether the first output gives one of the data's classes, so that there is an accuracy."""
    if not (data.classes and outputs):
        return False
    shape = outputs[0].shape
    size = math.prod(shape)
    return size == max(shape, default=1) and (
        size >= data.classes or (size, data.classes) == (1, 2)
    )


def require_fit(config: Config, data: Dataset, outputs: list[Output]) -> None:
    """Raises unless a lone output fits a file's labels, whichever loss is used."""
    if data.kind == "loaded" or not data.classes or len(outputs) != 1 or classifies(outputs, data):
        return
    shape = outputs[0].shape
    problem = (
        f"The model gives {shape} for a sample, but the data has labels 0 to {data.classes - 1}."
    )
    try:
        if len(shape) == 1:  # Its error names the first label that is too large.
            prepare(replace(config.data, classes=max(shape[0], 2)))
    except InputError as error:
        raise InputError(f"{problem}\n{error}") from None
    raise InputError(f"{problem}\nCheck the last layer and data.task.")


def config_losses(config: Config, data: Dataset, outputs: list[Output]) -> list[LossSpec]:
    """A term for each target. The loss is their sum."""
    targets = list(named(data.train.targets).values())
    if len(targets) != len(outputs) and targets:
        raise InputError(
            f"The model has {len(outputs)} output(s) and the data {len(targets)} target(s), so the "
            "config's loss does not apply. Give loss.tf and loss.torch."
        )
    return [
        LossSpec(
            name=_formula(config, data, output, targets[index], data.target_kinds[index]),
            label_smoothing=config.loss.label_smoothing,
            output=output.name,
            target=index,
        )
        for output, index in with_targets(outputs, data)
    ]


def _formula(
    config: Config, data: Dataset, output: Output, targets: np.ndarray, kind: TargetKind
) -> str:
    wanted = config.loss.name
    size = math.prod(output.shape)
    values = math.prod(targets.shape[1:])
    found = f"{values} target value(s) a sample"
    options = ["squared_error", "absolute_error"] if size == values else []
    if kind == "labels":
        highest = int(targets.max())
        found = f"labels 0 to {highest}" + (f", {values} a sample" if values > 1 else "")
        options = options if data.kind == "loaded" else []
        if size == values and highest <= 1:
            options.insert(0, "binary_cross_entropy")
        elif output.shape and size == values * output.shape[-1] and highest < output.shape[-1]:
            options.insert(0, "cross_entropy")
    elif kind != "values" and options:
        options.insert(0, "binary_cross_entropy" if kind == "binary" else "cross_entropy")
    if not options:
        raise InputError(
            f"The model gives {output.shape} for a sample, but the data has {found}.\n"
            "Check the last layer and data.task."
        )
    if wanted == "auto":
        return options[0]
    if not (name := next((name for name in options if name.endswith(wanted)), None)):
        raise InputError(f"loss.name={wanted} does not suit data with {found}. Set data.task.")
    return name


def regresses(outputs: list[Output], data: Dataset) -> bool:
    """Whether the first output gives the data's only target, so that there is a squared error."""
    if (
        not outputs
        or data.target_kinds != ["values"]
        or not isinstance(data.train.targets, np.ndarray)
    ):
        return False
    return math.prod(outputs[0].shape) == data.train.targets[0].size
