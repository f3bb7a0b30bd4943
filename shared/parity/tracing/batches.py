"""The samples of a check's steps: the run's first batches, with rare targets swapped in."""

import numpy as np

from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Dataset, class_numbers
from twinrun.shared.train.plan import Plan


def samples_of_steps(plan: Plan, data: Dataset, steps: int) -> list[np.ndarray]:
    """Each step's global batch. One is short, and steps are added if the classes need the room."""
    needed = _needed_samples(data)
    batches = [plan.samples(step) for step in range(1, steps + 1)]
    while sum(map(len, batches)) <= len(needed):
        batches.append(plan.samples(len(batches) + 1))
    # BatchNorm cannot train on one sample.
    if min(map(len, batches)) == plan.global_batch and plan.config.train.batch_size > 2:
        batches[-1] = batches[-1][:-1]
    samples = np.concatenate(batches)
    kinds = _labels(data) if data.classes else np.arange(len(data.train))
    _, firsts = np.unique(kinds[samples], return_index=True)
    missing = needed[~np.isin(kinds[needed], kinds[samples])]
    kept = firsts[np.isin(kinds[samples[firsts]], kinds[needed])]
    samples[np.setdiff1d(np.arange(len(samples)), kept)[: len(missing)]] = missing
    return np.split(samples, np.cumsum([len(batch) for batch in batches[:-1]]))


def _labels(data: Dataset) -> np.ndarray:
    return class_numbers(members(data.train.targets)[0])


def _needed_samples(data: Dataset) -> np.ndarray:
    """One of each class, or those with each target's and weight's lowest and highest value."""
    if data.classes:
        return np.unique(_labels(data), return_index=True)[1]
    arrays = members(data.train.targets) + members(data.train.weights)
    ends = [find(each) // each[0].size for each in arrays for find in (np.argmin, np.argmax)]
    return np.unique(np.array(ends, np.int64))
