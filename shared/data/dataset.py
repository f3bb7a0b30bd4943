"""A prepared data set: arrays mapped from the cache, so that a host's workers share one copy."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from twinrun.shared.files import read_json, replacing, write_json

InputKind = Literal["image", "vector", "tokens"]
Scaling = float | list[float]


@dataclass(frozen=True)
class Split:
    """The samples for training, or those for evaluation."""

    inputs: np.ndarray
    """Not yet scaled. Images are N, H, W, C; vectors may have further axes, such as time."""
    targets: np.ndarray
    """Class numbers as int64 of shape (N,), or regression targets in the shape they came in."""

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class Dataset:
    """Both splits, and how their inputs are scaled for a model."""

    train: Split
    eval: Split
    kind: InputKind
    classes: int | None
    """None for regression."""
    offset: Scaling
    scale: Scaling
    """A model gets `(inputs - offset) / scale`. A list has a value for each feature."""
    sha256: str
    """A hash of the samples, which does not depend on the file format."""
    notes: list[str]
    """What the user should know, such as that the evaluation split was made here."""

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        def split(name: str) -> Split:
            files = (folder / f"{name}_{part}.npy" for part in ("inputs", "targets"))
            return Split(*(np.asarray(np.load(file, mmap_mode="r")) for file in files))

        return cls(split("train"), split("eval"), **read_json(folder / "dataset.json"))

    def save(self, folder: Path) -> None:
        """Writes `dataset.json` last, so a folder that a crash left unfinished never opens."""
        if folder.exists():
            shutil.rmtree(folder)
        fields = dict(vars(self))
        for name in ("train", "eval"):
            for part, array in vars(fields.pop(name)).items():
                with replacing(folder / f"{name}_{part}.npy") as scratch:
                    np.save(scratch, np.ascontiguousarray(array), allow_pickle=False)
        write_json(folder / "dataset.json", fields)

    def take(self, split: Split, rows: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and targets of `rows`, as a model gets them."""
        inputs = split.inputs[rows].astype(np.int64 if self.kind == "tokens" else dtype, copy=False)
        if self.kind != "tokens":
            inputs -= np.asarray(self.offset, dtype)
            inputs /= np.asarray(self.scale, dtype)
        targets = split.targets[rows]
        return inputs, targets if self.classes else targets.astype(dtype, copy=False)
