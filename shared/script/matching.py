"""Finds one side's samples among the other's by their content, since the two shuffle unalike."""

from collections.abc import Callable

import numpy as np

DATA_RTOL = 1e-4
"""Of a sample's root mean square. Two pipelines that work in float32 agree well within it."""
_PROJECTIONS = 8
_PROBES = 256
_BLOCK_VALUES = 2**24


def flat(*arrays: np.ndarray) -> np.ndarray:
    """The arrays side by side, with a row for each sample."""
    rows = [each.reshape(len(each), -1).astype(np.float32, copy=False) for each in arrays]
    return np.concatenate(rows, axis=1) if len(rows) > 1 else rows[0]


def partners(rows: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """For each row, the number of a row of `pool` that equals it but for rounding, or -1."""
    from scipy.spatial import KDTree  # Slow to import.

    # Each column counts by its own size, so that a large feature cannot hide a small one.
    sizes = np.sqrt(np.mean(np.square(pool[:: len(pool) // 4096 + 1], dtype=np.float64), axis=0))
    sizes = np.maximum(
        np.nan_to_num(sizes), 1e-3 * np.median(sizes[sizes > 0]) if sizes.any() else 1
    )
    directions = np.random.default_rng(0).normal(size=(pool.shape[1], _PROJECTIONS))
    directions /= sizes[:, None] * np.sqrt(directions.size)
    sketches = [_in_blocks(np.nan_to_num, each, directions) for each in (rows, pool)]
    apart, nearest = KDTree(sketches[1]).query(sketches[0])
    allowed = DATA_RTOL * np.maximum(np.linalg.norm(sketches[0], axis=1), 1)
    whole = all(np.array_equal(each[:_PROBES], each[:_PROBES].round()) for each in (rows, pool))
    # Among thousands of ids, neighbours are as near as a rounding error.
    return np.where(apart <= (1e-12 if whole else allowed), nearest, -1)


def lookalikes(
    rows: np.ndarray, pool: np.ndarray, first: int | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some rows' numbers, those of the rows of `pool` that are most like them, and how alike.

    Likeness is the correlation once the mean sample is taken off, which survives a wrong scale.
    The rows are the `first` so many, or else spread over all.
    """
    last = min(first or len(rows), len(rows)) - 1
    chosen = np.unique(np.linspace(0, last, _PROBES).astype(int))
    probes = _unit(rows[chosen] - rows.mean(axis=0, dtype=np.float64))
    mean = pool.mean(axis=0, dtype=np.float64)
    likeness = _in_blocks(lambda block: _unit(block - mean), pool, probes.T)
    return chosen, likeness.argmax(axis=0), likeness.max(axis=0)


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = np.nan_to_num(rows)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30))


def _in_blocks(prepare: Callable[..., np.ndarray], rows: np.ndarray, by: np.ndarray) -> np.ndarray:
    """`prepare(rows) @ by` in float64, without a copy of all the rows."""
    blocks = np.array_split(rows, rows.size // _BLOCK_VALUES + 1)
    return np.concatenate([prepare(block.astype(np.float64)) @ by for block in blocks])
