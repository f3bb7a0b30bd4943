"""A few numbers for each layer's output under fixed weights, by which a port's pairing is tried.

They only choose among ways to pair two models. Whether the models agree is for `check` to say.
"""

import math
from functools import cache

import numpy as np

from twinrun.shared.model.description import Description, Fingerprint, Tensors
from twinrun.shared.train import rng

NOISE = 0.5
"""The value of every random draw in a fingerprint's pass, which is in evaluation mode."""
_PROJECTIONS = 6
_PERIOD = 65_521  # A prime, so that a large tensor's rows do not repeat.


def fingerprint_weights(description: Description) -> Tensors:
    """Weights that differ everywhere, and are large enough for each to show in the outputs."""
    weights = {}
    for layer in description.layers:
        for role, shape in layer.shapes.items():
            name = f"{layer.name}/{role}"
            value = np.resize(_drawn(name, min(math.prod(shape), _PERIOD)), shape)
            if role.endswith("kernel") or (role == "value" and len(shape) > 1):
                value = value * math.sqrt(3 / math.prod(shape[:-1]))
            elif role != "embeddings":
                value = value / 4 + (0 if role.endswith(("bias", "beta", "mean")) else 0.75)
            weights[name] = value
    return weights


def fingerprint_of(outputs: Tensors) -> Fingerprint:
    """Each tensor's size and random projections. Its values must be in Keras's order."""
    found = {}
    for name, value in outputs.items():
        flat = np.nan_to_num(np.ravel(value).astype(np.float64), nan=0, posinf=0, neginf=0)
        folded = np.pad(flat, (0, -len(flat) % _PERIOD)).reshape(-1, _PERIOD).sum(axis=0)
        found[name] = [len(flat), *(float(f"{each:.7g}") for each in _directions() @ folded)]
    return found


def relative_errors(expected: Fingerprint, actual: Fingerprint) -> dict[str, float]:
    """For each tensor that has the same size in both."""
    return {
        name: math.dist(wanted[1:], found[1:]) / (math.hypot(*wanted[1:]) or 1)
        for name, wanted in expected.items()
        if (found := actual.get(name)) and found[0] == wanted[0]
    }


@cache
def _directions() -> np.ndarray:
    return _drawn("directions", _PROJECTIONS * _PERIOD).reshape(_PROJECTIONS, -1)


def _drawn(name: str, size: int) -> np.ndarray:
    return rng.uniform(rng.stream(0, "fingerprint", name), (size,)).astype(np.float32)
