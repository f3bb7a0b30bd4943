"""What the stock (plain framework) scripts share: arguments, data in memory, and timing."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np

from twinrun.shared.config.loading import load
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.prepare import prepare


@dataclass(frozen=True)
class StockPerformance:
    """What each worker of a stock script prints, as one line of JSON."""

    samples_per_second: float
    peak_memory_bytes: int


class Stock:
    """A stock script's settings, data and timer, from twinrun's `key=value` arguments.

    It times `train.max_steps` steps, after a third as many to warm up. Counting steps instead of
    seconds lets the workers stop together without communicating.
    """

    def __init__(self) -> None:
        self.config = config = load(sys.argv[1:])
        self.threads = config.layout.threads or len(os.sched_getaffinity(0))
        self.batch_size = config.train.batch_size
        self.on_gpu = config.layout.device == "gpu"
        data = Dataset.open(prepare(config.data))
        self.inputs, self.targets, _ = data.take(data.train, np.arange(len(data.train)), "float32")
        self._timed = config.train.max_steps or 50
        self._step = -max(5, self._timed // 3)
        self._timestamps: list[float] = []

    def timed_enough(self, synchronize: Callable[[], object] = object) -> bool:
        """Counts a step, and says whether it was the last one to time."""
        self._step += 1
        if self._step in (0, self._timed):
            synchronize()
            self._timestamps.append(time.perf_counter())
        return self._step >= self._timed

    def report(self) -> None:
        samples = self._timed * self.batch_size * self.config.layout.workers
        performance = StockPerformance(
            samples_per_second=samples / (self._timestamps[1] - self._timestamps[0]),
            peak_memory_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        )
        print(f"\n{json.dumps(asdict(performance))}", flush=True)
