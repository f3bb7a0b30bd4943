"""A prepared data set: arrays mapped from the cache, so that a host's workers share one copy."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from twinrun.shared.data.arrays import mapped, members, packed_like
from twinrun.shared.files import read_json, replacing, write_json

InputKind = Literal["image", "vector", "tokens", "loaded"]
"""`loaded` inputs come from `data.load`. There may be several, and none is scaled."""
TargetKind = Literal["labels", "distribution", "binary", "values"]
"""Class numbers, for each sample, token or pixel; one-hot or soft labels along the last axis;
zeros and ones that do not exclude each other; or quantities."""
Scaling = float | list[float]


class Examples(NamedTuple):
    """Some samples as a model and its loss get them. Each field is `Arrays`, or such tensors."""

    inputs: Any
    targets: Any
    weights: Any = None

    @property
    def arrays(self) -> list[Any]:
        return [array for part in self for array in members(part)]

    def without_last(self) -> "Examples":
        return Examples(*(mapped(lambda array: array[:-1], part) for part in self))


@dataclass(frozen=True)
class Split:
    """The samples for training, or those for evaluation. Each field is `Arrays`."""

    inputs: Any
    """Not yet scaled. Images are N, H, W, C; vectors may have further axes, such as time."""
    targets: Any
    """From files, class numbers are int64 of shape (N,). Other targets keep their shape."""
    weights: Any = None
    """`fit`'s `sample_weight`: one array, or one for each target."""

    def __len__(self) -> int:
        return len(members(self.inputs)[0])

    @property
    def arrays(self) -> list[np.ndarray]:
        return Examples(**vars(self)).arrays

    def nested(self, flat: Iterable[Any]) -> Examples:
        """Nests one value for each of `arrays` as those are nested."""
        values = iter(flat)
        parts = vars(self).values()
        return Examples(*(mapped(lambda _: next(values), part) for part in parts))

    def select(self, rows: np.ndarray | slice) -> "Split":
        return Split(*(mapped(lambda array: array[rows], part) for part in vars(self).values()))


@dataclass(frozen=True)
class Dataset:
    """Both splits, and how their arrays are converted for a model."""

    train: Split
    eval: Split
    kind: InputKind
    classes: int | None
    """Their number, if there is one target and it puts each sample in one class."""
    offset: Scaling
    scale: Scaling
    """A model gets `(inputs - offset) / scale`. A list has a value for each feature."""
    sha256: str
    """A hash of the samples, which does not depend on the file format."""
    notes: list[str]
    """What the user should know, such as that the evaluation split was made here."""
    target_kinds: list[TargetKind] = field(default_factory=list)
    """One for each target, in their order."""
    class_weighted: bool = False
    """The training split's weights were made from `fit`'s `class_weight`."""

    @classmethod
    def empty(cls) -> "Dataset":
        """For a job that only builds a model."""
        return cls(Split(None, None), Split(None, None), "loaded", None, 0.0, 1.0, "", [])

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        def load(name: str) -> np.ndarray:
            return np.asarray(np.load(folder / name, mmap_mode="r"))

        fields = read_json(folder / "dataset.json")
        for name in ("train", "eval"):
            fields[name] = Split(*(mapped(load, files) for files in fields[name]))
        return cls(**fields)

    def save(self, folder: Path) -> None:
        """Writes `dataset.json` last, so a folder that a crash left unfinished never opens."""

        def save_part(name: str, part: Any) -> Any:
            files = [f"{name}_{index}.npy" for index in range(len(members(part)))]
            for file, array in zip(files, members(part), strict=True):
                with replacing(folder / file) as scratch:
                    np.save(scratch, np.ascontiguousarray(array), allow_pickle=False)
            return packed_like(part, files)

        if folder.exists():
            shutil.rmtree(folder)
        fields = dict(vars(self))
        for name in ("train", "eval"):
            fields[name] = [
                save_part(f"{name}_{n}", part) for n, part in vars(fields[name]).items()
            ]
        write_json(folder / "dataset.json", fields)

    def dtypes(self, split: Split, dtype: str) -> Examples:
        """The dtype in which a model that computes in `dtype` gets each array."""

        def of_input(array: np.ndarray) -> str:
            if self.kind != "loaded":
                return "int64" if self.kind == "tokens" else dtype
            pixels = array.dtype == np.uint8 and array.ndim > 2
            return {"b": "bool", "f": dtype}.get(array.dtype.kind, dtype if pixels else "int64")

        targets = ("int64" if kind == "labels" else dtype for kind in self.target_kinds)
        return Examples(
            mapped(of_input, split.inputs),
            packed_like(split.targets, targets),
            mapped(lambda _: dtype, split.weights),
        )

    @property
    def is_scaled(self) -> bool:
        return self.kind in ("image", "vector")

    def take(self, split: Split, rows: np.ndarray, dtype: str) -> Examples:
        """The samples in `rows`, as a model gets them."""

        def converted(part: Any, dtypes: Any) -> Any:
            pairs = zip(members(part), members(dtypes), strict=True)
            return packed_like(part, (array[rows].astype(to, copy=False) for array, to in pairs))

        taken = Examples(*map(converted, vars(split).values(), self.dtypes(split, dtype)))
        if self.is_scaled:
            np.subtract(taken.inputs, np.asarray(self.offset, dtype), out=taken.inputs)
            np.divide(taken.inputs, np.asarray(self.scale, dtype), out=taken.inputs)
        return taken


def class_numbers(targets: np.ndarray) -> np.ndarray:
    """Each sample's class, from the targets of a data set that has `classes`."""
    rows = targets.reshape(len(targets), -1)
    return np.asarray(rows.argmax(axis=1) if rows.shape[1] > 1 else rows[:, 0], np.int64)
