"""A step's gradients in Keras's layouts, with an embedding's also kept as sparse rows."""

from dataclasses import dataclass, field

import numpy as np

from twinrun.shared.model.description import Tensors


@dataclass(frozen=True)
class SparseRows:
    """A row for each occurrence of a token. Keras's optimizers square them one by one."""

    indices: np.ndarray
    values: np.ndarray

    @property
    def occurrences(self) -> np.ndarray:
        """The sorted indices of the rows that are not all zero."""
        return np.sort(self.indices[self.values.reshape(len(self.indices), -1).any(axis=1)])


@dataclass(frozen=True)
class StepGradients:
    """One step's gradients, by neutral name."""

    dense: Tensors
    """The gradient of every trained tensor. A sparse one's repeated rows are summed."""
    sparse: dict[str, SparseRows] = field(default_factory=dict)

    def scaled(self, factor: float) -> "StepGradients":
        if factor == 1:
            return self
        return StepGradients(
            {name: value * factor for name, value in self.dense.items()},
            {n: SparseRows(rows.indices, rows.values * factor) for n, rows in self.sparse.items()},
        )

    def replacing(self, dense: Tensors) -> "StepGradients":
        sparse = {name: rows for name, rows in self.sparse.items() if name not in dense}
        return StepGradients(self.dense | dense, sparse)
