"""The two sides of a check, as the diagnosis sees them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from twinrun.shared.config.schema import Config
from twinrun.shared.model.description import STATISTICS, Description
from twinrun.shared.model.gradients import SparseRows
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.parity.measures import Rounding
from twinrun.shared.parity.observer import Alternative


@dataclass(frozen=True)
class Sides:
    """`ours` is the side under test throughout this package; `theirs` is the reference."""

    their_name: str
    our_name: str
    their_info: ModelInfo
    our_info: ModelInfo
    config: Config

    @property
    def theirs(self) -> Description:
        return self.their_info.description

    @property
    def ours(self) -> Description:
        return self.our_info.description

    @property
    def rounding(self) -> Rounding:
        return Rounding.of(self.config.precision)

    @property
    def workers(self) -> int:
        return self.config.layout.workers

    @property
    def accepted(self) -> tuple[str, ...]:
        return self.config.parity.accept

    @property
    def trained(self) -> list[str]:
        """The tensors that the side under test trains."""
        names = (f"{layer.name}/{role}" for layer in self.ours.layers for role in layer.shapes)
        return [n for n in names if n not in self.our_info.untrained and not n.endswith(STATISTICS)]

    def each(self) -> Iterator[tuple[str, ModelInfo]]:
        yield self.their_name, self.their_info
        yield self.our_name, self.our_info

    def title(self, layer: str) -> str:
        """A layer's names in the user's two models."""
        pair = self.theirs.layer(layer), self.ours.layer(layer)
        if self.config.model.built_in or not any(pair):
            return layer
        return " / ".join(dict.fromkeys(each.own_name for each in pair if each))

    def in_users_names(self, text: str) -> str:
        """`text`, with the user's names for the layers in place of the neutral ones."""

        def renamed(match: re.Match[str]) -> str:
            if self.config.model.built_in or not self.theirs.layer(match[1]):
                return match[0]
            return f"the {match[2]} of {self.title(match[1])}" if match[2] else self.title(match[1])

        return re.sub(r"\b([a-z_]+_\d+)\b(?:/(\w+))?", renamed, text)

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
    sparse: dict[str, SparseRows]
    after: Mapping[str, np.ndarray]
    state: Mapping[str, np.ndarray]
    alternatives: list[Alternative]


def same_constant(one: Any, other: Any) -> bool:
    """Equal but for rounding to float32."""
    if isinstance(one, float) and isinstance(other, int | float):
        return abs(one - other) <= 2.0**-23 * abs(one)
    return bool(one == other)


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else "unset" if value is None else str(value)
