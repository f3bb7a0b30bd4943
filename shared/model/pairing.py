"""Checking that two models have the same layers with the same weight shapes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description, Layer, with_neutral_names

_MAP_ADVICE = "Pair layers by hand with model.pairs.KERAS_NAME=PYTORCH_NAME."
_NAMES_SHOWN = 3
_ROWS_AROUND = 3
_LISTED_SETTINGS = ("strides", "dilation", "groups", "heads", "epsilon", "momentum", "variance")


class Sharing(NamedTuple):
    """Weights that serve two places in one model, where the other has a layer for each."""

    side: str
    layers: list[str]
    """Their own names in `side`."""


def sharing_difference(models: dict[str, Description]) -> Sharing | None:
    """`models` is by framework."""
    for (side, model), (_, other) in itertools.permutations(models.items(), 2):
        for layer in (layer for layer in model.layers if layer.tied_to):
            if not (partner := other.layer(layer.name)) or not partner.tied_to:
                return Sharing(side, [layer.tied_to, layer.own_name])
        own, others = (Counter(map(_sizes, each.layers)) for each in (model, other))
        shared = [layer for layer in model.layers if layer.shared and _sizes(layer) in others - own]
        if shared and not own - others and set(others - own) == set(map(_sizes, shared)):
            return Sharing(side, [layer.own_name for layer in shared])
    return None


def _sizes(layer: Layer) -> tuple[int, ...]:
    """The axes of its first weight in any order, since a tied table is used transposed."""
    return tuple(sorted(next(iter(layer.shapes.values()))))


def require_paired(models: dict[str, Description]) -> None:
    """Raises if a layer has no match. `models` is by framework, the reference first."""
    (reference_name, first), *others = models.items()
    name, other = others[0] if others else (reference_name, first)
    if not (_unpaired(first, other) or _unpaired(other, first)):
        return
    bare = {side: _without_biases(model) for side, model in models.items()}
    advice = _advice(first, other)
    if not (_unpaired(*bare.values()) or _unpaired(*reversed(bare.values()))):
        differences = "\n".join(f"  {line}" for line in _declared_differences(models, bare))
        raise InputError(
            "Some layers have no partner with the same weights. The models differ in:\n"
            f"{differences}\n" + advice
        )
    # One layer too many shifts the names of all that follow, which are not to blame.
    unpaired = {reference_name: _without_like(first, other), name: _without_like(other, first)}
    if not any(unpaired.values()):
        unpaired = {reference_name: _unpaired(first, other), name: _unpaired(other, first)}
    lists = [f"{_listed(names)} in {side}" for side, names in unpaired.items() if names]
    raise InputError(
        f"These layers have no partner with the same weights: {'; '.join(lists)}.\n\n"
        f"{table(models)}\n\n{advice}"
    )


def ambiguity_note(models: dict[str, Description]) -> str | None:
    """A note for a failed check on the layers that may have been paired the wrong way round."""
    first = next(iter(models.values()))
    if not (tied := [layer.name for layer in first.layers if layer.interchangeable]):
        return None
    return (
        f"{_listed(tied)} have the same shapes and place, so they may be paired wrongly. "
        f"If so: {_MAP_ADVICE}\n\n{table(models, tied[0])}"
    )


def table(models: dict[str, Description], around: str | None = None) -> str:
    """The layers near `around`, or else near the first place where the two models part."""
    first, second = models.values()
    names = list(dict.fromkeys(layer.name for model in (first, second) for layer in model.layers))
    pairs = [(first.layer(name), second.layer(name)) for name in names]
    middle = names.index(around) if around else [_matches(*pair) for pair in pairs].index(False)
    shown = range(len(names))[max(middle - _ROWS_AROUND, 0) : middle + _ROWS_AROUND + 1]
    rows = [("", "layer", *models)]
    rows += [("" if _matches(*pairs[i]) else "!", names[i], *map(_cell, pairs[i])) for i in shown]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)) for row in rows]
    if len(shown) < len(names):
        lines.append(f"(layers {shown.start + 1} to {shown.stop} of {len(names)})")
    return "\n".join(line.rstrip() for line in lines)


def _without_biases(model: Description) -> Description:
    """Named anew, as biases count in the order of parallel layers. Own names are the old ones."""
    layers = [
        replace(
            layer,
            own_name=layer.name,
            shapes={r: s for r, s in layer.shapes.items() if not _is_bias(r)},
        )
        for layer in model.layers
    ]
    return with_neutral_names(replace(model, layers=layers, dropouts=[], fused_dropout={}), {})


def _is_bias(role: str) -> bool:
    return role.endswith("bias") or role == "beta"


def _declared_differences(
    models: dict[str, Description], bare: dict[str, Description]
) -> Iterator[str]:
    """A line for each way in which paired layers differ, with the layers that share it."""
    found = defaultdict(list)
    for name in (layer.name for layer in next(iter(bare.values())).layers):
        old_names = {side: layer.own_name for side in bare if (layer := bare[side].layer(name))}
        a, b = (layer for side in bare if (layer := models[side].layer(old_names[side])))
        values = {role: (a.shapes.get(role), b.shapes.get(role)) for role in a.shapes | b.shapes}
        values |= {
            n: (a.settings[n], b.settings[n])
            for n in _LISTED_SETTINGS
            if n in a.settings and n in b.settings
        }
        for what, pair in values.items():
            shown = [_shown(each, None in pair) for each in pair]
            if shown[0] != shown[1]:
                sides = " and ".join(
                    f"{value} in {side}" for value, side in zip(shown, models, strict=True)
                )
                found[f"{a.kind} {what}: {sides}"].append(f"{a.own_name} / {b.own_name}")
    for difference, layers in found.items():
        yield f"{difference}\n      {_listed(layers)}"


def _shown(value: object, one_sided: bool) -> str:
    if one_sided:
        return "absent" if value is None else "present"
    if isinstance(value, list | tuple):
        return "x".join(map(str, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {rest} more" if rest > 1 else ", ".join(names)


def _without_like(model: Description, other: Description) -> list[str]:
    """The layers of whose kind and shapes the other model has fewer."""
    own, others = (Counter(repr(x.signature) for x in each.layers) for each in (model, other))
    return [layer.own_name for layer in model.layers if repr(layer.signature) in own - others]


def _unpaired(model: Description, other: Description) -> list[str]:
    return [each.own_name for each in model.layers if not _matches(each, other.layer(each.name))]


def _matches(layer: Layer | None, other: Layer | None) -> bool:
    return bool(layer and other and (layer.kind, layer.shapes) == (other.kind, other.shapes))


def _cell(layer: Layer | None) -> str:
    if layer is None:
        return "-"
    shapes = (f"{role} {'x'.join(map(str, shape)) or 1}" for role, shape in layer.shapes.items())
    return f"{layer.own_name}: {', '.join(shapes)}"


def _advice(first: Description, second: Description) -> str:
    for one, other in zip(first.layers, second.layers, strict=False):
        ranks = {len(layer.shapes.get("bias", ())) for layer in (one, other)}
        if one.kind == other.kind == "gru" and ranks == {1, 2}:
            return "PyTorch has no GRU like Keras's with reset_after=False."
    advice = "Give both models the same layers, biases included."
    shapes = [sorted(repr(layer.signature) for layer in each.layers) for each in (first, second)]
    return f"{advice} {_MAP_ADVICE}" if shapes[0] == shapes[1] else advice
