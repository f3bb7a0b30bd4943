"""What a loss divides by: the samples, the tokens that it does not ignore, or a sum of weights.

A worker's loss is a mean over its own part of the batch. Weighted by that part's share of the
divisor, the workers' losses add up to the loss that one worker would get from the whole batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import Dataset, Split
from twinrun.shared.train import rng

_SURVEYED_SAMPLES = 4096
_PROBED_SAMPLES = 3
_ATTEMPTS = 64
NOT_A_MEAN = (
    "The loss is not a mean over samples, tokens or weights. Each worker and pass computes its "
    "own, as under Horovod and DDP, so the training depends on the layout."
)


@dataclass(frozen=True)
class Divisor:
    """A sum over the samples, tokens or pixels of a batch."""

    part: Literal["inputs", "targets"] = "targets"
    index: int = 0
    """Which of the inputs or targets is counted."""
    ignored: int | None = None
    """The label or the padding that does not count."""
    class_weights: tuple[float, ...] = ()
    weights: int | None = None
    """Which of the sample weights are summed, if any."""

    def counts(self, split: Split, rows: np.ndarray) -> np.ndarray:
        """What each of these samples adds to the divisor."""
        counts = np.ones((len(rows), 1))
        if self.ignored is not None or self.class_weights:
            values = members(getattr(split, self.part))[self.index][rows]
            counted = values != self.ignored
            if self.part == "inputs" and values.ndim == 3:  # As Keras's Masking layer does.
                counted = counted.any(axis=-1)
            counts = counted.reshape(len(rows), -1).astype(np.float64)
            if self.class_weights:
                labels = values.reshape(len(rows), -1).astype(np.int64)
                counts *= np.take(self.class_weights, labels, mode="clip")
        if self.weights is not None:
            weights = members(split.weights)[self.weights][rows].reshape(len(rows), -1)
            fits = 1 in (counts.shape[1], weights.shape[1]) or counts.shape == weights.shape
            counts = counts * weights if fits else weights
        return np.asarray(counts.sum(axis=1), np.float64)


def find_divisor(
    data: Dataset,
    loss_of: Callable[[np.ndarray], float],
    precision: float,
    declared: Sequence[Divisor] = (),
) -> tuple[Divisor | None, list[str]]:
    """The divisor, or None for the number of samples, and a warning if no divisor fits.

    `loss_of` takes row numbers of the training set. The loss of two batches joined lies between
    their own losses, at the point that their shares of the divisor give.
    """
    total = len(data.train)
    surveyed = np.unique(np.linspace(0, total - 1, _SURVEYED_SAMPLES).astype(np.int64))
    counts = {each: each.counts(data.train, surveyed) for each in _candidates(data, declared)}
    counts = {each: found for each, found in counts.items() if np.ptp(found)}
    first, second = (surveyed[part] for part in _telling_parts([*counts.values()], len(surveyed)))
    losses = [loss_of(rows) for rows in (first, second, np.concatenate([first, second]))]

    def misfit(divisor: Divisor | None) -> float:
        sums = [
            divisor.counts(data.train, rows).sum() if divisor else len(rows)
            for rows in (first, second)
        ]
        return float(abs(np.average(losses[:2], weights=sums) - losses[2]))

    tolerance = precision * max(map(abs, losses))
    best = min([None, *counts], key=misfit)
    if not misfit(best) <= tolerance:
        return None, [NOT_A_MEAN]
    only_rounding = misfit(None) <= 16 * misfit(best) + tolerance / 100
    return (None if only_rounding else best), []


def _telling_parts(counts: list[np.ndarray], samples: int) -> list[np.ndarray]:
    """Two small batches, whose shares of the divisor differ most from one candidate to the next."""
    table = np.unique(
        [np.ones(samples), *((each / each.max()).round(9) for each in counts)], axis=0
    )
    most, least = table.argmax(axis=1), table.argmin(axis=1)

    def parts(attempt: int) -> list[np.ndarray]:
        drawn = rng.stream(0, "divisor", attempt).random_raw(2 * _PROBED_SAMPLES + 1) % samples
        first, second = np.split(drawn.astype(np.int64), [_PROBED_SAMPLES])
        # Each has a sample that counts for every candidate, or its loss would be 0 / 0.
        return [
            np.concatenate([first, np.unique(most), least]),
            np.concatenate([second, np.unique(most)]),
        ]

    def smallest_gap(both: list[np.ndarray]) -> float:
        first, second = (table[:, rows].sum(axis=1) for rows in both)
        return float(np.diff(np.sort(first / (first + second))).min(initial=1))

    return max(map(parts, range(_ATTEMPTS)), key=smallest_gap)


def _candidates(data: Dataset, declared: Sequence[Divisor]) -> Iterator[Divisor]:
    split = data.train
    found = [Divisor()]
    for index, labels in enumerate(members(split.targets)):
        if data.target_kinds[index] == "labels":
            values, counts = np.unique(labels[:_SURVEYED_SAMPLES], return_counts=True)
            ends = {0, int(labels.min()), int(labels.max()), int(values[counts.argmax()])}
            found += [Divisor("targets", index, ignored) for ignored in sorted(ends)]
            found += [replace(each, index=index) for each in declared]
    for index, values in enumerate(members(split.inputs)):
        if values.ndim == 3 or (values.ndim == 2 and values.dtype.kind != "f"):
            found.append(Divisor("inputs", index, 0))
    for weights in (None, *range(len(members(split.weights)))):
        yield from (replace(each, weights=weights) for each in found)
