"""Compares samples that cannot be matched one by one, such as augmented ones, by statistics."""

from collections.abc import Iterator

import numpy as np

from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.scripts.pools import Pool
from twinrun.shared.parity.sides import Pair
from twinrun.shared.script.log import of_part
from twinrun.shared.script.matching import flat

_STANDARD_ERRORS = 6
"""Two right pipelines are this far apart by chance once in hundreds of millions."""
_MIN_EFFECT = 0.3
"""In deviations between samples. Two libraries' forms of one augmentation differ by less."""
_MAX_ROWS = 8192
_MAX_CLASSES = 1000
_MAX_CHANNELS = 4
_Rows = Pair[np.ndarray]


def input_cause(pools: Pair[Pool]) -> Finding | None:
    for name in of_part(pools.reference.arrays, "input"):
        samples = pools.map(lambda pool, name=name: pool.arrays[name][:_MAX_ROWS])  # type: ignore[misc]
        for statistic, values in _statistics(samples.map(lambda x: x.astype(np.float32))):
            if means := _differing_means(values):
                words = "the training inputs differ in their statistics: {statistic} is {means}"
                fix = "Scale and augment them alike. The report shows them side by side."
                return Finding("augmentation", words, fix, statistic=statistic, means=means)
    return None


def label_cause(pools: Pair[Pool]) -> Finding | None:
    """Labels that are out of step no longer predict their inputs as Keras's do."""
    if not of_part(pools.reference.arrays, "target"):
        return None
    inputs = pools.map(lambda pool: pool.inputs[:_MAX_ROWS])
    targets = _encoded(pools).map(lambda each: each[:_MAX_ROWS])
    if targets.reference.shape[1] * inputs.reference.shape[1] > 2**26:
        return None
    centered = [part.map(lambda each: each - each.mean(axis=0)) for part in (inputs, targets)]
    # Each side's own pairs would flatter it, so the covariance is that of both sides' together.
    covariance = sum(y.T @ x / len(x) for x, y in zip(*centered, strict=True))
    scores = Pair(
        *(
            ((y @ covariance) * x).sum(axis=1) - (y * y).sum(axis=1) * (x * x).sum(axis=1) / len(x)
            for x, y in zip(*centered, strict=True)
        )
    )
    means = _differing_means(scores)
    if not means or min(means) > max(means) / 2:
        return None
    words = "the training labels are out of step with their inputs on one side, by their statistics"
    return Finding("labels", words, "Shuffle, split and filter inputs and labels together.")


def balance_cause(pools: Pair[Pool]) -> Finding | None:
    """A sampler may draw the same samples with other frequencies."""
    if not of_part(pools.reference.arrays, "target"):
        return None
    encoded = _encoded(pools)
    if encoded.reference.shape[1] > _MAX_CLASSES:
        return None
    drawn = Pair(*(x.repeat(p.counts, axis=0) for x, p in zip(encoded, pools, strict=True)))
    for column in range(encoded.reference.shape[1]):
        if means := _differing_means(Pair(*(each[:, column] for each in drawn))):
            words = (
                "the samples are drawn with other frequencies: one class or target averages {means}"
            )
            return Finding("sampling", words, "Weigh or resample both sides alike.", means=means)
    return None


def _encoded(pools: Pair[Pool]) -> _Rows:
    """The first target, with class numbers made one-hot."""
    targets = pools.map(lambda pool: flat(next(iter(of_part(pool.arrays, "target").values()))))
    classes = np.unique(np.concatenate(targets))
    are_labels = targets.reference.shape[1] == 1 and (classes == classes.round()).all()
    if not are_labels or len(classes) > _MAX_CLASSES:
        return targets
    return targets.map(lambda each: (each == classes).astype(np.float32))


def _statistics(samples: _Rows) -> Iterator[tuple[str, _Rows]]:
    """Each has a value for each sample."""
    rows = samples.map(flat)
    yield "a sample's mean", rows.map(lambda each: each.mean(axis=1))
    yield "a sample's deviation", rows.map(lambda each: each.std(axis=1))
    shape = samples.reference.shape
    for channel in range(shape[-1] if len(shape) == 2 or 1 < shape[-1] <= _MAX_CHANNELS else 0):
        part = Pair(*(flat(each[..., channel]).mean(axis=1) for each in samples))
        yield f"the mean of {'feature' if len(shape) == 2 else 'channel'} {channel}", part
    if len(shape) > 2:
        centered = rows.map(lambda each: each - each.mean(axis=1, keepdims=True))
        template = sum(each.mean(axis=0) for each in centered)
        norms = centered.map(lambda x: np.linalg.norm(x, axis=1) * np.linalg.norm(template))
        alike = (x @ template / np.maximum(n, 1e-30) for x, n in zip(centered, norms, strict=True))
        yield "a sample's correlation with the mean sample", Pair(*alike)


def _differing_means(values: _Rows) -> Pair[float] | None:
    means = values.map(lambda each: float(each.mean(dtype=np.float64)))
    variances = values.map(lambda each: float(each.var(dtype=np.float64)))
    error = np.sqrt(sum(v / len(each) for v, each in zip(variances, values, strict=True)))
    least = max(_STANDARD_ERRORS * error, _MIN_EFFECT * np.sqrt(np.mean(variances)))
    rounding = 1e-4 * max(1.0, *map(abs, means))
    return means if abs(means.reference - means.candidate) > max(least, rounding) else None
