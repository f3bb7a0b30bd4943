"""How far apart rounding alone can put the tensors of two correct implementations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from twinrun.shared.config.schema import Precision
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.parity.measures import distance, magnitude
from twinrun.shared.train import rng

NOISE_FACTOR = 16
"""A tolerance is this many times the noise, which is one random draw of a random quantity."""
LOOSE_RTOL = 1e-3
"""The relative tolerance of a probe that is to let a harmless epsilon pass."""
_NONLINEAR = 1 / 16


@dataclass(frozen=True)
class Rounding:
    """The rounding errors that go with a precision."""

    unit: float
    """The relative error that a correct port may have in any constant."""
    perturbation: float
    """How far the weights are moved to measure what such an error does."""
    resolution: float
    """The machine epsilon."""

    @classmethod
    def of(cls, precision: Precision) -> "Rounding":
        if precision == "float32":
            return cls(unit=2.0**-20, perturbation=2.0**-20, resolution=2.0**-23)
        # Keras rounds some constants to float32. A perturbation of that size would now and then
        # flip a ReLU and blur the tolerance, so a far smaller one is made and its effect scaled up.
        return cls(unit=2.0**-24, perturbation=2.0**-40, resolution=2.0**-52)

    def suited_to(self, values_at: Callable[[Tensors], Tensors], weights: Tensors) -> "Rounding":
        """Scales a small perturbation up only if that gives what one of full size does.

        It does not in a model that rounds to float32 on the way, as TensorFlow's resize does. A
        value that rounds the other way would then widen the tolerances some thousand times.
        """
        if self.perturbation == self.unit:
            return self
        values = values_at(weights)
        small, full = (values_at(perturbed(weights, x)) for x in (self.perturbation, self.unit))
        for name, value in values.items():
            scaled_up = value + (small[name] - value) * (self.unit / self.perturbation)
            effect = distance(value, full[name]) + self.unit * magnitude(value)
            if distance(scaled_up, full[name]) > _NONLINEAR * effect:
                return replace(self, perturbation=self.unit)
        return self

    def noise(self, values: Tensors, perturbed_values: Tensors) -> dict[str, float]:
        """How far an error of one `unit` in the weights moves each tensor."""
        gain = self.unit / self.perturbation
        return {name: distance(values[name], perturbed_values[name]) * gain for name in values}

    def tolerance(self, noise: float, size: float) -> float:
        return NOISE_FACTOR * (noise + self.unit * size)


def perturbed(weights: Tensors, amount: float, *purpose: object) -> Tensors:
    """Each weight times 1 + u, with u uniform within `amount`. Zeros, and so exact ties, stay."""
    moved = dict(weights)
    for name, value in weights.items():
        if name.endswith(STATISTICS):
            continue  # Both sides are handed the very same ones, and no constant rounds them.
        change = rng.uniform(rng.stream(0, "nudge", name, *purpose), value.shape)
        change *= amount
        change *= value
        change += value
        moved[name] = change.astype(value.dtype, copy=False)
    return moved


def same_constant(one: Any, other: Any) -> bool:
    """Whether two settings are equal but for rounding to float32."""
    if isinstance(one, float) and isinstance(other, int | float):
        return abs(one - other) <= 2.0**-23 * abs(one)
    return bool(one == other)
