"""Keras's learning-rate schedules, with its arguments. Each gives the rate at a step."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class ExponentialDecay:
    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate * math.pow(self.decay_rate, periods)


@dataclass
class InverseTimeDecay:
    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False

    def __call__(self, step: int) -> float:
        periods = step // self.decay_steps if self.staircase else step / self.decay_steps
        return self.initial_learning_rate / (1 + self.decay_rate * periods)


@dataclass
class PiecewiseConstantDecay:
    boundaries: Sequence[float]
    values: Sequence[float]

    def __call__(self, step: int) -> float:
        return self.values[bisect.bisect_left(self.boundaries, step)]


@dataclass
class PolynomialDecay:
    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float = 0.0001
    power: float = 1.0
    cycle: bool = False

    def __call__(self, step: int) -> float:
        cycles = max(math.ceil(step / self.decay_steps), 1) if self.cycle else 1
        left = max(1 - step / (cycles * self.decay_steps), 0)
        span = self.initial_learning_rate - self.end_learning_rate
        return self.end_learning_rate + span * math.pow(left, self.power)


@dataclass
class CosineDecay:
    initial_learning_rate: float
    decay_steps: float
    alpha: float = 0.0
    warmup_target: float | None = None
    warmup_steps: float = 0

    def __call__(self, step: float) -> float:
        peak = self.initial_learning_rate
        if self.warmup_target is not None:
            if step < self.warmup_steps:
                return peak + (self.warmup_target - peak) * step / self.warmup_steps
            peak = self.warmup_target
            step -= self.warmup_steps
        cosine = (1 + math.cos(math.pi * min(step / self.decay_steps, 1))) / 2
        return peak * (self.alpha + (1 - self.alpha) * cosine)


@dataclass
class CosineDecayRestarts:
    initial_learning_rate: float
    first_decay_steps: float
    t_mul: float = 2.0
    m_mul: float = 1.0
    alpha: float = 0.0

    def __call__(self, step: int) -> float:
        done = step / self.first_decay_steps
        if self.t_mul == 1:
            restarts, done = divmod(done, 1)
        else:
            restarts = math.floor(math.log(1 - done * (1 - self.t_mul)) / math.log(self.t_mul))
            length = self.t_mul**restarts
            done = (done - (1 - length) / (1 - self.t_mul)) / length
        cosine = math.pow(self.m_mul, restarts) * (1 + math.cos(math.pi * done)) / 2
        return self.initial_learning_rate * (self.alpha + (1 - self.alpha) * cosine)
