"""Differences that the two sides declare, and that a few steps may be too few to show."""

from collections.abc import Iterator

from twinrun.shared.model.description import Flow
from twinrun.shared.parity import dropout
from twinrun.shared.parity.measures import Cause
from twinrun.shared.parity.sides import Sides


def certain(sides: Sides) -> Iterator[tuple[str, Cause]]:
    """Those that are sure to matter in a long run, each with its layer."""
    for place, theirs, ours in _flows(sides):
        their_relus, our_relus = _relus(theirs), _relus(ours)
        if their_relus and our_relus and max(their_relus) != max(our_relus):
            both = sides.both(max(their_relus), max(our_relus))
            fix = "Cap the ReLU on both sides or on neither."
            yield place, Cause("activation", f"the activation before {place} is {both}", fix)
    yield from dropout.latent_causes(sides)
    if cause := precision_cause(sides):
        yield "model", cause


def precision_cause(sides: Sides) -> Cause | None:
    on_both = "mixed bfloat16" if sides.config.precision == "bfloat16" else None
    theirs, ours = (
        " with ".join(each for each in info.low_precision if each != on_both) or "full"
        for _, info in sides.each()
    )
    fix = "twinrun widens it to compare. Use the same precision on both sides."
    if theirs != ours:
        return Cause("precision", f"the precision is {sides.both(theirs, ours)}", fix)
    # Both frameworks keep a normalization's statistics in float32 by themselves.
    products = [layer.name for layer in sides.theirs.layers if "kernel" in " ".join(layer.shapes)]
    for layer in products if theirs != "full" else ():
        half = [layer in info.half_layers for _, info in sides.each()]
        if half[0] != half[1]:
            both = sides.both(*(theirs if each else "full" for each in half))
            return Cause("precision", f"the precision of {layer} is {both}", fix)
    return None


def _flows(sides: Sides) -> Iterator[tuple[str, Flow, Flow]]:
    for layer in sides.theirs.layers:
        if partner := sides.ours.layer(layer.name):
            yield layer.name, layer.input, partner.input
    yield "model", sides.theirs.output, sides.ours.output


def _relus(flow: Flow) -> list[str]:
    return [operation for operation in flow.operations if operation.startswith("relu")]
