"""Copies a model's and an optimizer's whole state to a checkpoint and back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_impl.inspect.catalog import Weight
from torch_impl.inspect.optimizers import kind_of, neutral_state, slots
from torch_impl.optimizers import KerasOptimizer
from torch_impl.updater import Updater
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.checkpoints import require_same_optimizer


class Saver:
    """Saves the neutral form, and beside it the native tensors that this form rounds or lacks."""

    def __init__(self, model: nn.Module, weights: dict[str, Weight], updater: Updater) -> None:
        self._model = model
        self._weights = weights
        self._updater = updater
        self._optimizer = optimizer = updater.optimizer
        self._kind = kind_of(optimizer) or f"PyTorch's {type(optimizer).__name__}"

    def state(self, step: int) -> TrainingState:
        weights = {name: weight.read() for name, weight in self._weights.items()}
        optimizer = neutral_state(self._updater, self._weights)
        native = {name: _array(holder[key]) for name, holder, key in self._native()}
        return TrainingState(step, weights, optimizer, self._kind, native)

    def restore(self, state: TrainingState, planned_rate: float | None) -> None:
        self._make_slots()
        self._updater.skip_to(state.step, planned_rate)
        found = list(slots(self._updater, self._weights))
        require_same_optimizer(state, self._kind, {name for name, *_ in found})
        for name, weight in self._weights.items():
            weight.write(state.weights[name])
        for name, weight, select, scale in found:
            weight.write(state.optimizer[name] / (scale or 1), select)
        for held in self._optimizer.state.values():
            if "step" in held:
                _put(held, "step", np.array(state.step))
        for name, holder, key in self._native():
            if name in state.own:
                _put(holder, key, state.own[name])

    def set_unnamed(self, native: Tensors) -> list[str]:
        named = {tensor for weight in self._weights.values() for tensor in weight.tensors}
        unset = []
        for name, holder, key in self._native_in_model():
            if name in native:
                _put(holder, key, native[name])
            elif holder[key] not in named and holder[key].is_floating_point():
                unset.append(key)
        return unset

    def _native_in_model(self) -> list[tuple[str, dict[str, Any], str]]:
        lossless = (w for w in self._weights.values() if w.join == "stack" or len(w.tensors) == 1)
        saved = {tensor for weight in lossless for tensor in weight.tensors}
        tensors = dict([*self._model.named_parameters(), *self._model.named_buffers()])
        return [(f"torch/model/{n}", tensors, n) for n in tensors if tensors[n] not in saved]

    def _native(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yields each native value's name in a checkpoint, and the dictionary and key it is in."""
        yield from self._native_in_model()
        if isinstance(self._optimizer, KerasOptimizer):
            return
        for number, group in enumerate(self._optimizer.param_groups):
            holders = [group, *(self._optimizer.state.get(each, {}) for each in group["params"])]
            for index, holder in enumerate(holders):
                for key, value in holder.items():
                    if isinstance(value, Tensor | int | float) and (key != "lr" or index):
                        yield f"torch/optimizer/{number}/{index}/{key}", holder, key

    def _make_slots(self) -> None:
        """Takes a step, since only then does an optimizer make its state. `restore` undoes it."""
        for parameter in (p for group in self._optimizer.param_groups for p in group["params"]):
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self._optimizer.step()
        self._model.zero_grad()


def _array(value: Any) -> np.ndarray:
    return np.array(value.detach().cpu().numpy() if isinstance(value, Tensor) else value)


def _put(holder: dict[str, Any], key: str, value: np.ndarray) -> None:
    if isinstance(holder[key], Tensor):
        holder[key].detach().copy_(torch.tensor(value).reshape(holder[key].shape))
    else:
        holder[key] = value.item()
