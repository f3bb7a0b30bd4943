"""Checking that two models have the same layers with the same weight shapes."""

from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description, Layer

_MAP_ADVICE = "Pair layers by hand with model.pairs.KERAS_NAME=PYTORCH_NAME."


def require_paired(models: dict[str, Description]) -> None:
    """Raises if a layer has no match. `models` is by framework, the reference first."""
    (reference_name, first), *others = models.items()
    for name, other in others:
        unpaired = {reference_name: _unpaired(first, other), name: _unpaired(other, first)}
        if any(unpaired.values()):
            lists = [f"{', '.join(names)} in {side}" for side, names in unpaired.items() if names]
            raise InputError(
                f"These layers have no partner with the same weights: {'; '.join(lists)}.\n\n"
                f"{table({reference_name: first, name: other})}\n\n{_advice(first, other)}"
            )


def ambiguity_note(models: dict[str, Description]) -> str | None:
    """A note for a failed check on the layers that may have been paired the wrong way round."""
    first = next(iter(models.values()))
    if not (tied := [layer.name for layer in first.layers if layer.interchangeable]):
        return None
    return (
        f"{', '.join(tied)} have the same shapes and place, so they were paired in the order of "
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
    return f"Give both models the same layers, biases included. {_MAP_ADVICE}"
