"""Keras's remaining optimizers."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_impl.compat import foreach
from torch_impl.optimizers.base import Group, KerasOptimizer, Slots, Tensors, as_keras_rounds
from torch_impl.sparse import add_squares, to_dense

State = dict[str, Tensor]


class Gradient(NamedTuple):
    """A dense gradient and its square. Keras squares a sparse one's rows before it sums them."""

    values: Tensor
    squares: Tensor


class PerTensorOptimizer(KerasOptimizer):
    """An optimizer whose formula updates one tensor at a time."""

    def update(
        self, group: Group, state: State, weight: Tensor, gradient: Gradient, step: int
    ) -> None:
        raise NotImplementedError

    def _update(self, group: Group, parameters: Tensors, gradients: Tensors, slots: Slots) -> None:
        step = self.count_update(parameters)
        if group.get("stacked"):
            self._update_stacked(group, parameters, torch.stack(gradients), slots, step)
            return
        for weight, gradient in zip(parameters, gradients, strict=True):
            squares = torch.zeros_like(weight)
            add_squares([squares], [gradient])
            dense = Gradient(to_dense(gradient, weight), squares)
            self.update(group, self.state[weight], weight, dense, step)

    def _update_stacked(
        self, group: Group, rows: Tensors, gradient: Tensor, slots: Slots, step: int
    ) -> None:
        weight = torch.stack(rows)
        state = self.state[rows[0]] | {name: torch.stack(each) for name, each in slots.items()}
        self.update(group, state, weight, Gradient(gradient, gradient.square()), step)
        foreach.copy_(rows, list(weight))
        for name, each in slots.items():
            foreach.copy_(each, list(state.pop(name)))
        self.state[rows[0]].update(state)


class Lion(PerTensorOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        **common: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "beta_1": beta_1, "beta_2": beta_2}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"momentum": 0.0}

    def update(
        self, group: Group, state: State, weight: Tensor, gradient: Gradient, step: int
    ) -> None:
        momentum = state["momentum"]
        ahead = gradient.values.lerp(momentum, as_keras_rounds(group["beta_1"]))
        weight.sub_(ahead.sign(), alpha=group["lr"])
        momentum.lerp_(gradient.values, 1 - as_keras_rounds(group["beta_2"]))


def _adam_direction(
    state: State, gradient: Gradient, betas: tuple[float, float], step: int
) -> tuple[Tensor, Tensor, float]:
    """Updates both averages. Gives the corrected momentum, the velocity and its correction."""
    state["momentum"].lerp_(gradient.values, 1 - betas[0])
    state["velocity"].lerp_(gradient.squares, 1 - betas[1])
    first, second = (1 - as_keras_rounds(beta) ** step for beta in betas)
    return state["momentum"] / first, state["velocity"], second


