"""The soak test: runs a user's PyTorch optimizer alone, for many more steps than a check takes.

Its code may do anything later on: clamp the weights, change a setting, or act every sixth step.
"""

import math
from collections.abc import Callable

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.recipe import SCHEDULER_EXHAUSTED
from twinrun.shared.parity.causes.optimizer_formulas import Simulation, StepInput, subsample
from twinrun.shared.parity.comparator import MatchedOptimizer
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, distance, magnitude, split_name
from twinrun.shared.parity.observer import Restartable
from twinrun.shared.parity.sides import Sides
from twinrun.shared.parity.stages.schedule import LATE_STEP
from twinrun.shared.parity.tolerances import LOOSE_RTOL, NOISE_FACTOR
from twinrun.shared.train import rng

_MIN_STEPS = 20
_MAX_UPDATED_VALUES = 10**8
_WEIGHT_GAIN = 1024
_GRADIENT_SCALE = 0.01


def soak(
    sides: Sides,
    evidence: Evidence,
    matched: MatchedOptimizer,
    replica: Restartable,
    apply_hooks: Callable[[Tensors], Tensors],
) -> None:
    """Compares each update, from large weights, with the reference's formula and rate."""
    weights = {name: value * _WEIGHT_GAIN for name, value in replica.observer.weights().items()}
    gradients = {
        name: _GRADIENT_SCALE * rng.uniform(rng.stream(0, "soak", name), weights[name].shape)
        for name in sides.trained
    }
    norms = {name: float(np.linalg.norm(value)) for name, value in gradients.items()}
    global_norm = math.hypot(*norms.values())
    hooked = {n: g for n, g in apply_hooks(gradients).items() if n in matched.hooks_in_optimizer}
    simulations = {name: Simulation(formula) for name, formula in matched.formulas.items()}
    largest = dict.fromkeys(simulations, 0.0)
    replica.restart_optimizer()
    replica.observer.set_weights(weights)
    steps = min(max(_MAX_UPDATED_VALUES // sides.candidate.weight_count, _MIN_STEPS), LATE_STEP)
    for step, rate in enumerate(matched.rates[:steps], 1):
        replica.set_gradients(StepGradients(gradients | hooked))
        try:
            replica.update(step, float(rate))
        except SCHEDULER_EXHAUSTED:
            break
        before = weights
        weights = replica.observer.weights()
        for name, simulation in simulations.items():
            weight = subsample(before[name])
            given = StepInput(weight, subsample(gradients[name]), norms[name], global_norm)
            expected = simulation.update(given, rate)
            size = largest[name] = max(largest[name], magnitude(expected))
            rounding = NOISE_FACTOR * sides.rounding.resolution * magnitude(weight)
            after = subsample(weights[name])
            simulation.adopt_rounding(after)
            apart = distance(expected, after - weight)
            tolerance = LOOSE_RTOL * size + rounding
            layer, role = split_name(name)
            measure = Measure(matched.last_step, "probe", layer, role, apart, tolerance, size)
            if measure.differs:
                words = (
                    "run alone from large weights, the optimizer in {candidate} leaves "
                    "{reference}'s formula at its step {step}"
                )
                fix = "Look at what its step, hooks and scheduler do to weights and settings."
                evidence.add([measure], [Finding("optimizer_later", words, fix, step=step)].copy)
                return
