"""The optimizers of both frameworks in NumPy, to find which one reproduces an observed update."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.model.optimizer import (
    ACCUMULATOR,
    AVERAGE,
    CLIPS,
    Clip,
    OptimizerSettings,
    nadam_momenta,
)

_USUAL_IN_ADAM = {"beta_1": (0.9,), "beta_2": (0.999, 0.99), "epsilon": (1e-7, 1e-8)}
_USUAL_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    "adam": {**_USUAL_IN_ADAM},
    "adamax": {**_USUAL_IN_ADAM},
    "nadam": {**_USUAL_IN_ADAM, "momentum_decay": (1.0, 0.004)},
    "adagrad": {"initial_accumulator_value": (0.1, 0.0), "epsilon": (1e-7, 1e-10)},
    "adadelta": {"rho": (0.95, 0.9), "epsilon": (1e-7, 1e-6)},
    "rmsprop": {"rho": (0.9, 0.99), "epsilon": (1e-7, 1e-8), "momentum": (0.0, 0.9)},
    "sgd": {"momentum": (0.0, 0.9), "nesterov": (False, True)},
}
EPSILON_PLACES = {
    "adam": {"keras": "before the bias correction", "torch": "after the bias correction"},
    "adamax": {"keras": "after the maximum", "torch": "to the gradient inside the maximum"},
    "adagrad": {"keras": "inside the root", "torch": "outside the root"},
    "rmsprop": {"keras": "inside the root", "torch": "outside the root"},
}
"""Where each style adds epsilon, in the formulas in which the styles differ."""
_USUAL_LIMITS = (1.0, 0.5, 5.0)
_SUBSAMPLE_SIZE = 512


@dataclass(frozen=True)
class Formula:
    """An optimizer's update rule for one tensor, apart from the learning rate."""

    kind: str
    beta_1: float = 0.0
    beta_2: float = 0.0
    rho: float = 0.0
    epsilon: float = 0.0
    epsilon_style: str = "keras"
    """Where epsilon is added: see `EPSILON_PLACES`."""
    momentum: float = 0.0
    momentum_style: str = "keras"
    """Whether the rate is inside the momentum, as in Keras."""
    momentum_decay: float = 1.0
    """How fast Nadam's momentum warms up. Only PyTorch lets it be set."""
    initial_accumulator_value: float = 0.0
    lr_decay: float = 0.0
    """PyTorch's Adagrad lowers its own rate by this."""
    nesterov: bool = False
    amsgrad: bool = False
    centered: bool = False
    weight_decay: float = 0.0
    decoupled: bool = True
    clip: Clip | None = None
    gradient_accumulation_steps: int | None = None
    use_ema: bool = False
    ema_momentum: float = 0.0
    ema_overwrite_frequency: int | None = None
    trained_biases: int = 1
    """How many trained tensors add up to this one: an LSTM's bias in PyTorch has two."""

    @classmethod
    def declared(
        cls, settings: OptimizerSettings, trained_biases: int, fallback: "Formula | None" = None
    ) -> "Formula":
        """An optimizer of an unknown class is taken for `fallback` in all that it leaves unsaid."""
        options = settings.options
        base = fallback if fallback and settings.follows is None else cls(settings.kind)
        said: dict[str, Any] = {f.name: options[f.name] for f in fields(cls) if f.name in options}
        if clip := next(((name, options[name]) for name in CLIPS if options.get(name)), None):
            said["clip"] = clip
        if settings.follows:
            said |= {"epsilon_style": settings.follows, "momentum_style": settings.follows}
        said |= {"decoupled": settings.decoupled, "trained_biases": trained_biases}
        return replace(base, **said).normalized()

    def with_fields_of(self, other: "Formula", names: Iterable[str]) -> "Formula":
        return replace(self, **{name: getattr(other, name) for name in names})

    @property
    def known(self) -> bool:
        return self.kind in _USUAL_VALUES

    @property
    def is_plain_sgd(self) -> bool:
        """Whether decay that is added to the gradient is the same as decoupled decay."""
        return self.kind == "sgd" and not (self.momentum or self.clip)

    def normalized(self) -> "Formula":
        """The same formula, with one spelling for the choices that have no effect."""
        return replace(
            self,
            epsilon_style=self.epsilon_style if self.kind in EPSILON_PLACES else "keras",
            momentum_style=self.momentum_style if self.momentum else "keras",
            nesterov=self.nesterov and bool(self.momentum),
            decoupled=self.decoupled or not self.weight_decay or self.is_plain_sgd,
            gradient_accumulation_steps=self.gradient_accumulation_steps or None,
            ema_overwrite_frequency=self.ema_overwrite_frequency or None,
        )

    def differences(self, other: "Formula") -> list[str]:
        def apart(one: Any, another: Any) -> bool:
            if isinstance(one, float):
                return not math.isclose(one, another, rel_tol=2.0**-23)
            if isinstance(one, tuple) and isinstance(another, tuple):
                return any(map(apart, one, another))
            return bool(one != another)

        return [name for name, value in vars(self).items() if apart(value, getattr(other, name))]

    def variants(self, reference: "Formula") -> Iterator["Formula"]:
        """This formula first, then others that a port might really use, the nearest first."""
        limits = [reference.clip[1]] if reference.clip else _USUAL_LIMITS
        options = _USUAL_VALUES[self.kind] | {
            "epsilon_style": ("keras", "torch"),
            "momentum_style": ("keras", "torch"),
            "weight_decay": (0.0,),
            "decoupled": (True, False),
            "clip": (None, *itertools.product(CLIPS, limits)),
        }
        choices = [{getattr(self, n), getattr(reference, n), *options[n]} for n in options]
        every = {
            replace(self, **dict(zip(options, values, strict=True))).normalized()
            for values in itertools.product(*choices)
        }
        yield from sorted(
            every, key=lambda f: (len(f.differences(self)), len(f.differences(reference)), repr(f))
        )


