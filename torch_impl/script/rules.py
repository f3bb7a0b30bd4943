"""Observes a script's plateau rule and Lightning's early stopping, in place of running them."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from twinrun.shared.script.log import Rule, RuleKind
from twinrun.shared.script.loss_history import LossHistory
from twinrun.shared.script.monitor import Monitor


class StoppingRules:
    """Logs each rule's settings, and what it follows."""

    def __init__(
        self, monitor: Monitor, history: LossHistory, end_evaluation: Callable[[], None]
    ) -> None:
        self._monitor = monitor
        self._history = history
        self._end_evaluation = end_evaluation
        self._plateau_steps: list[int] = []
        self._followed: dict[RuleKind, dict[str, str]] = {}
        self._logged_on: dict[str, str] = {}
        """By a Lightning metric's name, the data on which it is measured."""
        self._monitors: dict[Any, str] = {}
        """By a scheduler, the name of the metric that Lightning steps it with."""

    def install(self, stack: ExitStack) -> None:
        create = ReduceLROnPlateau.__init__

        def created(rule: Any, *args: Any, **kwargs: Any) -> None:
            create(rule, *args, **kwargs)
            self._history.is_wanted = True

        def step(rule: Any, metrics: Any, epoch: Any = None) -> None:
            # PyTorch acts one epoch after its patience has run out, and Keras as it runs out.
            settings = {"factor": rule.factor, "patience": rule.patience + 1}
            settings |= {"cooldown": rule.cooldown, "min_lr": rule.min_lrs[0], "mode": rule.mode}
            self._add("plateau", settings, self._monitors.get(rule, ""), metrics)
            self._plateau_steps.append(self._monitor.log.updates)
            if self._plateau_steps[:3] == [1, 2, 3] and not self._monitor.trains_on_one_batch:
                self._monitor.fault("plateau_each_batch")

        stack.enter_context(patch.multiple(ReduceLROnPlateau, __init__=created, step=step))

    def install_on_lightning(self, stack: ExitStack) -> None:
        """Call this once the script has imported Lightning, if it does."""

        def on_end(rule: Any, trainer: Any, *_: Any) -> None:
            settings = {"patience": rule.patience, "min_delta": abs(rule.min_delta)}
            value = trainer.callback_metrics.get(rule.monitor)
            self._add("early_stopping", settings | {"mode": rule.mode}, rule.monitor, value)

        def log(module: Any, original: Any, name: str, *args: Any, **kwargs: Any) -> None:
            original(module, name, *args, **kwargs)
            caller = module.trainer
            # At a training epoch's end, a figure may have been gathered from either.
            if caller.validating or not caller.is_last_batch:
                # Lightning adds a suffix to a metric that is logged by step and by epoch.
                names = name, f"{name}_step", f"{name}_epoch"
                data = "validation" if caller.validating else "training"
                self._logged_on |= dict.fromkeys(names, data)
            self._monitors = {each.scheduler: each.monitor for each in caller.lr_scheduler_configs}
            self._history.is_wanted |= bool(caller.early_stopping_callbacks)

        for name in ("lightning.pytorch", "pytorch_lightning"):
            if package := sys.modules.get(name):
                hooks: dict[str, Any] = dict.fromkeys(
                    ("on_validation_end", "on_train_epoch_end"), on_end
                )
                stack.enter_context(patch.multiple(package.callbacks.EarlyStopping, **hooks))
                kind = package.LightningModule
                stack.enter_context(patch.object(kind, "log", partialmethod(log, kind.log)))

    def _add(self, kind: RuleKind, settings: dict[str, Any], metric: str, value: Any) -> None:
        if kind not in self._followed and value is not None:
            self._end_evaluation()
            number = value.detach() if isinstance(value, torch.Tensor) else value
            self._followed[kind] = self._history.identify(float(number))
        settings = settings | self._followed.get(kind, {})
        if data := self._logged_on.get(metric):
            settings["data"] = data
        rules = self._monitor.log.rules
        rules[:] = [*(each for each in rules if each.kind != kind), Rule(kind, settings)]