class Lamb(PerTensorOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(params, settings, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"momentum": 0.0, "velocity": 0.0}

    def update(
        self, group: Group, state: State, weight: Tensor, gradient: Gradient, step: int
    ) -> None:
        betas = group["beta_1"], group["beta_2"]
        momentum, velocity, correction = _adam_direction(state, gradient, betas, step)
        change = momentum / ((velocity / correction).sqrt() + group["epsilon"])
        ratio = (weight.norm() / change.norm()).nan_to_num(0, 0)
        weight.sub_(torch.where(ratio > 0, ratio, 1) * change, alpha=group["lr"])


class Ftrl(PerTensorOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        **common: Any,
    ) -> None:
        settings = {
            "lr": lr,
            "power": -learning_rate_power,
            "initial_accumulator_value": initial_accumulator_value,
            "l1_strength": l1_regularization_strength,
            "l2_strength": l2_regularization_strength,
            "shrinkage": l2_shrinkage_regularization_strength,
            "beta": beta,
        }
        super().__init__(params, settings, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"accumulator": as_keras_rounds(group["initial_accumulator_value"]), "linear": 0.0}

    def update(
        self, group: Group, state: State, weight: Tensor, gradient: Gradient, step: int
    ) -> None:
        before = state["accumulator"] ** group["power"]
        after = state["accumulator"].add_(gradient.squares) ** group["power"]
        state["linear"] += (
            gradient.values + (2 * group["shrinkage"] - (after - before) / group["lr"]) * weight
        )
        quadratic = (after + group["beta"]) / group["lr"] + 2 * group["l2_strength"]
        clipped = state["linear"].clamp(-group["l1_strength"], group["l1_strength"])
        weight.copy_((clipped - state["linear"]) / quadratic)


class Adafactor(PerTensorOptimizer):
    """It factors a kernel's squares by its inputs and outputs, which are its first two axes.

    A group may give the `shape` in which to view its tensors, and the two `factored` axes.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 1e-3,
        clip_threshold: float = 1.0,
        relative_step: bool = True,  # Keras limits the rate with either value.
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "beta_2_decay": beta_2_decay, "clip_threshold": clip_threshold}
        super().__init__(params, settings | {"epsilons": (epsilon_1, epsilon_2)}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {}

    def update(
        self, group: Group, state: State, weight: Tensor, gradient: Gradient, step: int
    ) -> None:
        def average(name: str, value: Tensor) -> Tensor:
            held = state.setdefault(name, torch.zeros_like(value))
            return held.lerp_(value, step ** group["beta_2_decay"])

        squares = gradient.squares.reshape(group.get("shape", weight.shape)) + group["epsilons"][0]
        if squares.ndim < 2:
            velocity = average("velocity", squares)
        else:
            one, other = group.get("factored", (0, 1))
            rows = average("rows", squares.mean(one, True))
            velocity = rows / rows.mean(other, True) * average("columns", squares.mean(other, True))
        velocity = velocity.reshape_as(weight)
        change = gradient.values / velocity.sqrt()
        change /= ((gradient.squares / velocity).mean().sqrt() / group["clip_threshold"]).clamp(
            min=1
        )
        size = weight.square().mean().sqrt().clamp(min=group["epsilons"][1])
        weight.sub_(size * change, alpha=min(group["lr"], step**-0.5))


class Muon(PerTensorOptimizer):
    """Orthogonalizes each matrix's momentum. Other tensors, and a `use_adam` group, get AdamW.

    A group may give the `shape` of the matrices that its tensors are in Keras.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        adam_beta_1: float = 0.9,
        adam_beta_2: float = 0.999,
        adam_weight_decay: float | None = 0.004,
        epsilon: float = 1e-7,
        weight_decay: float | None = 0.004,
        muon_a: float = 3.4445,
        muon_b: float = -4.775,
        muon_c: float = 2.0315,
        adam_lr_ratio: float = 1,
        momentum: float = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float | None = 0.2,
        **common: Any,
    ) -> None:
        settings = {
            "lr": lr,
            "adam_betas": (adam_beta_1, adam_beta_2),
            "adam_weight_decay": adam_weight_decay,
            "adam_lr_ratio": adam_lr_ratio,
            "epsilon": epsilon,
            "polynomial": (muon_a, muon_b, muon_c),
            "momentum": momentum,
            "ns_steps": ns_steps,
            "nesterov": nesterov,
            "rms_rate": rms_rate,
            "use_adam": False,
        }
        super().__init__(params, settings, weight_decay or 0.0, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"momentum": 0.0, "velocity": 0.0}

    def _uses_adam(self, group: Group, weight: Tensor) -> bool:
        is_matrix = weight.ndim == 2 or "shape" in group or "stacked" in group
        return group["use_adam"] or not is_matrix

    def shrink(self, group: Group, parameters: Tensors) -> None:
        for weight in parameters:
            name = "adam_weight_decay" if self._uses_adam(group, weight) else "weight_decay"
            weight.mul_(1 - group["lr"] * as_keras_rounds(group[name] or 0))

    def update(
        self, group: Group, state: State, weight: Tensor, gradient: Gradient, step: int
    ) -> None:
        if self._uses_adam(group, weight):
            mean, velocity, correction = _adam_direction(state, gradient, group["adam_betas"], step)
            rate = group["lr"] * group["adam_lr_ratio"] * math.sqrt(correction)
            weight.addcdiv_(mean, velocity.sqrt() + group["epsilon"], value=-rate)
            return
        momentum = state["momentum"].mul_(group["momentum"]).add_(gradient.values)
        x = gradient.values + group["momentum"] * momentum if group["nesterov"] else momentum
        x = x.reshape(group.get("shape", x.shape)) / (x.norm() + 1e-7)
        a, b, c = group["polynomial"]
        for _ in range(group["ns_steps"]):
            gram = x.T @ x
            x = a * x + x @ (b * gram + c * gram @ gram)
        scale = 1 if group["rms_rate"] is None else group["rms_rate"] * math.sqrt(max(x.shape))
        weight.sub_(x.reshape_as(weight), alpha=group["lr"] * scale)


class ScheduleFreeAdamW(PerTensorOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.0025,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        warmup_steps: int = 0,
        **common: Any,
    ) -> None:
        settings = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(params, settings | {"warmup_steps": warmup_steps}, **common)

    def _initial_slots(self, group: Group) -> dict[str, float]:
        return {"velocity": 0.0}

    def shrink(self, group: Group, parameters: Tensors) -> None:
        for weight in parameters:  # The iterate starts from the weights before any decay.
            if "iterate" not in self.state[weight]:
                self.state[weight]["iterate"] = weight.clone()
        super().shrink(group, parameters)

    def update(
        self, group: Group, state: State, weight: Tensor, gradient: Gradient, step: int
    ) -> None:
        iterate = state["iterate"]
        beta_1 = as_keras_rounds(group["beta_1"])
        beta_2 = as_keras_rounds(group["beta_2"])
        rate = group["lr"] * min(step / max(group["warmup_steps"], 1), 1)
        velocity = state["velocity"].lerp_(gradient.squares, 1 - beta_2)
        iterate -= (
            rate * gradient.values / ((velocity / (1 - beta_2**step)).sqrt() + group["epsilon"])
        )
        # Keras reads the iterate for the old average only after it has moved.
        average = (weight - (1 - beta_1) * iterate) / beta_1
        weight.copy_(iterate.lerp(average.lerp(iterate, 1 / step), beta_1))
