"""The two sides of a check, as the diagnosis sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shared.description import Description
from shared.parity.measures import Rounding


@dataclass(frozen=True)
class Sides:
    """`ours` is the side under test throughout this package; `theirs` is the reference."""

    their_name: str
    our_name: str
    theirs: Description
    ours: Description
    rounding: Rounding
    workers: int
    accepted: tuple[str, ...]

    def both(self, theirs: Any, ours: Any) -> str:
        return f"{_shown(theirs)} in {self.their_name} and {_shown(ours)} in {self.our_name}"

    def setting(self, layer: str, name: str) -> tuple[Any, Any]:
        """Theirs and ours; None where a side does not declare it."""
        theirs, ours = self.theirs.layer(layer), self.ours.layer(layer)
        return theirs and theirs.settings.get(name), ours and ours.settings.get(name)

    def differing_settings(self, layer: str) -> dict[str, tuple[Any, Any]]:
        pair = self.theirs.layer(layer), self.ours.layer(layer)
        names = dict.fromkeys(name for each in pair if each for name in each.settings)
        found = {name: self.setting(layer, name) for name in names}
        one_sided = ("padding mode", "padding_idx")
        return {
            name: values
            for name, values in found.items()
            if (None not in values or name in one_sided) and not same_constant(*values)
        }


@dataclass(frozen=True)
class ReferenceStep:
    """What the reference wrote down for one step."""

    number: int
    facts: dict[str, Any]
    values: Mapping[str, np.ndarray]
    """This rank's: its batch, its layers' values, its own gradients."""
    before: Mapping[str, np.ndarray]
    gradients: Mapping[str, np.ndarray]
    after: Mapping[str, np.ndarray]
    state: Mapping[str, np.ndarray]


def same_constant(one: Any, other: Any) -> bool:
    """Equal but for rounding to float32."""
    if isinstance(one, float) and isinstance(other, int | float):
        return abs(one - other) <= 2.0**-23 * abs(one)
    return bool(one == other)


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else "unset" if value is None else str(value)
