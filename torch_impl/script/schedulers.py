"""Observes a script's schedulers, and carries its rates on past the dry run."""

import warnings
from collections import defaultdict
from contextlib import ExitStack
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import numpy as np
from torch.optim import Optimizer, lr_scheduler

from twinrun.shared.model.recipe import MIN_SCHEDULE_STEPS, SCHEDULER_EXHAUSTED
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
        self._is_stepping = False
        self._is_irregular = False

    def install(self, stack: ExitStack) -> None:
        def step(scheduler: Any, original: Any, *args: Any, **kwargs: Any) -> None:
            nested, self._is_stepping = self._is_stepping, True
            original(scheduler, *args, **kwargs)
            self._is_stepping = nested
            if not nested and self._monitor.log.updates:
                self._steps[scheduler].append(self._monitor.log.updates)
                self._is_irregular |= any(each is not None for each in (*args, *kwargs.values()))

        for kind in _STEPPED:
            stack.enter_context(patch.object(kind, "step", partialmethod(step, kind.step)))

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
