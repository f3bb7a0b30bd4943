"""The layers that a pass through a PyTorch model met, and how they differ from the guide's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn

from torch_impl.inspect.catalog import Part
from torch_impl.inspect.layout import Permutation
from twinrun.shared.model.description import STATISTICS, Description, Flow, Layer

LayerKey = tuple[str, tuple[int, ...]]
"""A layer's kind, and the shape of its first weight."""


class HookPoint(NamedTuple):
    """The layer under which a module's input or output is compared, and its order in Keras."""

    layer: str
    order: Permutation


@dataclass
class Layers:
    """A traced model's layers by their own names, and all that refers to them."""

    parts: dict[str, Part] = field(default_factory=dict)
    described: dict[str, Layer] = field(default_factory=dict)
    hook_points: dict[nn.Module, list[dict[str, HookPoint]]] = field(default_factory=dict)
    """For each call of a module, its `input`, and its `output` if one layer makes it."""
    attention_inputs: dict[str, list[Flow]] = field(default_factory=dict)
    """Where each `MultiheadAttention`'s query, key and value come from."""
    redirected: dict[str, Flow] = field(default_factory=dict)
    """What stands for each source that is no longer a layer."""

    def add(self, name: str, part: Part, flow: Flow, frozen_statistics: bool = True) -> None:
        frozen = [role for role, weight in part.weights.items() if not weight.trained]
        self.parts[name] = part
        self.described[name] = Layer(
            own_name=name,
            kind=part.kind,
            shapes={role: weight.neutral_shape for role, weight in part.weights.items()},
            frozen=tuple(role for role in frozen if frozen_statistics or role not in STATISTICS),
            constrained=bool(part.settings.get("max_norm")),
            settings=part.settings,
            input=flow,
        )

    def resolved(self, flow: Flow) -> Flow:
        if self.redirected.keys().isdisjoint(flow.sources):
            return flow
        found = (
            self.resolved(self.redirected[s]) if s in self.redirected else Flow((s,))
            for s in flow.sources
        )
        merged = Flow.merge(list(found))
        return Flow(merged.sources, merged.operations + flow.operations, flow.gated)

    def exchange(self, old: Sequence[str], new: dict[str, tuple[Part, Flow]]) -> None:
        """Puts new layers in the place of the first old one."""
        order = [name for each in self.described for name in (new if each == old[0] else [each])]
        shared = self.described[old[0]].shared
        for name in old:
            del self.parts[name], self.described[name]
        for name, (part, flow) in new.items():
            self.add(name, part, flow)
            self.described[name] = replace(self.described[name], shared=shared)
        self.described = {name: self.described[name] for name in order if name in self.described}

    def remove(self, name: str, in_its_place: Flow) -> None:
        self.redirected[name] = in_its_place
        self.exchange([name], {})
        self.move_hooks([name])

    def move_hooks(self, old: Iterable[str], **ends: tuple[str, str]) -> None:
        """Drops the old layers' hook points, but for an `input` or `output` given as (from, to)."""
        dropped = set(old)
        for points in (points for calls in self.hook_points.values() for points in calls):
            for end, point in list(points.items()):
                if end in ends and point.layer == ends[end][0]:
                    points[end] = HookPoint(ends[end][1], point.order)
                elif point.layer in dropped:
                    del points[end]


def key_of(layer: Layer) -> LayerKey:
    return layer.kind, next(iter(layer.shapes.values()))


def missing_from(layers: Layers, guide: Description) -> Counter[LayerKey]:
    """The guide's layers that have no counterpart."""
    return Counter(map(key_of, guide.layers)) - Counter(map(key_of, layers.described.values()))


def surplus(layers: Layers, guide: Description) -> Counter[LayerKey]:
    """The port's layers that have no counterpart."""
    return Counter(map(key_of, layers.described.values())) - Counter(map(key_of, guide.layers))
