"""Times training steps, leaving out evaluations and checkpoints."""

import time
from dataclasses import dataclass

from twinrun.shared.train.step import StepMetrics

WARMUP_STEPS = 5
"""The first steps compile and allocate, so throughput is measured without them."""


@dataclass
class Window:
    """Totals over the steps that throughput is measured on."""

    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0
    """Spent making batches and dropout masks, and writing metrics."""
    communication_seconds: float = 0.0


class Clock:
    """One worker's step timer."""

    def __init__(self, launched_at: float, train_seconds: float = 0.0) -> None:
        self._launched_at = launched_at
        self._mark = time.perf_counter()
        self.window = Window()
        self.steps = 0
        self.startup_seconds = 0.0
        self.first_step_seconds = 0.0
        self.train_seconds = train_seconds

    def start(self) -> None:
        self._mark = time.perf_counter()

    def step_done(self, samples: int, metrics: StepMetrics) -> None:
        now = time.perf_counter()
        seconds = now - self._mark
        self._mark = now
        if self.steps:
            self.train_seconds += seconds
        else:
            self.startup_seconds = time.time() - self._launched_at
            self.first_step_seconds = seconds
        if self.steps <= WARMUP_STEPS:
            self.window = Window()
        self.steps += 1
        self.window.steps += 1
        self.window.samples += samples
        self.window.seconds += seconds
        self.window.input_seconds += metrics.input_seconds
        self.window.communication_seconds += metrics.communication_seconds
