"""Observes a script's schedulers and stopping rules, and carries its rates on past the dry run."""

import sys
import warnings
from collections import defaultdict
from contextlib import ExitStack
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from twinrun.shared.model.recipe import MIN_SCHEDULE_STEPS, SCHEDULER_EXHAUSTED
from twinrun.shared.script.log import Rule, RuleKind
from twinrun.shared.script.monitor import Monitor

_STEPPED = (
    lr_scheduler.LRScheduler,
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
    lr_scheduler.CosineAnnealingWarmRestarts,
)
"""The classes that have a `step` of their own."""
_MAX_SCHEDULER_STEPS = 200_000


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


class Schedulers:
    """Records after which updates each scheduler steps."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._steps: dict[Any, list[int]] = defaultdict(list)
        self._plateau_steps: list[int] = []
        self._is_stepping = False
        self._is_irregular = False
        self._logged_on: dict[str, str] = {}
        """By a Lightning metric's name, the data on which it is measured."""
        self._monitors: dict[Any, str] = {}
        """By a scheduler, the name of the metric that Lightning steps it with."""

    def install(self, stack: ExitStack) -> None:
        def step(scheduler: Any, original: Any, *args: Any, **kwargs: Any) -> None:
            nested, self._is_stepping = self._is_stepping, True
            original(scheduler, *args, **kwargs)
            self._is_stepping = nested
            if not nested and self._monitor.log.updates:
                self._steps[scheduler].append(self._monitor.log.updates)
                self._is_irregular |= any(each is not None for each in (*args, *kwargs.values()))

        def on_plateau(rule: Any, *args: Any, **kwargs: Any) -> None:
            # PyTorch acts one epoch after its patience has run out, and Keras as it runs out.
            settings = {"factor": rule.factor, "patience": rule.patience + 1}
            settings |= {"cooldown": rule.cooldown, "min_lr": rule.min_lrs[0]}
            self._add("plateau", settings | {"mode": rule.mode}, self._monitors.get(rule))
            log = self._monitor.log
            self._plateau_steps.append(log.updates)
            if self._plateau_steps[:3] == [1, 2, 3] and not self._monitor.trains_on_one_batch:
                self._monitor.fault("plateau_each_batch")

        for kind in _STEPPED:
            stack.enter_context(patch.object(kind, "step", partialmethod(step, kind.step)))
        stack.enter_context(patch.object(lr_scheduler.ReduceLROnPlateau, "step", on_plateau))

    def install_on_lightning(self, stack: ExitStack) -> None:
        """Call this once the script has imported Lightning, if it does."""

        def on_end(rule: Any, *_: Any) -> None:
            settings = {"patience": rule.patience, "min_delta": abs(rule.min_delta)}
            self._add("early_stopping", settings | {"mode": rule.mode}, rule.monitor)

        def log(module: Any, original: Any, name: str, *args: Any, **kwargs: Any) -> None:
            original(module, name, *args, **kwargs)
            caller = module.trainer
            # At a training epoch's end, a figure may have been gathered from either.
            if caller.validating or not caller.is_last_batch:
                self._logged_on[name] = "validation" if caller.validating else "training"
            self._monitors = {each.scheduler: each.monitor for each in caller.lr_scheduler_configs}

        for name in ("lightning.pytorch", "pytorch_lightning"):
            if package := sys.modules.get(name):
                hooks: dict[str, Any] = dict.fromkeys(
                    ("on_validation_end", "on_train_epoch_end"), on_end
                )
                stack.enter_context(patch.multiple(package.callbacks.EarlyStopping, **hooks))
                kind = package.LightningModule
                stack.enter_context(patch.object(kind, "log", partialmethod(log, kind.log)))

    def carried_on(self, optimizer: Optimizer) -> np.ndarray:
        """The observed rates, and later ones if one scheduler made them at a fixed interval."""
        rates = self._monitor.rates
        log = self._monitor.log
        changes = set(np.flatnonzero(np.diff(rates).any(axis=0)) + 1)
        log.schedules_rate = changes <= {at for each in self._steps.values() for at in each}
        if log.is_whole or self._is_irregular or not log.schedules_rate or len(self._steps) != 1:
            return rates
        ((scheduler, steps),) = self._steps.items()
        intervals = set(np.diff([0, *steps]).tolist())
        if len(intervals) > 1 or len(steps) < 2:
            return rates
        (every,) = intervals
        count = min(max(MIN_SCHEDULE_STEPS // every, 10_000), _MAX_SCHEDULER_STEPS)
        later = [rates_of(optimizer)]
        self._is_stepping = True
        with warnings.catch_warnings(action="ignore"):
            try:
                for _ in range(min(count, 10 * MIN_SCHEDULE_STEPS // every)):
                    scheduler.step()
                    later.append(rates_of(optimizer))
            except SCHEDULER_EXHAUSTED:
                pass
        return np.hstack([rates[:, : steps[-1]], np.array(later).T.repeat(every, axis=1)])

    def _add(self, kind: RuleKind, settings: dict[str, Any], metric: str | None) -> None:
        name = (metric or "").removesuffix("_epoch")  # Lightning's, for a step's and an epoch's.
        if data := self._logged_on.get(metric or "", self._logged_on.get(name)):
            settings = settings | {"data": data}
        rules = self._monitor.log.rules
        rules[:] = [*(each for each in rules if each.kind != kind), Rule(kind, settings)]
