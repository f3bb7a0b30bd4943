"""Times steps alone, without evaluations and checkpoints."""

import time
from dataclasses import dataclass

from twinrun.shared.train.step import StepMetrics

WARMUP_STEPS = 5
"""They compile and allocate, so the steady rate leaves them out."""


@dataclass
class Window:
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0
    """The runner's own work: batches, masks and records."""
    communication_seconds: float = 0.0


class Clock:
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
        seconds, self._mark = now - self._mark, now
        if self.steps:
            self.train_seconds += seconds
        else:
            self.startup_seconds, self.first_step_seconds = time.time() - self._launched_at, seconds
        if self.steps <= WARMUP_STEPS:
            self.window = Window()
        self.steps += 1
        self.window.steps += 1
        self.window.samples += samples
        self.window.seconds += seconds
        self.window.input_seconds += metrics.input_seconds
        self.window.communication_seconds += metrics.communication_seconds
