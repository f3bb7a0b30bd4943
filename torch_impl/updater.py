"""An optimizer with its scheduler and the weights that it updates, and their state."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_impl.inspect.optimizers import follows_keras, kind_of, slots
from torch_impl.inspect.weights import Selector, Weight, Weights
from torch_impl.optimizers import KerasOptimizer
from torch_impl.trainer.accumulation import Accumulator, Windows
from torch_impl.trainer.hooks import TrainerHooks, parameters_of
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.optimizer import ACCUMULATOR, AVERAGE, nadam_momenta
from twinrun.shared.model.recipe import SCHEDULER_EXHAUSTED, schedule_length
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.checkpoints import require_same_optimizer

_MAX_UPDATED_VALUES = 2 * 10**10
"""Limits weights times steps, in case a step without gradients still touches every weight."""


class Updater:
    """Steps an optimizer, and its scheduler after each `every` steps. Saves and restores them.

    With `counts_updates`, a step in which `hooks` only accumulate leaves the scheduler alone.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Weights,
        hooks: TrainerHooks | None = None,
        scheduler: Any = None,
        every: int = 1,
        counts_updates: bool = False,
    ) -> None:
        self.optimizer = optimizer
        self._native_kind = f"PyTorch's {type(optimizer).__name__}"
        self.kind = kind_of(optimizer) or self._native_kind
        self._weights = weights
        self._scheduler = scheduler
        self._every = every
        self._counts_updates = counts_updates
        self.hooks = hooks
        self._windows = hooks.windows if hooks else Windows()
        self._accumulator = Accumulator(parameters_of(optimizer), self._windows)
        self.record_rates()

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def record_rates(self) -> None:
        """Remembers a step's learning rates, which the scheduler changes after it."""
        self._last_rates = self.rates()

    def set_rates(self, rates: Sequence[float | Tensor]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def apply(self) -> None:
        """Clips the gradients, and steps the optimizer."""
        if self.hooks and not self.hooks.deferred:
            self.hooks.before_update(self.optimizer)
        if self.hooks:
            self.hooks.step(self.optimizer)
        else:
            self.optimizer.step()

    def update(self, step: int, apply: Callable[[], None] | None = None) -> float:
        """Returns the first group's learning rate. `apply` stands in for the method."""
        rate = self.rates()[0]
        if self._accumulator.add(step):
            self.record_rates()
            (apply or self.apply)()
        self._advance_schedule(step)
        if self.hooks:
            self.hooks.after_batch(self.optimizer, step)
        return rate

    def without_schedule(self) -> "Updater":
        return Updater(self.optimizer, self._weights, self.hooks)

    def finalize(self) -> None:
        """With `use_ema`, replaces the weights with their averages, as `fit` does at its end."""
        if follows_keras(self.optimizer):
            self.optimizer.finalize_variable_values()

    def neutral_state(self) -> Tensors:
        return {
            name: weight.read(select) if scale == 1 else weight.read(select) * scale
            for name, weight, select, scale in self._slots()
        }

    def native_state(self) -> Tensors:
        return {name: to_array(holder[key]) for name, holder, key in self._native()}

    def restore(self, state: TrainingState, planned_rate: float | None) -> None:
        """Sets the weights and the optimizer's state, and replays the scheduler up to the step."""
        # A weight that has never had a gradient has no slots.
        sums = (f"/{ACCUMULATOR}",) if self._accumulator.sums else ()
        of_optimizer = (name for name in state.optimizer if not name.endswith(sums))
        with_slots = {name.rpartition("/")[0] for name in of_optimizer} or self._weights
        idle = {t for name, w in self._weights.items() if name not in with_slots for t in w.tensors}
        for parameter in parameters_of(self.optimizer):
            trained = parameter.requires_grad and parameter not in idle
            parameter.grad = torch.zeros_like(parameter) if trained else None
        if updates := self._windows.updates_in(state.step):
            self.optimizer.step()  # An optimizer makes its slots in its first step.
        for step in range(1, state.step + 1) if self._scheduler else ():
            if self._windows.ends_at(step):
                self.record_rates()
            self._advance_schedule(step)
        if planned_rate is not None:
            self._last_rates = [planned_rate] * len(self.optimizer.param_groups)
        # An older checkpoint of Adamax, NAdam or Adagrad holds all their state natively.
        all_native = state.optimizer_kind == self._native_kind
        kind, neutral = (self._native_kind, []) if all_native else (self.kind, [*self._slots()])
        require_same_optimizer(state, kind, {name for name, *_ in neutral})
        for name, weight in self._weights.items():
            weight.write(state.weights[name])
        for name, weight, select, scale in neutral:
            weight.write(state.optimizer[name] / (scale or 1), select)
        self._set_counters(updates)
        for name, holder, key in self._native():
            if name in state.native:
                assign(holder, key, state.native[name])

    def consume_schedule(self, steps: int) -> np.ndarray:
        """Runs through the schedule, using it up. Returns a row of rates for each group."""
        # A user's `step` may set the rate itself, so it is called too, without gradients.
        user_steps = 0
        if has_users_step(self.optimizer):
            self.optimizer.zero_grad()
            user_steps = _MAX_UPDATED_VALUES // sum(
                each.numel() for each in parameters_of(self.optimizer)
            )
        if not (self._scheduler or user_steps):
            return np.array([self.rates()] * (steps + 1)).T
        rates = []
        sets_its_rate = False
        with warnings.catch_warnings(action="ignore"):  # A scheduler warns if it steps first.
            declared: Any = getattr(self._scheduler, "state_dict", dict)()
            every = self._every * (self._windows.size if self._counts_updates else 1)
            for step in range(1, max(steps, schedule_length(declared, every)) + 1):
                planned = self.rates()
                if step <= user_steps:
                    try:
                        if self._windows.ends_at(step):
                            self.optimizer.step()
                    except (TypeError, AttributeError):  # It cannot do without gradients.
                        user_steps = 0
                elif sets_its_rate:
                    break
                rates.append(self.rates())
                sets_its_rate |= rates[-1] != planned
                try:
                    self._advance_schedule(step)
                except SCHEDULER_EXHAUSTED:
                    break
        return np.array(rates).T

    def _advance_schedule(self, finished_step: int) -> None:
        due = self._scheduler and finished_step % self._every == 0
        if due and (not self._counts_updates or self._windows.ends_at(finished_step)):
            self._scheduler.step()

    def _set_counters(self, step: int) -> None:
        """Sets the state that follows from the number of steps taken."""
        optimizer = self.optimizer
        if follows_keras(optimizer):
            optimizer.set_iterations(step)
            return
        for group in optimizer.param_groups:
            counters = {"step": np.array(step)}
            if isinstance(optimizer, torch.optim.NAdam):
                momenta = nadam_momenta(float(group["betas"][0]), step, group["momentum_decay"])
                counters["mu_product"] = np.array(momenta.prod())
            for held in (optimizer.state.get(each, {}) for each in group["params"]):
                for key in counters.keys() & held.keys():
                    assign(held, key, counters[key])

    def _slots(self) -> Iterator[tuple[str, Weight, Selector | None, float]]:
        """Yields each slot's neutral name, weight, selector and factor to Keras's scale."""

        def selector(key: str) -> Selector:
            # PyTorch's SGD has a sparse momentum for a sparse gradient, until it is restored.
            return lambda parameter: self.optimizer.state[parameter][key].to_dense()

        if not kind_of(self.optimizer):
            return
        groups = zip(self.optimizer.param_groups, self._last_rates, strict=True)
        rates = {parameter: rate for group, rate in groups for parameter in group["params"]}
        for name, weight in self._weights.items():
            if weight.trained and all(tensor in rates for tensor in weight.trained):
                first = weight.trained[0]
                if first in (sums := self._accumulator.sums):
                    yield f"{name}/{ACCUMULATOR}", weight, sums.__getitem__, 1
                for slot, key, scale in slots(self.optimizer, first, rates[first]):
                    if slot == AVERAGE:
                        yield f"{name}/{slot}", self._average_of(weight), None, scale
                    else:
                        yield f"{name}/{slot}", weight, selector(key), scale

    def _average_of(self, weight: Weight) -> Weight:
        """The terms of a sum share their other slots, but each has an average of its own."""
        terms = weight.tensors
        if weight.join == "sum":  # A write goes to the first, which must be a trained one.
            terms = tuple(sorted(terms, key=lambda term: not term.requires_grad))
        held = (self.optimizer.state.get(term, {}).get(AVERAGE) for term in terms)
        averages = (
            t.detach().clone() if a is None else a for t, a in zip(terms, held, strict=True)
        )
        return replace(weight, tensors=tuple(averages))

    def _native(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yields the state with no exact neutral form: its checkpoint name, dictionary and key."""
        for index, total in enumerate(self._accumulator.sums.values()):
            yield f"torch/trainer/{index}/{ACCUMULATOR}", {ACCUMULATOR: total}, ACCUMULATOR
        if follows_keras(self.optimizer):
            for name, weight in self._weights.items():
                is_sum = weight.join == "sum" and len(weight.tensors) > 1
                for index, term in enumerate(weight.tensors if is_sum else ()):
                    if AVERAGE in (held := self.optimizer.state.get(term, {})):
                        yield f"torch/optimizer/{name}/{index}/{AVERAGE}", held, AVERAGE
            return
        for number, group in enumerate(self.optimizer.param_groups):
            holders = [group, *(self.optimizer.state.get(each, {}) for each in group["params"])]
            for index, holder in enumerate(holders):
                for key, value in holder.items():
                    if isinstance(value, Tensor | int | float) and (key != "lr" or index):
                        yield f"torch/optimizer/{number}/{index}/{key}", holder, key


def has_users_step(optimizer: Optimizer) -> bool:
    """Whether its `step` is neither PyTorch's, nor `KerasOptimizer`'s or an unchanged copy."""
    step = type(optimizer).step
    codes = (inspect.unwrap(each).__code__ for each in (step, KerasOptimizer.step))
    is_keras_step = (
        len(
            {
                (x.co_code, x.co_names, repr([c for c in x.co_consts if not inspect.iscode(c)]))
                for x in codes
            }
        )
        == 1
    )
    return not (is_keras_step or step.__module__.startswith("torch."))


def to_array(value: Tensor | float) -> np.ndarray:
    return np.array(value.detach().to_dense().cpu().numpy() if isinstance(value, Tensor) else value)


def assign(holder: dict[str, Any], key: str, value: np.ndarray) -> None:
    if isinstance(holder[key], Tensor):
        holder[key].detach().copy_(torch.tensor(value).reshape(holder[key].shape))
    else:
        holder[key] = value.item()
