"""Training and evaluation mode, as the user's own trainer would leave each submodule."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Modes:
    """A plain loop begins with `model.train()`. Lightning's `Trainer` leaves each mode as it is."""

    def __init__(self, model: nn.Module, *, under_lightning: bool) -> None:
        self._model = model
        built = {name: module.training for name, module in model.named_modules()}
        if not under_lightning:
            model.train()
        self._training = {module: module.training for module in model.modules()}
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
            self._model.train()
            for module, training in self._training.items():
                module.training = training
