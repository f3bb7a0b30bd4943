"""Runs a Keras script up to its first `fit`, for the model and the arguments of that call."""

import inspect
import math
import os
import runpy
import sys
import tempfile
from collections.abc import Iterator, Sized
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import schedules

from tf_impl import compat
from tf_impl.script import saving
from tf_impl.script.fit import BYSTANDERS
from twinrun.shared.config.schema import DataConfig
from twinrun.shared.config.script import Script
from twinrun.shared.data.arrays import mapped, members
from twinrun.shared.data.loaded.conversion import as_arrays
from twinrun.shared.data.loaded.fit_arguments import as_dataset
from twinrun.shared.data.loaded.streams import PARTS, is_stream
from twinrun.shared.errors import InputError
from twinrun.shared.model.advice import advice_for_script, is_horovod_wrapper
from twinrun.shared.model.factories import users_traceback
from twinrun.shared.port.graph import FitCall
from twinrun.shared.script.monitor import Stop
from twinrun.shared.script.overlay.redirection import Overlay
from twinrun.shared.script.running import cache_folders
from twinrun.shared.train.replica import ReplicaSpec

_DATA = ("x", "y", "sample_weight", "class_weight", "validation_data")
_KERAS_BATCH_SIZE = 32
_MIN_EPOCHS_OF_A_DECAY = 5


def fitted_model(spec: ReplicaSpec) -> keras.Model:
    """The model, compiled without Horovod, and with a callback's rates as its schedule."""
    arguments = _fit_arguments(spec)
    model: keras.Model = arguments["self"]
    optimizer = compat.unwrapped(model.optimizer)
    kind: Any = type(optimizer).__mro__[is_horovod_wrapper(type(optimizer))]
    changes = {"learning_rate": rates} if (rates := _schedule(optimizer, arguments)) else {}
    if changes or kind is not type(optimizer):
        model.optimizer = kind.from_config(optimizer.get_config() | changes)
        compat.copy_decay_exclusions(optimizer, model.optimizer)
    return model


def read_fit(spec: ReplicaSpec, folder: Path) -> FitCall:
    """Saves the data that `fit` is given in `folder`."""
    arguments = _fit_arguments(spec)
    as_dataset(_data(arguments), DataConfig()).save(folder)
    is_scheduled = bool(_schedule(compat.unwrapped(arguments["self"].optimizer), arguments))
    ported = (*BYSTANDERS, *["LearningRateScheduler"] * is_scheduled)
    names = (type(each).__name__ for each in _callbacks(arguments))
    left_out = [name for name in names if name not in ported]
    if is_stream(arguments["x"]):
        left_out.append("input pipeline")
    elif not arguments["shuffle"]:
        left_out.append("shuffle=False")
    if arguments["steps_per_epoch"] and not isinstance(arguments["x"], tf.data.Dataset):
        left_out.append("steps_per_epoch")
    epochs = arguments["epochs"] - arguments["initial_epoch"]
    return FitCall(epochs=max(epochs, 1), batch_size=_batch_size(arguments), left_out=left_out)


def _data(arguments: dict[str, Any]) -> dict[str, Any]:
    """All that `fit` trains on stays for training. Without other data, that is evaluated too."""
    data = {name: arguments[name] for name in _DATA}
    if arguments["steps_per_epoch"] and isinstance(data["x"], tf.data.Dataset):
        data["x"] = data["x"].take(arguments["steps_per_epoch"])
    if data["validation_data"] is not None:
        if arguments["validation_steps"] and isinstance(data["validation_data"], tf.data.Dataset):
            data["validation_data"] = data["validation_data"].take(arguments["validation_steps"])
    elif arguments["validation_split"]:
        parts = [as_arrays(data[name], name) for name in PARTS]
        cut = _training_samples(arguments)
        data |= zip(PARTS, (mapped(lambda each: each[:cut], x) for x in parts), strict=True)
        data["validation_data"] = [mapped(lambda each: each[cut:], x) for x in parts[:2]]
    elif not isinstance(data["x"], Iterator):  # A generator can be read only once.
        data["validation_data"] = data["x"] if is_stream(data["x"]) else (data["x"], data["y"])
    return data


def _training_samples(arguments: dict[str, Any]) -> int:
    samples = len(members(as_arrays(arguments["x"], "x"))[0])
    return math.floor(samples * (1 - (arguments["validation_split"] or 0)))


