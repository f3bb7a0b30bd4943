"""Tells what a script gives a stopping rule, by the losses of the epoch that has just ended."""

import math
from collections import defaultdict
from typing import Literal

import numpy as np

from twinrun.shared.script.log import LOSS, OTHER_METRIC, UNKNOWN_METRIC

Data = Literal["training", "validation"]
WHOLE = ""
"""The name of the whole loss. Its terms have their functions' names."""
_Batch = list[tuple[str, float, int]]
_EXACT = 1e-6
_NEAR = 0.01


class LossHistory:
    """Each batch's losses, since training last resumed."""

    def __init__(self, workers: int) -> None:
        self.is_wanted = False
        self._workers = workers
        self._batches: dict[Data, list[_Batch]] = {"training": [], "validation": []}
        self._latest: _Batch = []

    def begin_batch(self) -> None:
        self._latest = []

    def add(self, name: str, value: float, size: int) -> None:
        """Adds a loss to the latest batch, even after that has been filed."""
        self._latest.append((name, value, size))

    def file_batch(self, data: Data) -> None:
        if data == "training" and self._batches["validation"]:
            self._batches = {"training": [], "validation": []}
        self._batches[data].append(self._latest)

    def identify(self, value: float) -> dict[str, str]:
        """The `metric` and `data` of a rule that is given `value`, as far as they can be told."""
        training, validation = self._series("training"), self._series("validation")
        if terms := training.keys() - {WHOLE}:  # Another function of the outputs is a metric.
            validation = {n: each for n, each in validation.items() if n in terms | {WHOLE}}

        def matches(series: dict[str, np.ndarray], rtol: float) -> bool:
            totals = (total for each in series.values() for total in _totals(each))
            return any(math.isclose(value, each, rel_tol=rtol) for each in totals)

        def may_match(series: dict[str, np.ndarray]) -> bool:
            """Any average of some of the batches' losses lies between the least and the largest."""
            margin = _NEAR * abs(value)
            spans = ((each[0].min() - margin, each[0].max() + margin) for each in series.values())
            return matches(series, _NEAR / 10) or any(low <= value <= high for low, high in spans)

        if matches(validation, _EXACT):
            return {"metric": LOSS} | ({} if matches(training, _EXACT) else {"data": "validation"})
        lasts = (each[0, -1] for each in training.values())
        if matches(training, _EXACT) or any(math.isclose(value, x, rel_tol=_EXACT) for x in lasts):
            return {"metric": LOSS, "data": "training"}
        one_term = [n for n in terms if np.array_equal(training[n], training.get(WHOLE, []))]
        # Several workers may pool their figures, of which each sees only its own.
        knows_loss = self._workers == 1 and not validation.keys().isdisjoint([WHOLE, *one_term])
        if not math.isfinite(value) or may_match(validation):
            return {}
        if knows_loss:
            return {} if matches(training, _NEAR / 10) else {"metric": OTHER_METRIC}
        return {} if may_match(training) else {"metric": UNKNOWN_METRIC}

    def _series(self, data: Data) -> dict[str, np.ndarray]:
        """By a loss's name, a row of its values and a row of their batches' sizes."""
        series = defaultdict(list)
        for batch in self._batches[data]:
            for name, value, size in batch:
                series[name].append((value, size))
        return {name: np.array(each).T for name, each in series.items()}


def _totals(series: np.ndarray) -> list[float]:
    """The ways in which scripts make one figure of an epoch's losses."""
    values, sizes = series
    sums = values.sum(), values @ sizes
    return [float(each / count) for each in sums for count in (1, len(values), sizes.sum())]