@dataclass(frozen=True)
class StepInput:
    """A weight and its gradient before an update, with the norms that clipping needs.

    Under accumulation those are the norms of the mean gradient since the last update.
    """

    weight: np.ndarray
    gradient: np.ndarray
    norm: float
    global_norm: float


def subsample(tensor: np.ndarray) -> np.ndarray:
    """A few hundred of its elements, which are enough to tell one formula from another."""
    return tensor.ravel()[:: max(1, tensor.size // _SUBSAMPLE_SIZE) | 1].copy()


class Simulation:
    """Applies a formula to one tensor, or to a sample of its elements, step after step."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._steps = 0
        self._updates = 0
        """Fewer than the steps, if gradients are accumulated."""
        self._held: Tensors = {}
        self._rate = 0.0
        self._overwrote = False

    @property
    def slots(self) -> Tensors:
        """The optimizer's state, in Keras's scale."""
        formula = self._formula
        if formula.momentum_style == "keras" or "momentum" not in self._held:
            return self._held
        sign = -1 if formula.kind == "sgd" else 1
        return self._held | {"momentum": self._held["momentum"] * sign * self._rate}

    def update(self, given: StepInput, rate: float) -> np.ndarray:
        """Takes one step, and returns the change in the weight."""
        earlier_updates = self._updates
        self._steps += 1
        gradient = self._accumulated(given.gradient)
        change = np.zeros(given.weight.shape)
        if gradient is not None:
            change = self._apply(replace(given, gradient=gradient), rate)
        formula = self._formula
        if not formula.use_ema:
            return change
        keep = formula.ema_momentum if earlier_updates else 0.0
        average = self._accumulate(AVERAGE, keep, (1 - keep) * (given.weight + change))
        frequency = formula.ema_overwrite_frequency
        self._overwrote = bool(frequency and (earlier_updates + 1) % frequency == 0)
        return average - given.weight if self._overwrote else change

    def adopt_rounding(self, weight: np.ndarray) -> None:
        """If the last step overwrote the weight, takes the real result as the average.

        The real average is rounded at each step, and over many would drift away from this one.
        """
        if self._overwrote:
            self._held[AVERAGE] = weight.astype(np.float64)

    def _accumulated(self, gradient: np.ndarray) -> np.ndarray | None:
        """The mean gradient since the last update, or None if the next is not yet due."""
        if not (steps := self._formula.gradient_accumulation_steps):
            return gradient
        total = self._accumulate(ACCUMULATOR, 1.0, gradient)
        if self._steps % steps:
            return None
        self._held[ACCUMULATOR] = np.zeros_like(total)
        return total / steps

    def _apply(self, given: StepInput, rate: float) -> np.ndarray:
        formula = self._formula
        gradient = self._clipped(given)
        self._updates += 1
        self._rate = rate
        decay = formula.weight_decay * given.weight
        if not formula.decoupled:
            gradient = gradient + decay
            decay = np.zeros_like(decay)
        change = getattr(self, f"_{formula.kind}")(gradient.astype(np.float64), rate)
        return np.asarray(formula.trained_biases * change - rate * decay)

    def _clipped(self, given: StepInput) -> np.ndarray:
        if not self._formula.clip:
            return given.gradient
        how, limit = self._formula.clip
        if how == "clipvalue":
            return np.clip(given.gradient, -limit, limit)
        norm = given.norm if how == "clipnorm" else given.global_norm
        return given.gradient * (limit / max(norm, limit))

    def _accumulate(self, slot: str, keep: float, term: np.ndarray) -> np.ndarray:
        self._held[slot] = keep * self._held.get(slot, 0.0) + term
        return self._held[slot]

    def _sgd(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        formula = self._formula
        if not formula.momentum:
            return -rate * gradient
        inside, outside = (-rate, 1.0) if formula.momentum_style == "keras" else (1.0, -rate)
        velocity = self._accumulate("momentum", formula.momentum, inside * gradient)
        ahead = formula.momentum * velocity + inside * gradient
        return outside * (ahead if formula.nesterov else velocity)

    def _adam(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        formula = self._formula
        mean = self._accumulate("momentum", formula.beta_1, (1 - formula.beta_1) * gradient)
        square = self._accumulate("velocity", formula.beta_2, (1 - formula.beta_2) * gradient**2)
        if formula.amsgrad:
            square = np.maximum(self._held.get("max_velocity", 0.0), square)
            self._held["max_velocity"] = square
        root = math.sqrt(1 - formula.beta_2**self._updates)
        epsilon = formula.epsilon * (root if formula.epsilon_style == "torch" else 1)
        corrected = rate * root / (1 - formula.beta_1**self._updates)
        return np.asarray(-corrected * mean / (np.sqrt(square) + epsilon))

    def _adamax(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        formula = self._formula
        epsilon = formula.epsilon
        inside, outside = (0.0, epsilon) if formula.epsilon_style == "keras" else (epsilon, 0.0)
        mean = self._accumulate("momentum", formula.beta_1, (1 - formula.beta_1) * gradient)
        norm = np.maximum(formula.beta_2 * self._held.get("norm", 0.0), np.abs(gradient) + inside)
        self._held["norm"] = norm
        return np.asarray(-rate / (1 - formula.beta_1**self._updates) * mean / (norm + outside))

    def _nadam(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        formula = self._formula
        mean = self._accumulate("momentum", formula.beta_1, (1 - formula.beta_1) * gradient)
        square = self._accumulate("velocity", formula.beta_2, (1 - formula.beta_2) * gradient**2)
        momenta = nadam_momenta(formula.beta_1, self._updates + 1, formula.momentum_decay)
        ahead = momenta[-1] * mean / (1 - momenta.prod())
        ahead += (1 - momenta[-2]) * gradient / (1 - momenta[:-1].prod())
        root = np.sqrt(square / (1 - formula.beta_2**self._updates))
        return np.asarray(-rate * ahead / (root + formula.epsilon))

    def _adagrad(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        formula = self._formula
        initial = formula.initial_accumulator_value if self._updates == 1 else 0.0
        square = self._accumulate("accumulator", 1.0, initial + gradient**2)
        rate /= 1 + (self._updates - 1) * formula.lr_decay
        return np.asarray(-rate * gradient / self._root(square))

    def _root(self, square: np.ndarray) -> np.ndarray:
        epsilon = self._formula.epsilon
        inside = self._formula.epsilon_style == "keras"
        return np.asarray(np.sqrt(square + epsilon) if inside else np.sqrt(square) + epsilon)

    def _adadelta(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        rho = self._formula.rho
        epsilon = self._formula.epsilon
        square = self._accumulate("accumulated_grad", rho, (1 - rho) * gradient**2)
        past = self._held.get("accumulated_delta", 0.0)
        delta = -gradient * np.sqrt((past + epsilon) / (square + epsilon))
        self._accumulate("accumulated_delta", rho, (1 - rho) * delta**2)
        return np.asarray(rate * delta)

    def _rmsprop(self, gradient: np.ndarray, rate: float) -> np.ndarray:
        formula = self._formula
        rho = formula.rho
        square = self._accumulate("velocity", rho, (1 - rho) * gradient**2)
        if formula.centered:
            square = square - self._accumulate("average_gradient", rho, (1 - rho) * gradient) ** 2
        scaled = gradient / self._root(square)
        if not formula.momentum:
            return np.asarray(-rate * scaled)
        inside, outside = (rate, 1.0) if formula.momentum_style == "keras" else (1.0, rate)
        return -outside * self._accumulate("momentum", formula.momentum, inside * scaled)