def _fit_arguments(spec: ReplicaSpec) -> dict[str, Any]:
    """What the script writes before that goes to a temporary folder."""
    script = Script.of_factory(spec.config.model)
    signature = inspect.signature(keras.Model.fit)
    arguments: dict[str, Any] = {}

    def fit(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments.update(bound.arguments)
        raise Stop

    with ExitStack() as stack:
        temporary = Path(tempfile.gettempdir())
        overlay = Overlay(Path(tempfile.mkdtemp()), [temporary, *cache_folders()])
        stack.enter_context(overlay.active())
        saving.redirect(overlay)
        stack.enter_context(patch.object(keras.Model, "fit", fit))
        stack.enter_context(patch.object(sys, "argv", [script.target, *script.arguments]))
        stack.enter_context(patch.dict(os.environ, MPLBACKEND="Agg", WANDB_MODE="disabled"))
        stack.enter_context(spec.factories.importing_from(script.folder))
        try:
            if script.is_module:
                runpy.run_module(script.target, run_name="__main__", alter_sys=True)
            else:
                spec.factories.remember(Path(script.target))
                runpy.run_path(script.target, run_name="__main__")
        except Stop:
            return arguments
        except (Exception, SystemExit) as error:
            if getattr(error, "code", 1):
                report = users_traceback(error)
                raise InputError(
                    f"{script.name} raised:\n{report}{advice_for_script(report)}"
                ) from error
    raise InputError(
        f"{script.name} ended without calling fit. Give it the arguments with which it trains. For "
        "a loop of its own, name its parts instead: model.tf, loss.tf and optimizer.tf."
    )


def _callbacks(arguments: dict[str, Any]) -> list[Any]:
    return list(tf.nest.flatten(arguments["callbacks"] or []))


def _batch_size(arguments: dict[str, Any]) -> int:
    x = arguments["x"]
    if not is_stream(x):
        return int(arguments["batch_size"] or _KERAS_BATCH_SIZE)
    return len(tf.nest.flatten(x[0] if hasattr(x, "__getitem__") else next(iter(x)))[0])


def _steps_per_epoch(arguments: dict[str, Any]) -> int | None:
    x = arguments["x"]
    if arguments["steps_per_epoch"]:
        return int(arguments["steps_per_epoch"])
    if isinstance(x, tf.data.Dataset):
        return max(int(x.cardinality()), 0) or None
    if is_stream(x):
        return len(x) if isinstance(x, Sized) else None
    return math.ceil(_training_samples(arguments) / _batch_size(arguments))


def _schedule(optimizer: Any, arguments: dict[str, Any]) -> schedules.LearningRateSchedule | None:
    """The rates of a lone `LearningRateScheduler`, if it is known how many steps an epoch has."""
    found = [x for x in _callbacks(arguments) if type(x) is keras.callbacks.LearningRateScheduler]
    if len(found) != 1 or not (steps := _steps_per_epoch(arguments)):
        return None
    rate = float(str(np.float32(compat.current_rate(optimizer))))
    takes_rate = len(inspect.signature(found[0].schedule).parameters) > 1
    rates = []
    for epoch in range(arguments["initial_epoch"], arguments["epochs"]):
        rate = float(found[0].schedule(epoch, rate) if takes_rate else found[0].schedule(epoch))
        rates.append(rate)
    return _as_schedule(rates or [rate], steps)


def _as_schedule(rates: list[float], steps: int) -> schedules.LearningRateSchedule:
    """From each epoch's rate, and the steps of an epoch."""
    if len(rates) >= _MIN_EPOCHS_OF_A_DECAY and 0 < rates[1] < rates[0]:
        factor = float(f"{rates[1] / rates[0]:.12g}")
        if np.allclose(rates, rates[0] * factor ** np.arange(len(rates)), 1e-6, 0):
            return schedules.ExponentialDecay(rates[0], steps, factor, staircase=True)
    rates = [float(f"{each:.8g}") for each in (*rates, rates[-1])]
    changes = [at for at in range(1, len(rates)) if rates[at] != rates[at - 1]] or [1]
    values = [rates[epoch] for epoch in (0, *changes)]
    return schedules.PiecewiseConstantDecay([epoch * steps - 1 for epoch in changes], values)
