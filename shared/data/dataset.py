"""A prepared data set: arrays mapped from the cache, so that a host's workers share one copy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from twinrun.shared.files import read_json

InputKind = Literal["image", "vector", "tokens"]


@dataclass(frozen=True)
class Split:
    inputs: np.ndarray
    """As stored. Images are N, H, W, C; vectors may have further axes, such as time."""
    targets: np.ndarray
    """Class numbers as int64 of shape (N,), or regression targets in the shape they came in."""

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class Dataset:
    train: Split
    eval: Split
    kind: InputKind
    classes: int | None
    """None for regression."""
    offset: float | list[float]
    scale: float | list[float]
    """A model gets `(inputs - offset) / scale`. A list has a value for each feature."""
    sha256: str
    """Of the samples, so the same for the same data in any file format."""
    notes: list[str]
    """What the user should know, such as that the evaluation split was made here."""

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        def split(name: str) -> Split:
            files = (folder / f"{name}_{part}.npy" for part in ("inputs", "targets"))
            return Split(*(np.asarray(np.load(file, mmap_mode="r")) for file in files))

        return cls(split("train"), split("eval"), **read_json(folder / "dataset.json"))

    def take(self, split: Split, rows: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and targets of `rows`, as a model gets them."""
        inputs, targets = split.inputs[rows], split.targets[rows]
        if self.kind == "tokens":
            inputs = inputs.astype(np.int64, copy=False)
        else:
            inputs = inputs.astype(dtype, copy=False)
            inputs -= np.asarray(self.offset, dtype)
            inputs /= np.asarray(self.scale, dtype)
        return inputs, targets if self.classes else targets.astype(dtype, copy=False)
