"""What Keras does around any update formula: accumulation, clipping, decay and averaging."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from torch_impl.compat import foreach
from torch_impl.sparse import to_dense, values_to_clip

Group = dict[str, Any]
Tensors = list[Tensor]
Slots = dict[str, Tensors]
"""By a slot's name, its tensor for each parameter."""


def as_keras_rounds(constant: float) -> float:
    """Keras passes some constants through float32, even in a float64 model."""
    return float(np.float32(constant))


class KerasOptimizer(Optimizer):
    """Applies Keras's common arguments around the formula in a subclass's `_update`.

    Each group counts the calls of `step` under "iterations", so that `state_dict` holds the count.
    An older `state_dict` lacks the keys for averaging and accumulation. The parameters of a group
    that is "stacked" are the rows of one tensor in Keras, as a GRU's two biases are.
    """

    has_keras_formulas = True
    # PyTorch wraps this to hide it from its compiler, whose import takes as long as PyTorch's own.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)

    def __init__(
        self,
        params: ParamsT,
        settings: Group,
        weight_decay: float = 0.0,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        clipvalue: float | None = None,
        l2: float = 0.0,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
    ) -> None:
        clips = {"clipnorm": clipnorm, "global_clipnorm": global_clipnorm, "clipvalue": clipvalue}
        if sum(value is not None for value in clips.values()) > 1:
            raise ValueError("Set only one of clipnorm, global_clipnorm and clipvalue.")
        if use_ema and not 0 <= ema_momentum <= 1:
            raise ValueError(f"ema_momentum must be from 0 to 1, not {ema_momentum}.")
        if use_ema:
            _require_count("ema_overwrite_frequency", ema_overwrite_frequency, least=1)
        _require_count("gradient_accumulation_steps", gradient_accumulation_steps, least=2)
        common = {
            "weight_decay": weight_decay,
            "l2": l2,
            "use_ema": use_ema,
            "ema_momentum": ema_momentum,
            "ema_overwrite_frequency": ema_overwrite_frequency,
            "gradient_accumulation_steps": gradient_accumulation_steps,
        }
        super().__init__(params, settings | common | clips)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        iterations = 1 + max(group.get("iterations", 0) for group in self.param_groups)
        with torch.no_grad():
            due = []
            for group in self.param_groups:
                group["iterations"] = iterations
                parameters = [each for each in group["params"] if each.grad is not None]
                slots = self._slots(group, parameters)
                _add_penalty(group, parameters)
                if self._accumulate(group, parameters) and parameters:
                    due.append((group, parameters, slots))
            if (limit := self.defaults["global_clipnorm"]) and due:
                _limit_norm([each.grad for _, parameters, _ in due for each in parameters], limit)
            for group, parameters, slots in due:
                self._step_group(group, parameters, slots)
            for group in self.param_groups:
                self._average_weights(group)
        return loss

    def finalize_variable_values(self) -> None:
        """With `use_ema`, replaces the weights with their averages, as `fit` does at its end."""
        with torch.no_grad():
            for group in self.param_groups:
                if averages := self._held(group, "average"):
                    foreach.copy_(list(averages), list(averages.values()))

    def set_iterations(self, iterations: int) -> None:
        """Sets the counters to what they are after so many calls of `step`."""
        for group in self.param_groups:
            group["iterations"] = iterations
            for parameter in (each for each in group["params"] if each in self.state):
                self.state[parameter]["step"] = iterations // _steps_per_update(group)

    def clipped_together(self, parameters: Tensors) -> Iterator[Tensors]:
        """Yields the groups of gradients that `clipnorm` treats as one tensor."""
        return ([gradient] for gradient in _gradients(parameters))

    def _initial_slots(self, group: Group) -> dict[str, float]:
        """The formula's slots by neutral name, each with the value that it starts from."""
        raise NotImplementedError

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        raise NotImplementedError

    def count_update(self, parameters: Tensors) -> int:
        """For `_update`: counts this update, and returns its number, from 1."""
        step: int = 1 + max(self.state[parameter].get("step", 0) for parameter in parameters)
        for parameter in parameters:
            self.state[parameter]["step"] = step
        return step

    def _slots(self, group: Group, parameters: Tensors) -> Slots:
        """Returns the formula's slots. A parameter gets all its state with its first gradient."""
        of_formula = self._initial_slots(group)
        initial = dict(of_formula)
        if _steps_per_update(group) > 1:
            initial["gradient_accumulator"] = 0.0
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            for name, value in initial.items():
                if name not in state:
                    state[name] = torch.full_like(parameter, value)
            if group.get("use_ema") and "average" not in state:
                state["average"] = parameter.detach().clone()
        return {name: [state[name] for state in states] for name in of_formula}

    def _held(self, group: Group, slot: str) -> dict[Tensor, Tensor]:
        """A slot of each parameter that has it, with or without a gradient in this step."""
        return {p: self.state[p][slot] for p in group["params"] if slot in self.state.get(p, ())}

    def _accumulate(self, group: Group, parameters: Tensors) -> bool:
        """Says whether an update is due. If so, each gradient is now the mean since the last."""
        steps = _steps_per_update(group)
        if steps == 1:
            return True
        sums = self._held(group, "gradient_accumulator")
        due: bool = group["iterations"] % steps == 0
        for parameter, gradient in zip(parameters, _gradients(parameters), strict=True):
            if due:
                parameter.grad = to_dense(gradient, parameter).add_(sums[parameter]).div_(steps)
            else:
                sums[parameter].add_(gradient)
        for each in sums.values() if due else ():
            each.zero_()
        return due

    def _step_group(self, group: Group, parameters: Tensors, slots: Slots) -> None:
        gradients = _gradients(parameters)
        tensors = [gradients] if group.get("stacked") else self.clipped_together(parameters)
        for together in tensors if group["clipnorm"] else ():
            _limit_norm(together, group["clipnorm"])
        for gradient in gradients if group["clipvalue"] else ():
            values_to_clip(gradient).clamp_(-group["clipvalue"], group["clipvalue"])
        if self.defaults["global_clipnorm"]:
            # Of Keras's three clips this one makes a sparse gradient dense, even within the limit.
            gradients = list(map(to_dense, gradients, parameters))
        self.shrink(group, parameters)
        self._update(group, parameters, gradients, slots)

    def shrink(self, group: Group, parameters: Tensors) -> None:
        """Applies the weight decay, just before `_update`."""
        if decay := group["weight_decay"]:
            foreach.mul_(parameters, 1 - group["lr"] * as_keras_rounds(decay))

    def _average_weights(self, group: Group) -> None:
        """Keras averages in every step, though what it counts here is updates."""
        if not (group.get("use_ema") and (held := self._held(group, "average"))):
            return
        weights = list(held)
        averages = list(held.values())
        earlier_updates = (group["iterations"] - 1) // _steps_per_update(group)
        # Two factors, each rounded to float32, would not add up to 1 and would scale the average.
        foreach.lerp_(averages, weights, 1 - group["ema_momentum"] if earlier_updates else 1.0)
        frequency = group["ema_overwrite_frequency"]
        if frequency and (earlier_updates + 1) % frequency == 0:
            foreach.copy_(weights, averages)


def _require_count(name: str, value: int | None, least: int) -> None:
    if value and not (isinstance(value, int) and value >= least):
        raise ValueError(f"{name} must be None or an integer of at least {least}, not {value}.")


def _steps_per_update(group: Group) -> int:
    return group.get("gradient_accumulation_steps") or 1


def _add_penalty(group: Group, parameters: Tensors) -> None:
    if group["l2"] and parameters:
        for parameter in parameters:  # The penalty's gradient is dense, so the sum is.
            gradient: Any = parameter.grad
            parameter.grad = to_dense(gradient, parameter)
        foreach.add_(_gradients(parameters), parameters, alpha=2 * group["l2"])


def _gradients(parameters: Tensors) -> Tensors:
    """Returns the gradients, dense ones with their parameters' strides, as the kernels need."""
    found = []
    for parameter in parameters:
        gradient: Any = parameter.grad
        if not gradient.is_sparse and gradient.stride() != parameter.stride():
            gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
        found.append(gradient)
    return found


def _limit_norm(gradients: list[Tensor], limit: float) -> None:
    values = [values_to_clip(gradient) for gradient in gradients]
    norm = torch.nn.utils.get_total_norm(values)
    for each in values:
        each.mul_(limit / norm.clamp(min=limit))
