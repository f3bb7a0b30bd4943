"""What the stock scripts share: their arguments, their data in memory, and the stopwatch."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable

import numpy as np

from twinrun.shared.config.loading import load
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.prepare import prepare


class Stock:
    """Takes twinrun's `key=value` arguments, so that both train on the same.

    It times `train.max_steps` steps, after a third as many to warm up. With a count in place of a
    time, the workers end together without a word.
    """

    def __init__(self) -> None:
        self.config = config = load(sys.argv[1:])
        self.threads = config.layout.threads or len(os.sched_getaffinity(0))
        self.batch_size, self.on_gpu = config.train.batch_size, config.layout.device == "gpu"
        data = Dataset.open(prepare(config.data))
        self.inputs, self.targets = data.take(data.train, np.arange(len(data.train)), "float32")
        self._timed = config.train.max_steps or 50
        self._step = -max(5, self._timed // 3)
        self._edges: list[float] = []

    def timed_enough(self, synchronize: Callable[[], object] = object) -> bool:
        """Call it after each step."""
        self._step += 1
        if self._step in (0, self._timed):
            synchronize()
            self._edges.append(time.perf_counter())
        return self._step >= self._timed

    def report(self) -> None:
        samples = self._timed * self.batch_size * self.config.layout.workers
        figures = {
            "samples_per_second": samples / (self._edges[1] - self._edges[0]),
            "peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
        print(f"\n{json.dumps(figures)}", flush=True)
