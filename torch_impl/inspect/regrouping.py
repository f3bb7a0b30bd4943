"""Regroups a PyTorch model's weights into the Keras model's layers, where they differ.

A fused qkv `Linear` becomes three dense layers, attention that is written out becomes one layer,
and the reverse. Only names and views change. A wrong grouping fails the forward pass, as a wrong
pairing does.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import nn

from torch_impl.inspect.catalog import Part
from torch_impl.inspect.layout import Permutation
from torch_impl.inspect.layout_tracking import Attention, Piece
from torch_impl.inspect.weights import JoinedWeight, Weight
from twinrun.shared.model.description import STATISTICS, Description, Flow, Layer

_PROJECTIONS = ("query", "key", "value")
_Key = tuple[str, tuple[int, ...]]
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
            shapes={role: weight.read().shape for role, weight in part.weights.items()},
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
        return Flow(merged.sources, merged.operations + flow.operations)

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

    def move_hooks(self, old: Iterable[str], **ends: tuple[str, str]) -> None:
        """Drops the old layers' hook points, but for an `input` or `output` given as (from, to)."""
        dropped = set(old)
        for points in (points for calls in self.hook_points.values() for points in calls):
            for end, point in list(points.items()):
                if end in ends and point.layer == ends[end][0]:
                    points[end] = HookPoint(ends[end][1], point.order)
                elif point.layer in dropped:
                    del points[end]


def _key(layer: Layer) -> _Key:
    return layer.kind, next(iter(layer.shapes.values()))


def missing_from(layers: Layers, guide: Description) -> Counter[_Key]:
    """The guide's layers that have no counterpart."""
    return Counter(map(_key, guide.layers)) - Counter(map(_key, layers.described.values()))


def _surplus(layers: Layers, guide: Description) -> Counter[_Key]:
    return Counter(map(_key, layers.described.values())) - Counter(map(_key, guide.layers))


def merge_tied(layers: Layers, guide: Description | None) -> None:
    """Makes one layer of modules that share a weight, unless the guide has a layer for each."""
    owners: dict[object, str] = {}
    for name, part in list(layers.parts.items()):
        tensor = next(iter(part.weights.values())).tensors[0]
        owner = owners.setdefault(tensor, name)
        layer = layers.described[name]
        if owner == name:
            continue
        if guide and (guide.naming < 2 or not _surplus(layers, guide)[_key(layer)]):
            layers.described[name] = replace(layer, tied_to=owner)
            continue
        same_kind = layers.parts[owner].kind == part.kind
        layers.redirected[name] = Flow((owner,)) if same_kind else layer.input
        layers.described[owner] = replace(layers.described[owner], shared=True)
        layers.exchange([name], {})
        layers.move_hooks([name])


def embedding_like(layers: Layers, guide: Description) -> list[str]:
    """The loose parameters that the guide has as embeddings, as positions often are."""
    wanted = missing_from(layers, guide)
    loose = [(name, layer) for name, layer in layers.described.items() if layer.kind == "weight"]
    return [name for name, layer in loose if wanted["embedding", layer.shapes["value"]]]


def regroup(
    layers: Layers, guide: Description, pieces: dict[str, Piece], attentions: list[Attention]
) -> None:
    """Changes `layers` towards the guide's. `pieces` are sources of their flows until then."""
    counts = [
        sum(x.kind == "attention" for x in each)
        for each in (layers.described.values(), guide.layers)
    ]
    joins = counts[0] < counts[1]
    roles = {source: role for each in attentions for role, source in enumerate(each.projections)}
    by_layer = defaultdict(list)
    for name in sorted(pieces, key=lambda name: (roles.get(name, 0), pieces[name].start)):
        by_layer[pieces[name].layer].append(name)
    for layer, names in by_layer.items():
        if not _split(
            layers, guide, layer, {n: pieces[n] for n in names}, joins and names[0] in roles
        ):
            layers.redirected |= dict.fromkeys(names, Flow((layer,)))
    if joins:
        _join_attention(layers, attentions)
    elif counts[0] > counts[1]:
        for name in [name for name, part in layers.parts.items() if part.kind == "attention"]:
            if _surplus(layers, guide)[_key(layers.described[name])]:
                _split_attention(layers, name)
    _join_parallel(layers, guide, roles)
    _swap_pointwise(layers, guide)
    _loosen(layers, guide)


def _split(
    layers: Layers, guide: Description, name: str, pieces: dict[str, Piece], for_attention: bool
) -> bool:
    """Splits a dense layer whose output is used in pieces, if that brings it nearer the guide."""
    if name not in layers.described:
        return False
    layer = layers.described[name]
    inputs, outputs = layer.shapes["kernel"]
    widths = [piece.blocks * piece.width for piece in pieces.values()]
    wanted = Counter[_Key](("dense", (inputs, width)) for width in widths) <= missing_from(
        layers, guide
    )
    if sum(widths) != outputs or not (
        for_attention or (wanted and _surplus(layers, guide)[_key(layer)])
    ):
        return False
    weights = layers.parts[name].weights
    parts = {
        each: Part("dense", {r: w.columns(p.blocks, p.start, p.width) for r, w in weights.items()})
        for each, p in pieces.items()
    }
    layers.exchange([name], {each: (part, layer.input) for each, part in parts.items()})
    layers.redirected[name] = Flow(tuple(pieces))
    layers.move_hooks([name], input=(name, next(iter(pieces))))
    return True


