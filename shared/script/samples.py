"""Collects the samples that reach a model, within a budget."""

import hashlib
from pathlib import Path

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.parity.trace import TensorFile
from twinrun.shared.script.log import Samples
from twinrun.shared.train.run_folder import save_tensors

MAX_SAMPLES = 2**17
"""Two passes over MNIST fit."""
_MAX_BATCHES = 2**13
_MAX_VALUES = 2**28
_MAX_KEPT_VALUES = 2**26


class SampleCollector:
    """Hashes every sample, and keeps one copy of each."""

    def __init__(self) -> None:
        self.keys: list[int] = []
        self.sizes: list[int] = []
        self.cut_short = False
        self._distinct: set[int] = set()
        self._kept: list[Tensors] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._values = 0
        self._kept_values = 0

    @property
    def is_full(self) -> bool:
        many = len(self.keys) >= MAX_SAMPLES or len(self.sizes) >= _MAX_BATCHES
        return many or self._values >= _MAX_VALUES

    @property
    def has_repeated(self) -> bool:
        """Whether the samples have come twice, on average."""
        return len(self.keys) >= 2 * len(self._distinct) > 0

    def add(self, arrays: Tensors) -> bool:
        """Returns False, and adds nothing, if the batch is shaped unlike the first."""
        shapes = {name: array.shape[1:] for name, array in arrays.items()}
        self._shapes = self._shapes or shapes
        if shapes != self._shapes:
            return False
        size = len(next(iter(arrays.values())))
        flat = (np.ascontiguousarray(each).reshape(size, -1) for each in arrays.values())
        rows = np.concatenate([each.view(np.uint8) for each in flat], axis=1)
        keys = [int.from_bytes(hashlib.blake2b(row, digest_size=7).digest()) for row in rows]
        new = list({key: at for at, key in enumerate(keys) if key not in self._distinct}.values())
        values = sum(array.size for array in arrays.values())
        if new and self._kept_values < _MAX_KEPT_VALUES:
            self._kept.append({n: a[new] for n, a in (arrays | {"kept": np.array(keys)}).items()})
            self._kept_values += values * len(new) // size
        elif new:
            self.cut_short = True
        self._distinct.update(keys)
        self._values += values
        self.keys += keys
        self.sizes.append(size)
        return True

    def save(self, path: Path) -> Samples | None:
        if not self._kept:
            return None
        tensors = {name: np.concatenate([b[name] for b in self._kept]) for name in self._kept[0]}
        save_tensors(path, tensors | {"keys": np.array(self.keys)})
        return Samples(
            names=list(self._shapes),
            tensors=TensorFile.open(path),
            sizes=self.sizes,
            cut_short=self.cut_short,
        )
