"""The two sides of a check: the reference, and the candidate that is tested against it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from twinrun.shared.config.schema import Config
from twinrun.shared.model.description import STATISTICS, Description, Layer
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.parity.tolerances import Rounding, same_constant

T = TypeVar("T")
U = TypeVar("U")


class Pair(NamedTuple, Generic[T]):
    """One value for each side."""

    reference: T
    candidate: T

    def map(self, function: Callable[[T], U]) -> "Pair[U]":
        return Pair(function(self.reference), function(self.candidate))


@dataclass(frozen=True)
class Sides:
    """The frameworks' names, what their models declare, and the experiment that both run."""

    names: Pair[str]
    infos: Pair[ModelInfo]
    config: Config

    @property
    def models(self) -> Pair[Description]:
        return self.infos.map(lambda info: info.description)

    @property
    def reference(self) -> Description:
        return self.infos.reference.description

    @property
    def candidate(self) -> Description:
        return self.infos.candidate.description

    @property
    def rounding(self) -> Rounding:
        return Rounding.of(self.config.precision)

    @property
    def accepted(self) -> tuple[str, ...]:
        """The kinds of difference that the user vouches for."""
        return self.config.parity.accept

    @property
    def trained(self) -> list[str]:
        """The tensors that the candidate trains."""
        untrained = self.infos.candidate.untrained
        names = (f"{layer.name}/{role}" for layer in self.candidate.layers for role in layer.shapes)
        return [name for name in names if name not in untrained and not name.endswith(STATISTICS)]

    @property
    def layers(self) -> list[Pair[Layer]]:
        """Each of the reference's layers with its partner."""
        pairs = ((layer, self.candidate.layer(layer.name)) for layer in self.reference.layers)
        return [Pair(layer, partner) for layer, partner in pairs if partner]

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs that both models give."""
        names = {output.name for output in self.candidate.outputs}
        return [output.name for output in self.reference.outputs if output.name in names]

    def each(self) -> Iterator[tuple[str, ModelInfo]]:
        return zip(self.names, self.infos, strict=True)

    def title(self, layer: str) -> str:
        """A layer's names in the user's two models."""
        layers = self.models.map(lambda model: model.layer(layer))
        if self.config.model.built_in or not any(layers):
            return layer
        return " / ".join(dict.fromkeys(each.own_name for each in layers if each))

    def setting(self, layer: str, name: str) -> Pair[Any]:
        """A layer's setting, or None where a side does not declare it."""
        return self._settings(layer).map(lambda settings: settings.get(name))

    def differing_settings(self, layer: str) -> dict[str, Pair[Any]]:
        reference, candidate = self._settings(layer)
        found = {name: self.setting(layer, name) for name in reference | candidate}
        one_sided = ("padding mode", "padding_idx", "batch_first")
        return {
            name: values
            for name, values in found.items()
            if (None not in values or name in one_sided) and not same_constant(*values)
        }

    def _settings(self, name: str) -> Pair[dict[str, Any]]:
        return self.models.map(lambda model: layer.settings if (layer := model.layer(name)) else {})