def _joined(parts: Sequence[Part]) -> dict[str, Weight]:
    roles = [role for role in parts[0].weights if all(role in part.weights for part in parts)]
    return {role: JoinedWeight.of([part.weights[role] for part in parts]) for role in roles}


def _join_attention(layers: Layers, attentions: list[Attention]) -> None:
    """Makes an attention layer of each output projection and the heads that feed it."""
    for name, last in list(layers.described.items()):
        sources = set(layers.resolved(last.input).sources)
        heads = [each for each in dict.fromkeys(attentions) if sources.issuperset(each.projections)]
        old = [source for each in heads for source in each.projections]
        kinds = {layers.parts[each].kind if each in layers.parts else "" for each in (*old, name)}
        if not heads or set(old) != sources or len(old) != len(sources) or kinds != {"dense"}:
            continue
        weights: dict[str, Weight] = {}
        for index, projection in enumerate(_PROJECTIONS):
            joined = _joined([layers.parts[each.projections[index]] for each in heads])
            weights |= {f"{projection}_{role}": weight for role, weight in joined.items()}
        weights |= {f"output_{role}": weight for role, weight in layers.parts[name].weights.items()}
        part = Part("attention", weights, {"heads": sum(each.heads for each in heads)})
        flow = Flow.merge(list(dict.fromkeys(layers.described[each].input for each in old)))
        title = f"{old[0].partition('[')[0]} + {name}"
        layers.exchange([*old, name], {title: (part, flow)})
        layers.redirected |= dict.fromkeys([*old, name], Flow((title,)))
        layers.move_hooks([*old, name], input=(old[0], title), output=(name, title))


def _split_attention(layers: Layers, name: str) -> None:
    weights = layers.parts[name].weights
    flows = dict(zip(_PROJECTIONS, layers.attention_inputs[name], strict=True))
    flows["output"] = Flow(tuple(f"{name}.{each}" for each in _PROJECTIONS), ("softmax",))
    new = {}
    for projection, flow in flows.items():
        roles = {role: f"{projection}_{role}" for role in ("kernel", "bias")}
        part = Part("dense", {role: weights[old] for role, old in roles.items() if old in weights})
        new[f"{name}.{projection}"] = part, flow
    layers.exchange([name], new)
    layers.redirected[name] = Flow((f"{name}.output",))
    layers.move_hooks([name], input=(name, f"{name}.query"), output=(name, f"{name}.output"))


def _join_parallel(layers: Layers, guide: Description, roles: dict[str, int]) -> None:
    """Joins dense layers that have one input, where the guide has one layer as wide as them all."""
    groups = defaultdict(list)
    for name, layer in layers.described.items():
        if layer.kind == "dense":
            groups[layers.resolved(layer.input), layer.shapes["kernel"][0]].append(name)
    for (flow, inputs), names in groups.items():
        # Cross-attention has its query apart, and its key and value together.
        names.sort(key=lambda name: roles.get(name, 0))
        width = sum(layers.described[name].shapes["kernel"][1] for name in names)
        if len(names) > 1 and missing_from(layers, guide)["dense", (inputs, width)]:
            title = " + ".join(names)
            part = Part("dense", _joined([layers.parts[name] for name in names]))
            layers.exchange(names, {title: (part, flow)})
            layers.redirected |= dict.fromkeys(names, Flow((title,)))
            layers.move_hooks(names, input=(names[0], title))


def _swap_pointwise(layers: Layers, guide: Description) -> None:
    """A convolution of size 1 is a dense layer over the channels, and one whose stride is its size
    is a dense layer over patches."""
    for name, layer in list(layers.described.items()):
        if layer.kind not in ("dense", "conv") or not _surplus(layers, guide)[_key(layer)]:
            continue
        *window, inputs, outputs = layer.shapes["kernel"]
        if layer.kind == "dense":
            wanted = [("conv", (*[1] * rank, inputs, outputs)) for rank in (1, 2, 3)]
        else:
            tiles = layer.settings["strides"] == window
            wanted = [("dense", (math.prod(window) * inputs, outputs))] * tiles
        for kind, shape in [key for key in wanted if missing_from(layers, guide)[key]][:1]:
            weights = layers.parts[name].weights
            part = Part(kind, weights | {"kernel": weights["kernel"].reshaped(shape)})
            layers.exchange([name], {name: (part, layer.input)})


def _loosen(layers: Layers, guide: Description) -> None:
    """A custom Keras layer holds as loose weights what a port holds in a `Linear` or a table."""
    for name, layer in list(layers.described.items()):
        if layer.kind not in ("dense", "embedding") or not _surplus(layers, guide)[_key(layer)]:
            continue
        missing = missing_from(layers, guide)
        loose = {}
        for role, weight in layers.parts[name].weights.items():
            shape = tuple(length for length in layer.shapes[role] if length != 1)
            if role == "embeddings" and not missing["weight", shape]:  # As a codebook may be.
                weight = Weight(weight.tensors, torch.t)
            elif shape != layer.shapes[role]:
                weight = Weight(weight.tensors, torch.squeeze)
            loose[f"{name}.{role}"] = Part("weight", {"value": weight}), Flow()
        shapes = (("weight", part.weights["value"].read().shape) for part, _ in loose.values())
        if Counter[_Key](shapes) <= missing:
            layers.exchange([name], loose)
            for each in loose:
                placed = replace(layers.described[each], applied_to=layer.input.sources)
                layers.described[each] = placed
            layers.redirected[name] = layer.input
            layers.move_hooks([name])
