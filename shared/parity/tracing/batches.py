"""The samples of a check's steps: the run's first batches, with rare values swapped in."""

import numpy as np

from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Dataset, class_numbers
from twinrun.shared.train.plan import Plan

_MAX_ID_COLUMNS = 8
"""A table of integers up to this wide is taken to have another kind of id in each column."""


def samples_of_steps(plan: Plan, data: Dataset, steps: int) -> list[np.ndarray]:
    """Each step's global batch. One is short, and steps are added if rare values need the room."""
    ends = [
        (field, int(find(field)))
        for field in _fields(data)
        if field.size
        for find in (np.argmin, np.argmax)
    ]
    batches = [plan.samples(step) for step in range(1, steps + 1)]
    needed = _needed_samples(data, ends, np.concatenate(batches))
    while sum(map(len, batches)) <= len(needed):
        batches.append(plan.samples(len(batches) + 1))
        needed = _needed_samples(data, ends, np.concatenate(batches))
    # BatchNorm cannot train on one sample.
    if min(map(len, batches)) == plan.global_batch and plan.config.train.batch_size > 2:
        batches[-1] = batches[-1][:-1]
    samples = np.concatenate(batches)
    _, kept, _ = np.intersect1d(samples, needed, return_indices=True)
    missing = np.setdiff1d(needed, samples)
    samples[np.setdiff1d(np.arange(len(samples)), kept)[: len(missing)]] = missing
    return np.split(samples, np.cumsum([len(batch) for batch in batches[:-1]]))


def _fields(data: Dataset) -> list[np.ndarray]:
    """The arrays and columns whose lowest and highest values the steps are to hold."""
    split = data.train
    targets = [] if data.classes else members(split.targets)
    fields: list[np.ndarray] = []
    for array in (*members(split.inputs), *targets, *members(split.weights)):
        are_ids = array.dtype.kind in "iu" and array.ndim == 2 and array.shape[1] <= _MAX_ID_COLUMNS
        fields.extend(array.T if are_ids else [array])
    return fields


def _needed_samples(
    data: Dataset, ends: list[tuple[np.ndarray, int]], planned: np.ndarray
) -> np.ndarray:
    """A sample of each class and one with each extreme value, from those planned if possible."""
    needed: list[int] = []
    for field, flat_index in ends:
        is_end = field[planned] == field.flat[flat_index]
        holders = planned[is_end.reshape(len(planned), -1).any(axis=1)]
        needed.append(holders[0] if len(holders) else flat_index // field[0].size)
    if data.classes:
        labels = class_numbers(members(data.train.targets)[0])
        by_preference = np.concatenate([planned, np.arange(len(labels))])
        needed.extend(by_preference[np.unique(labels[by_preference], return_index=True)[1]])
    return np.unique(np.array(needed, np.int64))
