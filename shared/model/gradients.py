"""A step's gradients in the neutral form, with an embedding's kept as the list of rows it is."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from twinrun.shared.model.description import Tensors

CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")


@dataclass(frozen=True)
class SparseRows:
    """A row for each occurrence of a token. Keras's optimizers square them one by one."""

    indices: np.ndarray
    values: np.ndarray

    @property
    def occurrences(self) -> np.ndarray:
        """The indices of the rows that count, in order."""
        return np.sort(self.indices[self.values.reshape(len(self.indices), -1).any(axis=1)])


@dataclass(frozen=True)
class StepGradients:
    dense: Tensors
    """Of every trained tensor; a sparse gradient's rows are added up."""
    sparse: dict[str, SparseRows] = field(default_factory=dict)

    def scaled(self, factor: float) -> "StepGradients":
        return StepGradients(
            {name: value * factor for name, value in self.dense.items()},
            {n: SparseRows(rows.indices, rows.values * factor) for n, rows in self.sparse.items()},
        )

    def replacing(self, dense: Tensors) -> "StepGradients":
        sparse = {name: rows for name, rows in self.sparse.items() if name not in dense}
        return StepGradients(self.dense | dense, sparse)


def squares_each_row(settings: dict[str, Any]) -> bool:
    """Whether it matters to an optimizer that a sparse gradient's rows are kept apart."""
    linear = settings.get("kind") == "sgd" and not any(map(settings.get, CLIPS))
    return settings.get("style") == "keras" and bool(settings["decoupled"]) and not linear
