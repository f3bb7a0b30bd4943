"""Runs a Keras script up to its first `fit`, for the model and the arguments of that call."""

import inspect
import math
import os
import runpy
import sys
import tempfile
from collections.abc import Sized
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
from twinrun.shared.data.loaded.fit_arguments import as_dataset
from twinrun.shared.data.loaded.streams import is_stream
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
    data = {name: arguments[name] for name in _DATA if arguments[name] is not None}
    if arguments["steps_per_epoch"] and isinstance(data["x"], tf.data.Dataset):
        data["x"] = data["x"].take(arguments["steps_per_epoch"])
    config = DataConfig(eval_fraction=arguments["validation_split"] or DataConfig.eval_fraction)
    as_dataset(data, config).save(folder)
    is_scheduled = bool(_schedule(compat.unwrapped(arguments["self"].optimizer), arguments))
    ported = (*BYSTANDERS, *["LearningRateScheduler"] * is_scheduled)
    names = (type(each).__name__ for each in _callbacks(arguments))
    return FitCall(
        epochs=arguments["epochs"],
        batch_size=_batch_size(arguments),
        callbacks=[name for name in names if name not in ported],
        streams=is_stream(arguments["x"]),
    )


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
    samples = math.floor(len(tf.nest.flatten(x)[0]) * (1 - (arguments["validation_split"] or 0)))
    return math.ceil(samples / _batch_size(arguments))


def _schedule(optimizer: Any, arguments: dict[str, Any]) -> schedules.LearningRateSchedule | None:
    """The rates of a lone `LearningRateScheduler`, if it is known how many steps an epoch has."""
    found = [x for x in _callbacks(arguments) if type(x) is keras.callbacks.LearningRateScheduler]
    if len(found) != 1 or not (steps := _steps_per_epoch(arguments)):
        return None
    takes_rate = len(inspect.signature(found[0].schedule).parameters) > 1
    rates = [float(str(np.float32(compat.current_rate(optimizer))))]
    for epoch in range(arguments["initial_epoch"], arguments["epochs"]):
        rates.append(float(found[0].schedule(epoch, *rates[-1:] * takes_rate)))
    first, *later = rates[1:]
    if later and first and later[0] != first:
        factor = float(f"{later[0] / first:.12g}")
        if np.allclose(later, first * factor ** np.arange(1, len(later) + 1), 1e-6, 0):
            return schedules.ExponentialDecay(first, steps, factor, staircase=True)
    changes = [at for at, rate in enumerate(later, 1) if rate != rates[at]] or [1]
    values = [first, *(float(f"{rates[min(at + 1, len(rates) - 1)]:.8g}") for at in changes)]
    return schedules.PiecewiseConstantDecay([at * steps - 1 for at in changes], values)
