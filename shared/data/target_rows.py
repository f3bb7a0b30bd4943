"""Tests on the rows along a target's last axis: whether they are one-hot, or soft labels."""

import numpy as np

from twinrun.shared.data.values import blocks

_SUM_TOLERANCE = 1e-3


def one_hot_rows(array: np.ndarray) -> np.ndarray:
    """A mask with the array's shape less its last axis."""
    return np.concatenate(
        [(block.sum(-1) == 1) & (np.count_nonzero(block, -1) == 1) for block in blocks(array)]
    )


def are_distributions(*arrays: np.ndarray) -> bool:
    """Whether every row has several values, none negative, that add up to 1."""
    return all(array.ndim > 1 and array.shape[-1] > 1 for array in arrays) and all(
        block.min() >= 0 and np.allclose(block.sum(-1, np.float64), 1, atol=_SUM_TOLERANCE)
        for block in blocks(*arrays)
    )
