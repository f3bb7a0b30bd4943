"""Turning a source's raw arrays into a `Dataset`: converted, split, scaled and hashed."""

import hashlib

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.dataset import Dataset, InputKind, Scaling, Split
from twinrun.shared.data.formats import Source
from twinrun.shared.data.inputs import convert_inputs
from twinrun.shared.data.targets import convert_targets
from twinrun.shared.data.values import blocks
from twinrun.shared.errors import InputError

_SPLIT_SEED = 0
"""Not the run's seed: every seed of a comparison must be evaluated on the same samples."""


def assemble(source: Source, config: DataConfig) -> Dataset:
    samples = source.read(source.files, config)
    parts = samples.parts[:1] if config.holdout else samples.parts
    notes = [*source.notes, *samples.notes]
    targets, classes = convert_targets([part.targets for part in parts], config, notes)
    inputs, kind, divisor = convert_inputs([p.inputs for p in parts], samples.origin, config, notes)
    splits = [Split(*pair) for pair in zip(inputs, targets, strict=True)]
    if len(splits) == 1:
        splits = _split(splits[0], parts[0].inputs.source, config, notes)
    train, evaluation = splits
    if classes and len(unseen := np.setdiff1d(evaluation.targets, train.targets)):
        notes.append(f"Class {unseen[0]} occurs in evaluation but not in training.")

    standardize = config.normalize == "standardize"
    offset, scale = _mean_and_std(train.inputs, kind) if standardize else (0.0, divisor)
    return Dataset(train, evaluation, kind, classes, offset, scale, _hash(splits), notes)


def _split(whole: Split, source: str, config: DataConfig, notes: list[str]) -> list[Split]:
    count = config.holdout or max(1, round(len(whole) * config.eval_fraction))
    if count >= len(whole):
        key = "data.holdout" if config.holdout else "data.eval_fraction"
        raise InputError(
            f"{source} has {len(whole):,} samples, so evaluating on {count:,} leaves none to "
            f"train on. Lower {key}, or add samples."
        )
    held_out = np.arange(len(whole)) < count
    if not config.holdout:
        # RandomState, because NumPy promises that its stream never changes.
        np.random.RandomState(_SPLIT_SEED).shuffle(held_out)
        notes.append(
            f"The data has no evaluation split, so {count:,} of its {len(whole):,} samples were "
            "drawn for one with a fixed seed; data.eval_fraction sets the share."
        )
    elif count > 1 and (whole.targets[:count] == whole.targets[0]).all():
        notes.append(
            "Every held-out sample has the same label; without data.holdout they are mixed."
        )
    return [Split(whole.inputs[rows], whole.targets[rows]) for rows in (~held_out, held_out)]


def _mean_and_std(inputs: np.ndarray, kind: InputKind) -> tuple[Scaling, Scaling]:
    features = 1 if kind == "image" else inputs.shape[-1]
    table = inputs.reshape(-1, features)
    mean = table.mean(axis=0, dtype=np.float64)
    squares = sum(np.square(block - mean).sum(axis=0) for block in blocks(table))
    # A constant feature's deviation is only rounding error, so it is not divided by.
    varies = table.min(axis=0) < table.max(axis=0)
    deviation = np.where(varies, np.sqrt(squares / len(table)), 1.0)
    if kind == "image":
        return mean.item(), deviation.item()
    return mean.tolist(), deviation.tolist()


def _hash(splits: list[Split]) -> str:
    digest = hashlib.sha256()
    for array in (array for split in splits for array in (split.inputs, split.targets)):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        for block in blocks(array):
            digest.update(block.tobytes())
    return digest.hexdigest()
