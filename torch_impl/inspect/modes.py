"""Training and evaluation mode, as the user's own trainer would leave each submodule."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Modes:
    """A plain loop calls `model.train()` at its start and after each evaluation. Lightning's
    `Trainer` leaves each mode as it is, and puts it back after an evaluation."""

    def __init__(self, model: nn.Module, *, under_lightning: bool) -> None:
        self._model = model
        built = {name: module.training for name, module in model.named_modules()}
        if not under_lightning:
            model.train()
        self._kept = {module: module.training for module in model.modules() if under_lightning}
        woken = [name for name, module in model.named_modules() if module.training > built[name]]
        self.undone = [name for name in woken if name and name.rpartition(".")[0] not in woken]
        """The submodules on which the user had called `eval()`, which `train()` has undone."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if not self._kept:
                self._model.train()
            for module, training in self._kept.items():
                module.training = training
