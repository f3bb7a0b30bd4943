"""What a comparison from the same state cannot see. It is looked at apart, and only warned of."""

from typing import Any

from shared.config.schema import Config
from shared.initializers import initializer_warnings
from shared.parity.sides import Sides


def warnings(
    sides: Sides,
    config: Config,
    reference: dict[str, Any],
    spreads: dict[str, Any],
    tf32: dict[str, bool],
) -> list[str]:
    found = []
    if config.model.init != "keras":
        found += initializer_warnings(
            {sides.their_name: reference["spreads"], sides.our_name: spreads}
        )
    if apart := [use for use, enabled in tf32.items() if enabled != reference["tf32"][use]]:
        states = ("on" if side[apart[0]] else "off" for side in (reference["tf32"], tf32))
        found.append(f"On a GPU, TF32 for {' and '.join(apart)} would be {sides.both(*states)}.")
    for name, model in ((sides.their_name, sides.theirs), (sides.our_name, sides.ours)):
        if model.unused:
            found.append(f"The {name} model never uses {', '.join(model.unused)}.")
        if model.fused_dropout:
            rates = ", ".join(f"{layer} at {rate:g}" for layer, rate in model.fused_dropout.items())
            both = sides.theirs.fused_dropout and sides.ours.fused_dropout
            found.append(
                f"Dropout in recurrent or attention layers was switched off in {name} ({rates}), "
                "since it cannot take shared masks."
                + ("" if both else " The other side has none, so it will train otherwise.")
            )
    return found
