"""The probe of constraints: what an update at a rate of zero makes of weights of several sizes.

A few steps seldom reach a max-norm. Only small weights tell it from a unit norm.
"""

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.parity.measures import Measure, distance, magnitude, split_name
from twinrun.shared.parity.observer import HasConstraints, Restartable
from twinrun.shared.parity.sides import Sides
from twinrun.shared.parity.tolerances import LOOSE_RTOL, NOISE_FACTOR
from twinrun.shared.parity.trace import CONSTRAINT_EPSILON, Constraints, TensorMap
from twinrun.shared.train import rng

_SIZES = {"large": 2.0**8, "middling": 1.0, "small": 2.0**-8}
_STEPS = 3


def constrained(observer: HasConstraints, weights: Tensors, names: list[str]) -> Tensors:
    """The reference's part: `SIZE TENSOR`, for each of the `names` that has a constraint."""
    return {
        f"{size} {name}": value
        for size in _SIZES
        for name, value in observer.constrained(_signed(weights, names, size)).items()
    }


def probe(
    sides: Sides, replica: Restartable, expected: TensorMap, last_step: int, steps_per_update: int
) -> Constraints:
    """The candidate's part. It leaves the replica with other weights and another optimizer."""
    weights = replica.observer.weights()
    names = sides.trained
    steps = _STEPS * steps_per_update
    unproven = set()
    wrong: dict[str, Measure] = {}
    for size in _SIZES:
        start = _signed(weights, names, size)
        replica.restart_optimizer()
        for step in range(1, steps + 1):
            replica.observer.set_weights(start)
            replica.before_backward(step)
            early = replica.observer.weights()
            if not replica.update_at(0.0, step, None):
                return Constraints()
            late = replica.observer.weights()
            for name in names:
                if not np.isfinite(late[name]).all():
                    return Constraints()
                wanted = expected.get(f"{size} {name}", start[name])
                if (moved := _measure(last_step, name, start[name], early[name])).differs:
                    wrong.setdefault(name, moved)
                elif (apart := _measure(last_step, name, wanted, late[name])).differs:
                    unproven.add(name)
                    if _measure(last_step, name, start[name], late[name]).differs:
                        wrong.setdefault(name, apart)
    with_one = [name for name in names if f"large {name}" in expected]
    proven = [name for name in with_one if name not in unproven and name not in wrong]
    proven = proven and _applied_last(sides, replica, weights, proven, steps_per_update)
    left = {key.partition(" ")[2] for key in expected} - set(proven)
    layers = {split_name(name)[0] for name in proven} - {split_name(name)[0] for name in left}
    return Constraints(
        proven=proven,
        proven_layers=sorted(layers),
        wrong=list(wrong.values()),
    )


def _applied_last(
    sides: Sides, replica: Restartable, weights: Tensors, names: list[str], steps: int
) -> list[str]:
    """Those whose constraint follows the update, as in Keras, so that a second changes nothing."""

    def after_an_update(rate: float, gradients: StepGradients | None) -> Tensors:
        replica.restart_optimizer()
        for step in range(1, steps + 1):
            replica.update_at(rate, step, gradients)
        return replica.observer.weights()

    last = set(names)
    for sign in (1, -1):  # One of the two leads out of any constraint's bounds.
        replica.observer.set_weights(_signed(weights, sides.trained, "large"))
        gradients = {name: np.full_like(weights[name], sign) for name in sides.trained}
        once = after_an_update(1.0, StepGradients(gradients))
        twice = after_an_update(0.0, None)
        for name in names:
            noise = CONSTRAINT_EPSILON + sides.rounding.resolution * magnitude(once[name])
            if not distance(once[name], twice[name]) <= NOISE_FACTOR * noise:
                last.discard(name)
    return [name for name in names if name in last]


def _signed(weights: Tensors, names: list[str], size: str) -> Tensors:
    """None is near zero, where a norm's epsilon would show."""
    signed = dict(weights)
    for name in names:
        drawn = rng.uniform(rng.stream(0, "constraint", name), weights[name].shape)
        value = _SIZES[size] * (0.75 * drawn + np.copysign(0.25, drawn))
        signed[name] = np.asarray(value, weights[name].dtype)
    return signed


def _measure(step: int, name: str, expected: np.ndarray, actual: np.ndarray) -> Measure:
    size = magnitude(expected)
    apart = distance(expected, actual)
    return Measure(step, "probe", *split_name(name), apart, LOOSE_RTOL * size, size)
