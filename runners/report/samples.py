"""The first samples of two scripts, for a report to show side by side."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from matplotlib import image

from twinrun.shared.parity.scripts.pools import Pool
from twinrun.shared.parity.sides import Pair
from twinrun.shared.script.log import of_part
from twinrun.shared.script.matching import lookalikes

_COUNT = 8
_VALUES = 6
_MIN_SIDE = 8
_MAX_SIDE = 128


@dataclass(frozen=True)
class Shown:
    """A sample's first input, as a PNG in base64 or else as some of its values, and its target."""

    picture: str
    values: str
    label: str
    range: str


def first_samples(pools: Pair[Pool]) -> dict[str, list[Shown]]:
    """A row of samples under each title."""
    keras, torch = pools
    rows, alike, _ = lookalikes(torch.inputs, keras.inputs, first=_COUNT)
    chosen = {
        "tf": (keras, np.arange(min(_COUNT, len(keras)))),
        "torch": (torch, rows),
        "most like it in tf": (keras, alike),
    }
    inputs = np.concatenate([pool.inputs[numbers] for pool, numbers in chosen.values()])
    limits = float(np.nanmin(inputs)), float(np.nanmax(inputs))
    return {
        title: [_shown(pool, row, limits) for row in numbers]
        for title, (pool, numbers) in chosen.items()
    }


def _shown(pool: Pool, row: int, limits: tuple[float, float]) -> Shown:
    sample = next(iter(of_part(pool.arrays, "input").values()))[row].astype(np.float64)
    targets = [_listed(each[row]) for each in of_part(pool.arrays, "target").values()]
    return Shown(
        picture=_picture(sample, limits),
        values=_listed(sample),
        label="; ".join(targets),
        range=f"{sample.min():.4g} to {sample.max():.4g}",
    )


def _listed(values: np.ndarray) -> str:
    flat = np.ravel(values).astype(np.float64)
    return ", ".join(f"{each:.4g}" for each in flat[:_VALUES]) + ", …" * (len(flat) > _VALUES)


def _picture(sample: np.ndarray, limits: tuple[float, float]) -> str:
    pixels = sample[..., None] if sample.ndim == 2 else sample
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or min(pixels.shape[:2]) < _MIN_SIDE:
        return ""
    stride = max(pixels.shape[:2]) // _MAX_SIDE + 1
    shades = (pixels[::stride, ::stride] - limits[0]) / (np.ptp(limits) or 1)
    file = io.BytesIO()
    image.imsave(
        file,
        np.broadcast_to(np.nan_to_num(shades).clip(0, 1), (*shades.shape[:2], 3)).copy(),
        format="png",
    )
    return base64.b64encode(file.getvalue()).decode()
