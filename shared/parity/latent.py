"""Differences that the two sides declare, and that a few steps may be too few to show."""

from collections.abc import Iterator
from typing import Any

from shared.description import Flow
from shared.parity.measures import Cause
from shared.parity.sides import Sides, same_constant


def certain(sides: Sides) -> Iterator[tuple[str, Cause]]:
    """Those that are sure to matter in a long run, each with its layer."""
    for place, theirs, ours in _flows(sides):
        their_relus, our_relus = _relus(theirs), _relus(ours)
        if their_relus and our_relus and max(their_relus) != max(our_relus):
            both = sides.both(max(their_relus), max(our_relus))
            fix = "Cap the ReLU on both sides or on neither."
            yield place, Cause("activation", f"the activation before {place} is {both}", fix)
    for layer in sides.theirs.layers:
        rates = [model.fused_dropout.get(layer.name, 0.0) for model in (sides.theirs, sides.ours)]
        if not same_constant(*rates) and not (0.0 in rates and _has_no_match(sides, layer.name)):
            words = f"the rate of dropout in or before {layer.name} is {sides.both(*rates)}"
            yield layer.name, Cause("dropout_rate", words, "Use the same rate.")


def uncheckable(sides: Sides, optimizer: dict[str, dict[str, Any]]) -> Iterator[Cause]:
    """What acts only now and then, and has no counterpart that could be read on the other side.
    `optimizer` is the settings of both sides' optimizers."""
    models = ((sides.their_name, sides.theirs), (sides.our_name, sides.ours))
    for name, model in models:
        if layers := [layer.name for layer in model.layers if layer.constrained]:
            words = f"{name} constrains the weights of {', '.join(layers)}"
            yield Cause("weight_constraint", words)
    if any(settings.get("use_ema") for settings in optimizer.values()):
        yield Cause("weight_averaging", "the Keras optimizer averages the weights (use_ema)")


def _has_no_match(sides: Sides, name: str) -> bool:
    """Keras's recurrent layers keep one mask for a whole sequence. PyTorch's cannot."""
    return any(sides.setting(name, "own dropout"))


def _flows(sides: Sides) -> Iterator[tuple[str, Flow, Flow]]:
    for layer in sides.theirs.layers:
        if partner := sides.ours.layer(layer.name):
            yield layer.name, layer.input, partner.input
    yield "model", sides.theirs.output, sides.ours.output


def _relus(flow: Flow) -> list[str]:
    return [operation for operation in flow.operations if operation.startswith("relu")]
