"""Statistics and conversions of arrays, computed a block at a time to bound memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_BLOCK_VALUES = 2**20


def blocks(*arrays: np.ndarray) -> Iterator[np.ndarray]:
    """The arrays a few rows at a time, so that work on them needs little memory."""
    for array in arrays:
        rows = max(1, _BLOCK_VALUES // array[0].size)
        yield from (array[start : start + rows] for start in range(0, len(array), rows))


@dataclass(frozen=True)
class ValueStats:
    """The range and the kind of the numbers in some arrays."""

    low: float
    high: float
    whole: bool
    scaled_bytes: bool
    """Every value is a byte divided by 255."""
    plain_bytes: bool
    """Whole numbers in 0..255. Zeros and ones alone count as `scaled_bytes` instead."""
    binary: bool

    @classmethod
    def of(cls, *arrays: np.ndarray) -> "ValueStats":
        low = min(float(array.min()) for array in arrays)
        high = max(float(array.max()) for array in arrays)
        floats = [array for array in arrays if array.dtype.kind == "f"]
        whole = all((block == np.rint(block)).all() for block in blocks(*floats))
        scaled = low >= 0 and high <= 1 and all(map(_is_scaled_bytes, blocks(*floats)))
        plain = whole and low >= 0 and 1 < high <= 255
        return cls(low, high, whole, scaled, plain, binary=whole and scaled)


def _is_scaled_bytes(block: np.ndarray) -> bool:
    # Wide enough for the rounding of the float type, and for text with six decimals.
    tolerance = 255 * max(1e-6, float(np.finfo(block.dtype).eps) / 2)
    levels = block.astype(np.float64) * 255
    return bool(np.abs(levels - np.rint(levels)).max() <= tolerance)


def unscaled(array: np.ndarray) -> np.ndarray:
    """The bytes that were divided by 255 to give `array`."""
    levels = (np.rint(block.astype(np.float32) * 255) for block in blocks(array))
    return np.concatenate([block.astype(np.uint8) for block in levels])


def narrowest(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The arrays in the smallest lossless dtype, so that equal values have equal hashes."""
    stats = ValueStats.of(*arrays)
    for integer in (np.uint8, np.int32, np.int64) if stats.whole else ():
        if np.iinfo(integer).min <= stats.low and stats.high <= np.iinfo(integer).max:
            return [array.astype(integer, copy=False) for array in arrays]
    with np.errstate(over="ignore"):
        fits = all((block.astype(np.float32) == block).all() for block in blocks(*arrays))
    # Adding zero turns -0.0 into 0.0.
    return [np.add(array, 0, dtype=np.float32 if fits else np.float64) for array in arrays]
