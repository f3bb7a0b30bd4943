"""The optimizers of both frameworks in NumPy, to find which one reproduces an observed update."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.model.optimizer import CLIPS, OptimizerSettings

Clip = tuple[str, float]

_USUAL_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    "adam": {"beta_1": (0.9,), "beta_2": (0.999, 0.99), "epsilon": (1e-7, 1e-8)},
    "adadelta": {"rho": (0.95, 0.9), "epsilon": (1e-7, 1e-6)},
    "rmsprop": {"rho": (0.9, 0.99), "epsilon": (1e-7, 1e-8), "momentum": (0.0, 0.9)},
    "sgd": {"momentum": (0.0, 0.9), "nesterov": (False, True)},
}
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
    """Where Adam and RMSprop add epsilon."""
    momentum: float = 0.0
    momentum_style: str = "keras"
    """Whether the rate is inside the momentum, as in Keras."""
    nesterov: bool = False
    amsgrad: bool = False
    centered: bool = False
    weight_decay: float = 0.0
    decoupled: bool = True
    clip: Clip | None = None
    gradient_accumulation_steps: int | None = None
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
            epsilon_style=self.epsilon_style if self.kind in ("adam", "rmsprop") else "keras",
            momentum_style=self.momentum_style if self.momentum else "keras",
            nesterov=self.nesterov and bool(self.momentum),
            decoupled=self.decoupled or not self.weight_decay or self.is_plain_sgd,
        )

    def differences(self, other: "Formula") -> list[str]:
        def apart(one: Any, another: Any) -> bool:
            if isinstance(one, float):
                return not math.isclose(one, another, rel_tol=2.0**-23)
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
    """A weight and its gradient before an update, with the norms that clipping needs."""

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
        self._held: Tensors = {}
        self._rate = 0.0

    @property
    def slots(self) -> Tensors:
        """The optimizer's state, in Keras's scale."""
        formula = self._formula
        if formula.momentum_style == "keras":
            return self._held
        sign = -1 if formula.kind == "sgd" else 1
        return self._held | {"momentum": self._held["momentum"] * sign * self._rate}

    def update(self, given: StepInput, rate: float) -> np.ndarray:
        formula = self._formula
        gradient = self._clipped(given)
        self._steps += 1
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
        root = math.sqrt(1 - formula.beta_2**self._steps)
        epsilon = formula.epsilon * (root if formula.epsilon_style == "torch" else 1)
        corrected = rate * root / (1 - formula.beta_1**self._steps)
        return np.asarray(-corrected * mean / (np.sqrt(square) + epsilon))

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
        if formula.epsilon_style == "keras":
            scaled = gradient / np.sqrt(square + formula.epsilon)
        else:
            scaled = gradient / (np.sqrt(square) + formula.epsilon)
        if not formula.momentum:
            return np.asarray(-rate * scaled)
        inside, outside = (rate, 1.0) if formula.momentum_style == "keras" else (1.0, rate)
        return -outside * self._accumulate("momentum", formula.momentum, inside * scaled)
