"""Times training steps, leaving out evaluations and checkpoints."""

import time
from dataclasses import dataclass, field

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


@dataclass
class Clock:
    """One worker's step timer."""

    launched_at: float
    train_seconds: float
    steps: int = 0
    startup_seconds: float = 0.0
    first_step_seconds: float = 0.0
    window: Window = field(default_factory=Window)

    def start(self) -> None:
        """Starts the next step's time now, which leaves out whatever came since the last."""
        self._mark = time.perf_counter()

    def step_done(self, samples: int, metrics: StepMetrics) -> None:
        now = time.perf_counter()
        seconds = now - self._mark
        self._mark = now
        if self.steps:
            self.train_seconds += seconds
        else:
            self.startup_seconds = time.time() - self.launched_at
            self.first_step_seconds = seconds
        if self.steps <= WARMUP_STEPS:
            self.window = Window()
        self.steps += 1
        self.window.steps += 1
        self.window.samples += samples
        self.window.seconds += seconds
        self.window.input_seconds += metrics.input_seconds
        self.window.communication_seconds += metrics.communication_seconds
