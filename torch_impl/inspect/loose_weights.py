"""Pairs the weights that one side holds in a known layer and the other as bare tensors."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from torch_impl.inspect.catalog import Part, window_first
from torch_impl.inspect.choices import Choices
from torch_impl.inspect.traced_layers import Layers, key_of, missing_from, surplus
from torch_impl.inspect.weights import Weight
from twinrun.shared.model.description import Description, Flow

Shape = tuple[int, ...]


def embedding_like(layers: Layers, guide: Description) -> list[str]:
    """The loose parameters that the guide has as embeddings, as positions often are."""
    wanted = missing_from(layers, guide)
    return [name for name, shape in _loose(layers).items() if wanted["embedding", shape]]


def loosen(layers: Layers, guide: Description) -> None:
    """A custom Keras layer holds as loose weights what a port holds in PyTorch's own layers."""
    for name, layer in list(layers.described.items()):
        if layer.kind == "weight" or not surplus(layers, guide)[key_of(layer)]:
            continue
        wanted = _sizes(x.shapes["value"] for x in guide.layers if x.kind == "weight")
        if not _sizes(layer.shapes.values()) <= wanted - _sizes(_loose(layers).values()):
            continue
        loose = {
            f"{name}.{role}": (Part("weight", {"value": _squeezed(weight)}), Flow())
            for role, weight in layers.parts[name].weights.items()
        }
        layers.exchange([name], loose)
        for each in loose:
            layers.described[each] = replace(layers.described[each], applied_to=layer.input.sources)
        layers.redirected[name] = layer.input
        layers.move_hooks([name])


def refit(layers: Layers, guide: Description, choices: Choices) -> None:
    """Gives each loose weight the shape of one of the guide's, by moving or regrouping its axes."""
    for name, shape in _loose(layers).items():
        wanted = [shape]
        if surplus(layers, guide)["weight", shape]:
            missing = (each for kind, each in missing_from(layers, guide) if kind == "weight")
            wanted = [each for each in missing if math.prod(each) == math.prod(shape)]
            wanted.sort(key=lambda each: sorted(each) != sorted(shape))
        if wanted:
            part = layers.parts[name]
            value = _fitted(name, part.weights["value"], wanted[0], choices)
            layers.parts[name] = replace(part, weights={"value": value})
            layers.described[name] = replace(layers.described[name], shapes={"value": wanted[0]})


def as_layers(
    layers: Layers, guide: Description, first_used: list[str], choices: Choices
) -> dict[str, Part]:
    """The guide's layers that the port computes from bare parameters, by the first one's name."""
    shapes = _loose(layers)
    spare = [n for n in first_used if n in shapes and surplus(layers, guide)["weight", shapes[n]]]
    missing = missing_from(layers, guide)
    found = {}
    for layer in (x for x in guide.layers if x.kind in ("dense", "conv", "layer_norm")):
        names: list[str] = []
        for shape in layer.shapes.values():
            later = spare[spare.index(names[-1]) + 1 :] if names else spare
            names += [n for n in later if math.prod(shapes[n]) == math.prod(shape)][:1]
        if not missing[key_of(layer)] or len(names) < len(layer.shapes):
            continue
        missing[key_of(layer)] -= 1
        spare = [name for name in spare if name not in names]
        weights = {}
        for name, (role, shape) in zip(names, layer.shapes.items(), strict=True):
            weight = layers.parts[name].weights["value"]
            if weight.tensors[0].ndim == len(shape) > 2:
                weights[role] = Weight(weight.tensors, window_first)
            else:
                weights[role] = replace(
                    _fitted(name, weight, _without_ones(shape), choices), shape=shape
                )
        found[names[0]] = Part(layer.kind, weights)
    return found


def _fitted(name: str, weight: Weight, wanted: Shape, choices: Choices) -> Weight:
    """Axes of equal length could be in either order, so that is a choice."""
    shape = weight.read().shape
    if sorted(shape) != sorted(wanted):
        return Weight(weight.tensors, weight.view, shape=wanted)
    every = itertools.permutations(range(len(shape)))
    likeliest, *others = (axes for axes in every if tuple(shape[i] for i in axes) == wanted)
    # Parameters of one name, such as those of repeated blocks, are likely to be used alike.
    choices.offer([f"axes of {name}"], others, topic=name.rpartition(".")[2])
    axes = choices.taken.get(f"axes of {name}", likeliest)
    return weight if list(axes) == sorted(axes) else weight.permuted(axes)


def _squeezed(weight: Weight) -> Weight:
    if 1 not in weight.read().shape:
        return weight
    return Weight(weight.tensors, lambda tensor: torch.squeeze(weight.view(tensor)))


def _without_ones(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _loose(layers: Layers) -> dict[str, Shape]:
    return {name: x.shapes["value"] for name, x in layers.described.items() if x.kind == "weight"}


def _sizes(shapes: Iterable[Shape]) -> Counter[int]:
    return Counter(map(math.prod, shapes))
