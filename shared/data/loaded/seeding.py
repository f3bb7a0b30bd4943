"""Seeding the global random generators, those of frameworks that are not yet imported too."""

import random
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np


def seed_everything(seed: int) -> None:
    random.seed(seed)  # Keras draws its own seeds from this.
    np.random.seed(seed)
    sys.meta_path.insert(0, _SeedOnImport(seed))


class _SeedOnImport(MetaPathFinder):
    """Seeds TensorFlow and PyTorch as soon as each has been imported."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in ("tensorflow", "torch") else None
        if not (spec and spec.loader):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: Any) -> None:
            execute(module)
            if name == "torch":
                module.manual_seed(self._seed)
            else:
                module.random.set_seed(self._seed)
                # Otherwise a parallel `map` draws its random numbers in any order.
                module.config.experimental.enable_op_determinism()

        loader.exec_module = execute_and_seed
        return spec
