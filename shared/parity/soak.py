"""A user's PyTorch optimizer alone, for many more steps than a check takes.

Its code may do anything later on: clamp the weights, change a setting, or act every sixth step.
"""

import math
from typing import Protocol, runtime_checkable

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.recipe import PAST_THE_END
from twinrun.shared.parity.formulas import Formula, Simulation, StepInput, sample_of
from twinrun.shared.parity.measures import SAFETY, Cause, Measure, distance, magnitude, split_name
from twinrun.shared.parity.probes import GROSS, Finding
from twinrun.shared.parity.schedules import LATE
from twinrun.shared.parity.sides import Sides
from twinrun.shared.train import rng

_FEWEST_STEPS, _MOST_VALUES = 20, 10**8
_WEIGHT_GAIN, _GRADIENT_SCALE = 1024, 0.01


@runtime_checkable
class Restartable(Protocol):
    """A replica whose optimizer can be made anew, and stepped without a pass."""

    def restart_optimizer(self) -> None: ...

    def weights(self) -> Tensors: ...

    def set_weights(self, weights: Tensors) -> None: ...

    def hooked(self, gradients: Tensors) -> Tensors: ...

    def set_gradients(self, gradients: StepGradients) -> None: ...

    def update(self, step: int, planned_rate: float) -> float: ...


def soak(
    sides: Sides,
    replica: Restartable,
    formulas: dict[str, Formula],
    rates: np.ndarray,
    hooked: set[str],
) -> Finding:
    """Holds each update, from large weights, against the reference's formula and rate."""
    weights = {name: value * _WEIGHT_GAIN for name, value in replica.weights().items()}
    gradients = {
        name: _GRADIENT_SCALE * rng.uniform(rng.stream(0, "soak", name), weights[name].shape)
        for name in sides.trained
    }
    norms = {name: float(np.linalg.norm(value)) for name, value in gradients.items()}
    global_norm = math.hypot(*norms.values())
    applied = gradients | {
        n: value for n, value in replica.hooked(gradients).items() if n in hooked
    }
    simulations = {name: Simulation(formula) for name, formula in formulas.items()}
    largest = dict.fromkeys(formulas, 0.0)
    replica.restart_optimizer()
    replica.set_weights(weights)
    steps = min(max(_MOST_VALUES // sides.ours.values, _FEWEST_STEPS), LATE)
    for step, rate in enumerate(rates[:steps], 1):
        replica.set_gradients(StepGradients(applied))
        try:
            replica.update(step, float(rate))
        except PAST_THE_END:
            break
        before, weights = weights, replica.weights()
        for name, simulation in simulations.items():
            weight = sample_of(before[name])
            given = StepInput(weight, sample_of(gradients[name]), norms[name], global_norm)
            expected = simulation.update(given, rate)
            largest[name] = max(largest[name], magnitude(expected))
            rounding = SAFETY * sides.rounding.resolution * magnitude(weight)
            apart = distance(expected, sample_of(weights[name]) - weight)
            figures = apart, GROSS * largest[name] + rounding, largest[name]
            if (measure := Measure(step, "probe", *split_name(name), *figures)).differs:
                words = (
                    f"run alone from large weights, the optimizer in {sides.our_name} leaves "
                    f"{sides.their_name}'s formula at its step {step}"
                )
                fix = "Look at what its step, hooks and scheduler do to weights and settings."
                return [measure], [Cause("optimizer_later", words, fix)]
    return [], []
