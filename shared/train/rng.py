"""Every random choice of a run, as a function of the seed and of what the choice is for."""

import hashlib
import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from twinrun.shared.model.description import STATISTICS, Description, DropoutSite, Tensors

_CHUNK = 2**15
"""So many values stay in the cache while they are made."""
_MASK_LEVELS = 2**16
_MASK_WINDOWS = 2**21


def stream(seed: int, *purpose: object) -> np.random.PCG64:
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return np.random.PCG64(int.from_bytes(digest[:16]))


def uniform(
    bits: np.random.PCG64, shape: tuple[int, ...], limit: float = 1.0, dtype: DTypeLike = np.float64
) -> np.ndarray:
    """Uniform within `limit` of 0. Made from raw bits, which are the same in every NumPy."""
    values = np.empty(math.prod(shape), dtype)
    for start in range(0, len(values), _CHUNK):
        raw = bits.random_raw(min(_CHUNK, len(values) - start))
        values[start : start + _CHUNK] = ((raw >> 11).view(np.int64) * 2.0**-52 - 1) * limit
    return values.reshape(shape)


@lru_cache(maxsize=4)
def sample_order(seed: int, samples: int, data_pass: int) -> np.ndarray:
    return np.argsort(stream(seed, "order", data_pass).random_raw(samples), kind="stable")


@lru_cache(maxsize=256)
def mask_pool(seed: int, site: DropoutSite) -> np.ndarray:
    """Random keep flags for one dropout site, or its noise. A sample gets a slice of them.

    Slicing is cheap, and a GPU can cut the same masks from its copy of the pool. A uniform draw
    reaches the rate just where a mask keeps a value, so stochastic depth can be written either way.
    """
    words = stream(seed, "dropout", site.name).random_raw(
        math.ceil((_MASK_WINDOWS + site.size) / 4)
    )
    levels = ~words.view(np.uint16) if site.mirrored else words.view(np.uint16)
    if site.draws == "mask":
        return levels >= round(site.rate * _MASK_LEVELS)
    values = (np.arange(_MASK_LEVELS) + 0.5) / _MASK_LEVELS
    if site.draws == "normal":
        values = np.vectorize(NormalDist().inv_cdf)(values)
    return values.astype(np.float32)[levels]


def mask_starts(seed: int, step: int, site: str, rows: range) -> np.ndarray:
    """Where in the pool the masks begin, for `rows` of a global batch."""
    bits = stream(seed, "dropout", step, site).advance(rows.start)
    return (bits.random_raw(len(rows)) % _MASK_WINDOWS).astype(np.int64)


def keep_mask(seed: int, step: int, site: DropoutSite, rows: range) -> np.ndarray:
    windows = sliding_window_view(mask_pool(seed, site), site.size)
    return windows[mask_starts(seed, step, site.name, rows)]


def evaluation_noise(seed: int, sites: list[DropoutSite], rows: np.ndarray) -> list[np.ndarray]:
    """The draws for these samples in evaluation mode, whichever batch they are in."""
    every = range(int(rows.max()) + 1)
    return [
        sliding_window_view(mask_pool(seed, site), site.size)[
            mask_starts(seed, 0, site.name, every)[rows]
        ]
        for site in sites
    ]


def varied(seed: int, weights: Tensors) -> Tensors:
    """Moves constant tensors off their value, for a check. A zero bias or a unit scale hides
    faults, and puts black pixels exactly on an activation's kink, where frameworks differ."""
    moved = dict(weights)
    for name, value in weights.items():
        if not np.ptp(value) and not name.endswith(STATISTICS):
            offsets = 0.05 * uniform(stream(seed, "varied", name), value.shape)
            moved[name] = np.asarray(value + offsets, value.dtype)
    return moved


def normal_weights(seed: int, native: Tensors) -> Tensors:
    """Standard normal weights (Box-Muller). BatchNorm's statistics stay as they are."""
    weights = dict(native)
    for name in (name for name in native if not name.endswith(STATISTICS)):
        first, second = uniform(stream(seed, "normal", name), (2, *native[name].shape))
        value = np.sqrt(-2 * np.log((1 - first) / 2)) * np.cos(np.pi * second)
        weights[name] = np.asarray(value, native[name].dtype)
    return weights


def native_seed(seed: int, step: int, rank: int) -> int:
    """A seed for the framework's generator. It is set at each step, so it needs no checkpoint."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{step}/{rank}".encode()).digest()[:4]) >> 2


def initial_weights(seed: int, description: Description, native: Tensors) -> Tensors:
    """Weights from Keras's default initializers, except that recurrent kernels are Glorot too."""
    weights = {}
    for layer in description.layers:
        for role, shape in layer.shapes.items():
            name = f"{layer.name}/{role}"
            bits = stream(seed, "weights", name)
            if role.endswith("kernel"):
                fans = math.prod(shape[:-2]) * (shape[-2] + shape[-1])
                value = uniform(bits, shape, math.sqrt(6 / fans), native[name].dtype)
            elif role == "embeddings" or (role == "value" and np.ptp(native[name]) > 0):
                value = uniform(bits, shape) * 0.05
            elif role == "value":
                value = native[name]  # Keep a constant, such as PReLU's slope of 0.25.
            else:
                value = np.full(shape, float(role in ("gamma", "moving_variance")))
                if layer.kind.endswith("lstm"):
                    value.reshape(4, -1)[1] = 1  # The forget gate starts open.
            weights[name] = value.astype(native[name].dtype, copy=False)
    return weights
