"""Holds two descriptions against each other: every weight must have its partner."""

from itertools import zip_longest

from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description, Layer

_MAP_ADVICE = "Pair layers by hand with model.pairs.KERAS_NAME=PYTORCH_NAME."


def require_paired(models: dict[str, Description]) -> None:
    """`models` is by framework, the reference first."""
    (first_name, first), *others = models.items()
    for name, other in others:
        unpaired = {
            first_name: [x for x in first.layers if not _matches(x, other.layer(x.name))],
            name: [x for x in other.layers if not _matches(x, first.layer(x.name))],
        }
        if any(unpaired.values()):
            lists = [
                f"{', '.join(layer.own_name for layer in layers)} in {side}"
                for side, layers in unpaired.items()
                if layers
            ]
            raise InputError(
                f"These layers have no partner with the same weights: {'; '.join(lists)}.\n\n"
                f"{table({first_name: first, name: other})}\n\n{_advice(first, other)}"
            )


def ambiguity_note(models: dict[str, Description]) -> str | None:
    """For a check that failed: the layers that may simply have been paired the wrong way round."""
    first = next(iter(models.values()))
    if not (twins := [layer.name for layer in first.layers if layer.interchangeable]):
        return None
    return (
        f"{', '.join(twins)} have the same shapes and place, so they were paired in the order of "
        f"the code. If that is wrong: {_MAP_ADVICE}\n\n{table(models)}"
    )


def table(models: dict[str, Description]) -> str:
    first, second = models.values()
    names = dict.fromkeys(layer.name for model in (first, second) for layer in model.layers)
    rows = [("", "layer", *models)]
    for name in names:
        pair = first.layer(name), second.layer(name)
        rows.append(("" if _matches(*pair) else "!", name, *map(_cell, pair)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _matches(layer: Layer | None, other: Layer | None) -> bool:
    return bool(layer and other and (layer.kind, layer.shapes) == (other.kind, other.shapes))


def _cell(layer: Layer | None) -> str:
    if layer is None:
        return "-"
    shapes = (f"{role} {'x'.join(map(str, shape)) or 1}" for role, shape in layer.shapes.items())
    return f"{layer.own_name}: {', '.join(shapes)}"


def _advice(first: Description, second: Description) -> str:
    for one, other in zip_longest(first.layers, second.layers):
        if one and other and one.kind == other.kind == "gru":
            biases = one.shapes.get("bias", ()), other.shapes.get("bias", ())
            if all(biases) and len(biases[0]) != len(biases[1]):
                return "PyTorch has no GRU like Keras's with reset_after=False."
    return f"Give both models the same layers, biases included. {_MAP_ADVICE}"
