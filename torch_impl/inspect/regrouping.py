"""Regroups a PyTorch model's weights into the Keras model's layers, where they differ.

A fused qkv `Linear` becomes three dense layers, attention that is written out becomes one layer,
and the reverse. Only names and views change. A wrong grouping fails the forward pass, as a wrong
pairing does.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from torch_impl.inspect.catalog import Part
from torch_impl.inspect.choices import EXCHANGED, Choices
from torch_impl.inspect.layout_tracking import Attention, Piece
from torch_impl.inspect.traced_layers import LayerKey, Layers, key_of, missing_from, surplus
from torch_impl.inspect.weights import JoinedWeight, Weight
from twinrun.shared.model.description import Description, Flow

_PROJECTIONS = ("query", "key", "value")


def merge_tied(layers: Layers, guide: Description | None) -> None:
    """Makes one layer of modules that share a weight, unless the guide has a layer for each."""
    owners: dict[object, str] = {}
    for name, part in list(layers.parts.items()):
        tensor = next(iter(part.weights.values())).tensors[0]
        owner = owners.setdefault(tensor, name)
        layer = layers.described[name]
        if owner == name:
            continue
        if guide and (guide.naming < 2 or not surplus(layers, guide)[key_of(layer)]):
            layers.described[name] = replace(layer, tied_to=owner)
            continue
        same_kind = layers.parts[owner].kind == part.kind
        layers.described[owner] = replace(layers.described[owner], shared=True)
        layers.remove(name, Flow((owner,)) if same_kind else layer.input)


def drop_dead(layers: Layers, guide: Description, live: set[str]) -> set[Tensor]:
    """Leaves out layers that feed no output, as a functional model does. Returns their weights."""
    dropped = set()
    for name, layer in list(layers.described.items()):
        if name not in live and surplus(layers, guide)[key_of(layer)]:
            dropped |= {t for weight in layers.parts[name].weights.values() for t in weight.tensors}
            layers.remove(name, layer.input)
    return dropped


def regroup(
    layers: Layers,
    guide: Description,
    pieces: dict[str, Piece],
    attentions: list[Attention],
    choices: Choices,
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
            if surplus(layers, guide)[key_of(layers.described[name])]:
                _split_attention(layers, name)
    _join_parallel(layers, guide, roles)
    _swap_pointwise(layers, guide)
    _join_conv_lstms(layers, guide, choices)


def _split(
    layers: Layers, guide: Description, name: str, pieces: dict[str, Piece], for_attention: bool
) -> bool:
    """Splits a dense layer whose output is used in pieces, if that brings it nearer the guide."""
    if name not in layers.described:
        return False
    layer = layers.described[name]
    inputs, outputs = layer.shapes["kernel"]
    widths = [piece.blocks * piece.width for piece in pieces.values()]
    wanted = Counter[LayerKey](("dense", (inputs, width)) for width in widths) <= missing_from(
        layers, guide
    )
    if sum(widths) != outputs or not (
        for_attention or (wanted and surplus(layers, guide)[key_of(layer)])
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
    is a dense layer over patches. One that spans a whole embedding is a 1D convolution."""
    for name, layer in list(layers.described.items()):
        if layer.kind not in ("dense", "conv") or not surplus(layers, guide)[key_of(layer)]:
            continue
        *window, inputs, outputs = layer.shapes["kernel"]
        if layer.kind == "dense":
            wanted = [("conv", (*[1] * rank, inputs, outputs)) for rank in (1, 2, 3)]
        else:
            tiles = layer.settings["strides"] == window
            wanted = [("dense", (math.prod(window) * inputs, outputs))] * tiles
            wanted += [("conv", (*window, outputs))] * (inputs == 1 and len(window) == 2)
        for kind, shape in [key for key in wanted if missing_from(layers, guide)[key]][:1]:
            weights = layers.parts[name].weights
            part = Part(kind, weights | {"kernel": weights["kernel"].reshaped(shape)})
            layers.exchange([name], {name: (part, layer.input)})


def _join_conv_lstms(layers: Layers, guide: Description, choices: Choices) -> None:
    """A ConvLSTM's cell has one convolution on its input and state together, or one on each."""

    def spare(shape: tuple[int, ...]) -> list[str]:
        names = [
            name for name, layer in layers.described.items() if key_of(layer) == ("conv", shape)
        ]
        repeated = [name for name in names if layers.described[name].shared]
        return (repeated or names) if surplus(layers, guide)["conv", shape] else []

    for wanted in (layer for layer in guide.layers if layer.kind == "conv_lstm"):
        *window, inputs, gates = wanted.shapes["kernel"]
        if old := spare((*window, inputs + gates // 4, gates))[:1]:
            key = f"input and state of {old[0]}"
            choices.offer([key], [EXCHANGED], topic="input and state")
            rows = [slice(inputs), slice(inputs, None)]
            if key in choices.taken:
                rows = [slice(-inputs, None), slice(-inputs)]
            kernels = [layers.parts[old[0]].weights["kernel"].rows(each) for each in rows]
        else:
            old = spare(wanted.shapes["kernel"])[:1]
            old += [name for name in spare(wanted.shapes["recurrent_kernel"]) if name not in old][
                :1
            ]
            if len(old) < 2:
                continue
            kernels = [layers.parts[name].weights["kernel"] for name in old]
        weights = dict(zip(("kernel", "recurrent_kernel"), kernels, strict=True))
        settings = {"backwards": wanted.settings["backwards"]}
        if biases := [bias for name in old if (bias := layers.parts[name].weights.get("bias"))]:
            weights["bias"] = replace(biases[0], tensors=tuple(b.tensors[0] for b in biases))
            settings["trained biases"] = len(weights["bias"].trained)
        title = " + ".join(old)
        part = Part("conv_lstm", weights, settings)
        layers.exchange(old, {title: (part, layers.described[old[0]].input)})
        layers.redirected |= dict.fromkeys(set(old) - {title}, Flow((title,)))
        layers.move_hooks(old)
