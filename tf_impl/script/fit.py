"""Observes Keras's own loops: `fit`, `evaluate`, `train_on_batch` and `test_on_batch`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks

from tf_impl import compat
from twinrun.shared.data.dataset import Examples
from twinrun.shared.script.log import LOSS, OTHER_METRIC, Rule

if TYPE_CHECKING:
    from tf_impl.script.watcher import KerasWatcher

Logs = dict[str, Any]
_RULES: dict[type, Any] = {
    callbacks.EarlyStopping: ("early_stopping", ["patience", "min_delta"]),
    callbacks.ReduceLROnPlateau: ("plateau", ["factor", "patience", "cooldown", "min_lr"]),
}
"""They follow a metric, which means nothing in a dry run. So only their settings are taken."""
BYSTANDERS = (
    *("ModelCheckpoint", "TensorBoard", "CSVLogger", "BackupAndRestore", "TerminateOnNaN"),
    *("History", "ProgbarLogger", "BroadcastGlobalVariablesCallback", "MetricAverageCallback"),
)
"""The callbacks that have no part in the learning rate."""
_SECONDS_AFTER_FIT = 15
_BATCH_HOOKS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"


class FitHooks:
    """Gives a model step functions that report each batch, and that skip the step in a dry run."""

    def __init__(self, watcher: "KerasWatcher") -> None:
        self._watcher = watcher
        self._monitor = watcher.monitor
        self._logs: dict[bool, Logs] = {}
        self._has_length = False
        self.calls = 0
        self.is_fitting = False

    def install(self, stack: ExitStack) -> None:
        fit, compile_ = keras.Model.fit, keras.Model.compile

        def compiling(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
            if (training := self._watcher.training) and model is training.model:
                self._monitor.trains_again("its optimizer and loss, with a second compile()")
            return compile_(model, *args, **kwargs)

        replacements: dict[str, Any] = {
            "fit": lambda *args, **kwargs: self._fit(fit, *args, **kwargs),
            "make_train_function": self._maker("train_function", self._train_on),
            "make_test_function": self._maker("test_function", self._test_on),
        }
        stack.enter_context(patch.multiple(keras.Model, **replacements))
        # Keras loads a model uncompiled if its class seems to override `compile`.
        owner = next(kind for kind in keras.Model.__mro__ if "compile" in vars(kind))
        stack.enter_context(patch.object(owner, "compile", compiling))

    def _maker(self, name: str, step: Callable[[keras.Model, Any], Logs]) -> Callable[..., Any]:
        def make(model: keras.Model, force: bool = False) -> Any:
            vars(model)[name] = lambda iterator: step(model, iterator)
            return vars(model)[name]

        return make

    def _fit(self, fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(fit).bind(*args, **kwargs)
        given = bound.arguments
        log = self._monitor.log
        kept = []
        for each in tf.nest.flatten(given.get("callbacks") or []):
            if rule := _rule_of(each):
                log.rules.append(rule)
            elif not isinstance(each, callbacks.RemoteMonitor):
                kept.append(each)
        users = [type(each).__name__ for each in kept if _has_users_code(each)]
        log.may_stop_by_hand &= bool(users)
        for name in users:
            log.not_looked_at.append(f"what {name} does but for rates, weights and frozen layers")
        log.declares_shuffling = _declares_shuffling(given.get("x"), given.get("shuffle", True))
        log.shuffles_arrays = bool(log.declares_shuffling) and not _is_dataset(given.get("x"))
        self._monitor.tells_passes = not given.get("steps_per_epoch")
        log.streams = not self._monitor.tells_passes
        followed = [each for each in kept if type(each).__name__ not in BYSTANDERS]
        given.update(callbacks=[*kept, _EpochEnd(self, followed)], verbose=0)
        args[0].steps_per_execution = 1
        self.calls += 1
        self.is_fitting = True
        history = fit(*bound.args, **bound.kwargs)
        self.is_fitting = False
        if self.calls == 1:
            self._monitor.allow(_SECONDS_AFTER_FIT)
        return history

    def _train_on(self, model: keras.Model, iterator: Iterator[Any]) -> Logs:
        monitor = self._monitor
        training = self._watcher.training
        is_skipped = self.is_fitting and self._has_length and not monitor.wants_training_data
        data = None if is_skipped and training else next(iterator)
        batch = Examples(*keras.utils.unpack_x_y_sample_weight(data))
        with self._watcher.inside():
            training = self._watcher.begin(model, batch.inputs)
            training.use(model.optimizer)
            monitor.log.replays_step = True
            arrays = training.arrays(batch, training=True) if monitor.wants_training_data else None
            rate = training.rate()
            if monitor.is_dry:
                training.count_step()
                if monitor.log.updates == len(monitor.log.probes):
                    training.probe.check_weights()
            else:
                training.probe.check_weights()
                self._logs[True] = model.train_step(data)
        monitor.trained_on(len(arrays["input 0"]) if arrays else 0, arrays)
        training.applied(rate)
        return dict(self._logs[True])

    def _test_on(self, model: keras.Model, iterator: Iterator[Any]) -> Logs:
        data = next(iterator)
        training = self._watcher.training
        arrays = None
        with self._watcher.inside():
            if not training or model is not training.model:
                return dict(model.test_step(data))
            if False not in self._logs:
                training.probe.check_weights()
                self._logs[False] = model.test_step(data)
            if self._monitor.wants_evaluation_data:
                inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(data)
                arrays = training.arrays(Examples(inputs, targets), training=False)
        self._monitor.evaluated(arrays)
        return dict(self._logs[False])

    def epoch_began(self, steps: int | None) -> None:
        self._has_length = bool(steps)

    def epoch_ended(self) -> bool:
        """Returns whether the remaining epochs need only their callbacks."""
        if self._watcher.training:
            self._watcher.training.review()
        if self._monitor.tells_passes:
            self._monitor.pass_ended()
        elif not self._monitor.wants_training_data:
            self._monitor.reach_epoch_end()
        return self._monitor.has_seen_enough

    def skip_steps(self, count: int) -> None:
        training = self._watcher.training
        assert training
        rate = training.rate()
        training.count_step(count)
        training.applied(rate, count=count)


class _EpochEnd(callbacks.Callback):
    """Ends `fit` once enough is seen, after taking `followed` through the remaining epochs."""

    def __init__(self, hooks: FitHooks, followed: list[callbacks.Callback]) -> None:
        super().__init__()
        self._hooks = hooks
        self._followed = followed
        self._steps = 0

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._hooks.epoch_began(self.params.get("steps") or self._steps)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._steps = batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self._hooks.epoch_ended():
            return
        logs = {name: np.asarray(value).tolist() for name, value in (logs or {}).items()}
        by_batch = [each for each in self._followed if _acts_on_batches(each)]
        epochs = range(epoch + 1, self.params["epochs"])
        if not self._followed:
            self._hooks.skip_steps(self._steps * len(epochs))
        for later in epochs if self._followed else ():
            if self.model.stop_training:
                break
            for each in self._followed:
                each.on_epoch_begin(later, {})
            for step in range(self._steps) if by_batch else ():
                for each in by_batch:
                    each.on_train_batch_begin(step, {})
                self._hooks.skip_steps(1)
                for each in by_batch:
                    each.on_train_batch_end(step, dict(logs))
            self._hooks.skip_steps(0 if by_batch else self._steps)
            for each in self._followed:
                each.on_epoch_end(later, dict(logs))
        self._hooks.epoch_ended()
        self.model.stop_training = True


def _rule_of(callback: callbacks.Callback) -> Rule | None:
    found = next((_RULES[kind] for kind in _RULES if isinstance(callback, kind)), None)
    if not found:
        return None
    kind, names = found
    # Keras keeps the direction in the sign of `min_delta`.
    settings: dict[str, float | str] = {name: abs(float(getattr(callback, name))) for name in names}
    metric = callback.monitor
    settings["data"] = "validation" if metric.startswith("val_") else "training"
    if (mode := getattr(callback, "mode", "auto")) != "auto":
        settings["mode"] = mode
    elif metric.endswith(("loss", "acc", "accuracy")):
        settings["mode"] = "min" if metric.endswith("loss") else "max"
    if metric in ("loss", "val_loss"):
        settings["metric"] = LOSS
    elif settings.get("mode") == "max":  # One that is wanted low, such as val_mae, may be the loss.
        settings["metric"] = OTHER_METRIC
    return Rule(kind, settings)


def _has_users_code(callback: callbacks.Callback) -> bool:
    kind = type(callback)
    is_stock = compat.is_builtin(kind) or kind.__module__.startswith("horovod.")
    return isinstance(callback, callbacks.LambdaCallback) or not is_stock


def _acts_on_batches(callback: callbacks.Callback) -> bool:
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(callbacks.Callback, name)
        for name in _BATCH_HOOKS
    )


def _is_dataset(x: Any) -> bool:
    return isinstance(x, tf.data.Dataset)


def _declares_shuffling(x: Any, shuffle: Any) -> bool | None:
    if _is_dataset(x):
        return compat.shuffles(x)
    are_arrays = all(hasattr(each, "shape") for each in tf.nest.flatten(x))
    return bool(shuffle) if are_arrays else None
