"""Follows a script's loop, and decides how much of it runs.

The first updates really run. After them comes a dry run, in which the model gives back earlier
outputs and the optimizer does nothing: the loop takes its true number of steps, and only its data
and its own code cost time. Once the data has come twice, it is no longer read either.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.parity.trace import TensorFile
from twinrun.shared.script.log import Incident, LoopFault, ScriptLog
from twinrun.shared.script.samples import SampleCollector
from twinrun.shared.train.run_folder import save_tensors

PROBE_SCALES = (1.0, 2.0**-16, 2.0**20)
"""Of the real updates' gradients. Tiny ones show a mere factor, and huge ones any clipping."""
MAX_UPDATES = 2_000_000
MAX_ACCUMULATION = 1024
DRY_RUN_SECONDS = 5
"""How long the dry run goes on once all else has been seen."""
PHASE_SECONDS = 60
"""The limit on reading the data, and then on waiting for an epoch's end."""


class Stop(BaseException):
    """Ends the script. An `except Exception` in it lets this through."""


class Monitor:
    """A side's hooks report each batch and update here. `on_progress` may raise `Stop`."""

    def __init__(self, log: ScriptLog, on_progress: Callable[[], None] = lambda: None) -> None:
        self.log = log
        self.on_progress = on_progress
        self.dry_run_seconds: float = DRY_RUN_SECONDS
        self.batches = 0
        self.wants_training_data = True
        self.tells_passes = False
        """The side will call `pass_ended`. Otherwise a pass shows only by samples that repeat."""
        self._train = SampleCollector()
        self._evaluation = SampleCollector()
        self._has_evaluated = False
        self._sizes: list[int] = []
        self._rates: list[Sequence[float]] = []
        self._phase_began = time.monotonic()

    @property
    def is_dry(self) -> bool:
        return self.log.updates >= len(PROBE_SCALES)

    @property
    def gradient_scale(self) -> float:
        return PROBE_SCALES[self.log.updates]

    @property
    def starts_update(self) -> bool:
        return not self._sizes

    @property
    def trains_on_one_batch(self) -> bool:
        """Whether each update so far has been an epoch."""
        return self._train.has_repeated or self.log.pass_ends[:1] == [1]

    @property
    def wants_evaluation_data(self) -> bool:
        return not (self.log.evaluates_periodically or self._evaluation.cut_short)

    @property
    def has_seen_enough(self) -> bool:
        """From here on, only the learning rate and the modes are followed."""
        return not self.wants_training_data and self.log.reached_epoch_end

    @property
    def seconds_left(self) -> float | None:
        """Of the dry run. None while the data is being read."""
        if self.wants_training_data:
            return None
        limit = self.dry_run_seconds if self.has_seen_enough else PHASE_SECONDS
        spent = time.monotonic() - self._phase_began
        return 0.0 if self.log.updates >= MAX_UPDATES else max(limit - spent, 0.0)

    @property
    def rates(self) -> np.ndarray:
        return np.array(self._rates, np.float64).T

    def trained_on(self, size: int, arrays: Tensors | None) -> None:
        """Reports a batch. Its arrays may be None unless `wants_training_data`."""
        if not self.batches:
            self._phase_began = time.monotonic()
        self.batches += 1
        self._sizes.append(size)
        if self._has_evaluated:
            self.log.evaluates_periodically = True
        if self._has_evaluated or self.log.pass_ends:
            self.reach_epoch_end()
        if self.wants_training_data and arrays and not self._train.add(arrays):
            self.give_up("its samples change shape from batch to batch; pad them to one shape")
        if len(self._sizes) > MAX_ACCUMULATION:
            self.give_up(f"no optimizer has stepped after {MAX_ACCUMULATION:,} backward passes")
        self.on_progress()

    def evaluated(self, arrays: Tensors | None) -> None:
        """Reports a batch that is not trained on. Those before training are left out."""
        if self.batches:
            self._has_evaluated = True
            if arrays and self.wants_evaluation_data:
                self._evaluation.cut_short |= self._evaluation.is_full
                self._evaluation.add(arrays)
        self.on_progress()

    def updated(self, rates: Sequence[float], count: int = 1) -> None:
        count = min(count, MAX_UPDATES)
        self._rates += [rates] * count
        self.log.updates += count
        if self.wants_training_data:
            self.log.update_sizes.append(self._sizes)
            self._review_data()
        self._sizes = []
        self.on_progress()

    def pass_ended(self) -> None:
        if self.batches not in (0, *self.log.pass_ends) and len(self.log.pass_ends) < 2:
            self.log.pass_ends.append(self.batches)
        if len(self.log.pass_ends) > 1:
            self.reach_epoch_end()
        if self.starts_update:
            self._review_data()

    def stop_reading(self) -> None:
        """Ends the reading of training data, before it has come twice."""
        self._train.cut_short |= self.wants_training_data
        self._end_reading()

    def allow(self, seconds: float) -> None:
        """Gives the dry run this long from now, for the script to begin another phase."""
        if self.has_seen_enough:
            self._phase_began = time.monotonic() + seconds - self.dry_run_seconds
            self.on_progress()

    def fault(self, kind: LoopFault, modules: Sequence[str] = ()) -> None:
        self.log.faults.setdefault(kind, Incident(self.log.updates + 1, list(modules)))

    def changed(self, what: str) -> None:
        if what not in self.log.changes:
            self.log.changes.append(what)

    def trains_again(self, how: str) -> NoReturn:
        """Reports a second model or optimizer. What came before can be judged if it was a phase."""
        if not (self.is_dry and self.starts_update):
            self.give_up("it trains several models, or with several optimizers")
        self.changed(how)
        raise Stop

    def give_up(self, reason: str) -> NoReturn:
        self.log.obstacle = self.log.obstacle or reason
        raise Stop

    def save_arrays(self, path: Path, rates: np.ndarray) -> None:
        """Writes the samples and rates beside `path`, and names them in the log."""
        self.log.train = self._train.save(path.with_suffix(".train"))
        self.log.evaluation = self._evaluation.save(path.with_suffix(".evaluation"))
        save_tensors(path.with_suffix(".rates"), {"rates": rates})
        self.log.rates = TensorFile.open(path.with_suffix(".rates"))

    def _review_data(self) -> None:
        if not (self.wants_training_data and self.is_dry):
            return
        if len(self.log.pass_ends) > 1 or (self._train.has_repeated and not self.tells_passes):
            self.log.reached_epoch_end = True
            self._end_reading()
        elif self._train.is_full or time.monotonic() - self._phase_began > PHASE_SECONDS:
            self.stop_reading()

    def _end_reading(self) -> None:
        if self.wants_training_data:
            self.wants_training_data = False
            self._phase_began = time.monotonic()

    def reach_epoch_end(self) -> None:
        if not self.log.reached_epoch_end and not self.wants_training_data:
            self._phase_began = time.monotonic()
        self.log.reached_epoch_end = True
