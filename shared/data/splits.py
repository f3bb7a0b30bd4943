"""Drawing an evaluation split, and what is noted and hashed of the two splits."""

import hashlib

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Split, class_numbers
from twinrun.shared.data.values import blocks
from twinrun.shared.errors import InputError

_SPLIT_SEED = 0
"""Not the run's seed: every seed of a comparison must be evaluated on the same samples."""


def split_in_two(whole: Split, source: str, config: DataConfig, notes: list[str]) -> list[Split]:
    """The training split, then the evaluation split."""
    count = config.holdout or max(1, round(len(whole) * config.eval_fraction))
    if count >= len(whole):
        key = "data.holdout" if config.holdout else "data.eval_fraction"
        raise InputError(
            f"{source} has {len(whole):,} samples, so evaluating on {count:,} leaves none to "
            f"train on. Lower {key}, or add samples."
        )
    held_out = np.arange(len(whole)) < count
    targets = members(whole.targets)
    if not config.holdout:
        # RandomState, because NumPy promises that its stream never changes.
        np.random.RandomState(_SPLIT_SEED).shuffle(held_out)
        notes.append(
            f"The data has no evaluation split, so {count:,} of its {len(whole):,} samples were "
            "drawn for one with a fixed seed; data.eval_fraction sets the share."
        )
    elif count > 1 and targets and all((each[:count] == each[0]).all() for each in targets):
        notes.append(
            "Every held-out sample has the same label; without data.holdout they are mixed."
        )
    return [whole.select(~held_out), whole.select(held_out)]


def unseen_class_notes(train: Split, evaluation: Split) -> list[str]:
    """For a data set that has `classes`."""
    trained, evaluated = (class_numbers(*members(each.targets)) for each in (train, evaluation))
    unseen = np.setdiff1d(evaluated, trained)
    return [f"Class {number} occurs in evaluation but not in training." for number in unseen[:1]]


def samples_hash(train: Split, evaluation: Split, preamble: str = "") -> str:
    """Checkpoints hold this hash, so what goes into it must not change."""
    digest = hashlib.sha256(preamble.encode())
    for array in (*train.arrays, *evaluation.arrays):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        for block in blocks(array):
            digest.update(block.tobytes())
    return digest.hexdigest()
