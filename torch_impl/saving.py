"""A model's and an optimizer's whole state, to a checkpoint and back."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_impl.inspect import optimizers as optimizer_state
from torch_impl.inspect.catalog import Pick, Weight
from torch_impl.optimizers import KerasOptimizer
from torch_impl.updater import Updater
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.checkpoints import require_same_optimizer


class Saver:
    def __init__(self, model: nn.Module, weights: dict[str, Weight], updater: Updater) -> None:
        self._model, self._weights, self._updater = model, weights, updater
        self._optimizer = optimizer = updater.optimizer
        self._kind = optimizer_state.kind_of(optimizer) or f"PyTorch's {type(optimizer).__name__}"

    def state(self, step: int) -> TrainingState:
        weights = {name: weight.read() for name, weight in self._weights.items()}
        own = {name: _array(holder[key]) for name, holder, key in self._own()}
        return TrainingState(step, weights, self.neutral_slots(), self._kind, own)

    def restore(self, state: TrainingState, planned_rate: float | None) -> None:
        self._make_slots()
        self._updater.skip_to(state.step, planned_rate)
        slots = dict(self._slots())
        require_same_optimizer(state, self._kind, set(slots))
        for name, weight in self._weights.items():
            weight.write(state.weights[name])
        for name, (weight, pick, scale) in slots.items():
            weight.write(state.optimizer[name] / (scale or 1), pick)
        for held in self._optimizer.state.values():
            if "step" in held:
                _put(held, "step", np.array(state.step))
        for name, holder, key in self._own():
            if name in state.own:
                _put(holder, key, state.own[name])

    def set_unnamed(self, own: Tensors) -> list[str]:
        named = {id(tensor) for weight in self._weights.values() for tensor in weight.tensors}
        unset = []
        for name, holder, key in self._own_in_model():
            if name in own:
                _put(holder, key, own[name])
            elif id(holder[key]) not in named and holder[key].is_floating_point():
                unset.append(key)
        return unset

    def neutral_slots(self) -> Tensors:
        return {
            name: weight.read(pick) if scale == 1 else weight.read(pick) * scale
            for name, (weight, pick, scale) in self._slots()
        }

    def _slots(self) -> Iterator[tuple[str, tuple[Weight, Pick, float]]]:
        """Each neutral slot's weight, where the optimizer holds it, and its factor in Keras."""

        def pick(key: str) -> Pick:
            return lambda parameter: self._optimizer.state[parameter][key]

        optimizer = self._optimizer
        groups = zip(optimizer.param_groups, self._updater.last_rates, strict=True)
        rates = {id(parameter): rate for group, rate in groups for parameter in group["params"]}
        for name, weight in self._weights.items():
            if weight.trained and all(id(tensor) in rates for tensor in weight.trained):
                first = weight.trained[0]
                for slot, key, scale in optimizer_state.slots(optimizer, first, rates[id(first)]):
                    yield f"{name}/{slot}", (weight, pick(key), scale)

    def _own_in_model(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        whole = (w for w in self._weights.values() if w.join == "stack" or len(w.tensors) == 1)
        named = {id(tensor) for weight in whole for tensor in weight.tensors}
        tensors = dict(itertools.chain(self._model.named_parameters(), self._model.named_buffers()))
        yield from (
            (f"torch/model/{n}", tensors, n) for n in tensors if id(tensors[n]) not in named
        )

    def _own(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """What the neutral form rounds or lacks: its name, and the dictionary and key it is in."""
        yield from self._own_in_model()
        if isinstance(self._optimizer, KerasOptimizer):
            return
        for number, group in enumerate(self._optimizer.param_groups):
            holders = [group, *(self._optimizer.state.get(each, {}) for each in group["params"])]
            for index, holder in enumerate(holders):
                for key, value in holder.items():
                    if isinstance(value, Tensor | int | float) and (key != "lr" or index):
                        yield f"torch/optimizer/{number}/{index}/{key}", holder, key

    def _make_slots(self) -> None:
        """An optimizer makes its state at its first step. All that this step does is undone."""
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
