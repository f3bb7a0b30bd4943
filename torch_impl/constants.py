"""A port's copies of the constants in Keras's `Normalization` layers."""

import numpy as np
import torch
from torch import Tensor

from twinrun.shared.conversion.state import sources_of
from twinrun.shared.parity.tolerances import LOOSE_RTOL, Rounding


def unround(buffers: dict[str, Tensor], constants: dict[str, list[float]]) -> list[str]:
    """Gives each buffer the constant that it equals but for float32 rounding. Returns any note.

    Subtracting a large mean would turn its rounding into a difference that a check must fail.
    """
    sources = list(sources_of({name: np.array(values) for name, values in constants.items()}))
    deviations = {each.layer: each.value for each in sources if each.role == "std"}
    relative = Rounding.of("float64").tolerance(0, 1)
    changed = []
    for name, buffer in buffers.items():
        value = buffer.detach().cpu().numpy().ravel()
        for source in (each for each in sources if each.value.size == value.size):
            allowed = relative * abs(source.value)
            if source.role == "mean":  # Its rounding must also be small beside the deviation.
                deviation = deviations[source.layer]
                allowed = np.minimum(allowed + relative * deviation, LOOSE_RTOL * deviation)
            apart = abs(value - source.value)
            if buffer.is_floating_point() and apart.any() and (apart <= allowed).all():
                buffer.detach().copy_(torch.tensor(source.value).view_as(buffer))
                changed.append(name)
                break
    note = (
        f"The port's {', '.join(changed)} and Keras's Normalization differ by float32 rounding "
        "alone, so Keras's values were used on both sides."
    )
    return [note] if changed else []
