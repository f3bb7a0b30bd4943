"""Names a loss by finding the formula that gives its value from the model's own outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, softmax

from twinrun.shared.parity.tolerances import NOISE_FACTOR

Trait = Literal[
    "softmax_twice",
    "sigmoid_twice",
    "broadcast",
    "fixed_divisor",
    "class_weight",
    "scaled",
    "summed",
    "label_smoothing",
]
"""A way in which a ported loss often departs from the original."""


@dataclass(frozen=True)
class LossForm:
    """A loss, or a part of one, in words."""

    words: str
    traits: tuple[Trait, ...] = ()

    def __add__(self, other: "LossForm") -> "LossForm":
        return LossForm(self.words + other.words, self.traits + other.traits)

    def __str__(self) -> str:
        return self.words


_Terms = Iterator[tuple[LossForm, np.ndarray]]
"""Formulas, each with the loss that it gives to every sample."""
_Reductions = Iterator[tuple[LossForm, float]]
"""Ways to combine the samples' losses, each with its result."""


def identify(
    outputs: np.ndarray,
    targets: np.ndarray,
    loss: float,
    precision: float,
    ends_in_sigmoid: bool,
    batch_size: int,
) -> LossForm | None:
    outputs = outputs.reshape(len(targets), -1).astype(np.float64)
    with np.errstate(all="ignore"):
        if targets.dtype.kind == "f":
            formulas = dict(_regression(outputs, targets.reshape(outputs.shape)))
        elif outputs.shape[1] == 1:
            formulas = dict(_binary(outputs[:, 0], targets, ends_in_sigmoid))
        else:
            formulas = dict(_classification(outputs, targets, loss))
        for reductions, slack in ((_plain, precision), (_fitted, precision / NOISE_FACTOR)):
            for name, terms in formulas.items():
                for how, value in reductions(terms, targets, loss, batch_size):
                    if abs(value - loss) <= slack * abs(loss):
                        return name + how
    return None


def _plain(terms: np.ndarray, targets: np.ndarray, loss: float, batch_size: int) -> _Reductions:
    yield LossForm(""), terms.mean()
    yield LossForm(", summed and not averaged", ("summed",)), terms.sum()
    fixed = LossForm(f", divided by a fixed batch size of {batch_size}", ("fixed_divisor",))
    yield fixed, terms.mean() * len(terms) / batch_size


def _fitted(terms: np.ndarray, targets: np.ndarray, loss: float, batch_size: int) -> _Reductions:
    """Some number would fit any loss, so only a round one counts, and it must fit closely."""
    factor = float(f"{loss / terms.mean():.2g}")
    yield LossForm(f", times {factor:g}", ("scaled",)), factor * terms.mean()
    for label in np.unique(targets) if targets.dtype.kind != "f" else ():
        own = terms[targets == label]
        rest = terms[targets != label]
        for over_weights, weight in (
            (False, (loss * len(terms) - rest.sum()) / own.sum()),
            (True, (loss * len(rest) - rest.sum()) / (own.sum() - loss * len(own))),
        ):
            weight = float(f"{weight:.3g}")
            divisor = len(rest) + len(own) * (weight if over_weights else 1)
            if weight > 0 and len(rest):
                value = (rest.sum() + weight * own.sum()) / divisor
                yield (
                    LossForm(f", with class {label} weighted by {weight:g}", ("class_weight",)),
                    value,
                )


def _classification(outputs: np.ndarray, labels: np.ndarray, loss: float) -> _Terms:
    def at_label(values: np.ndarray) -> np.ndarray:
        return np.asarray(values[np.arange(len(labels)), labels])

    normalized = outputs.min() >= 0 and np.allclose(outputs.sum(axis=-1), 1)
    probabilities = outputs if normalized else softmax(outputs, axis=-1)
    plain = -np.log(at_label(probabilities))
    uniform = -np.log(probabilities).mean(axis=-1)
    yield LossForm("cross-entropy"), plain
    twice = LossForm("cross-entropy with the softmax applied twice", ("softmax_twice",))
    yield twice, -np.log(at_label(softmax(probabilities, axis=-1)))
    not_logs = LossForm("negative log-likelihood of outputs that are not log-probabilities")
    yield not_logs, -at_label(outputs)
    clipped = np.clip(outputs / outputs.sum(axis=-1, keepdims=True), 1e-7, 1 - 1e-7)
    yield LossForm("cross-entropy that takes logits for probabilities"), -np.log(at_label(clipped))
    # Only a round value counts as found: some smoothing would fit any loss at all.
    smoothing = np.round((loss - plain.mean()) / (uniform.mean() - plain.mean()), 2)
    if 0 < smoothing <= 0.5:
        form = LossForm(f"cross-entropy with label smoothing {smoothing:g}", ("label_smoothing",))
        yield form, (1 - smoothing) * plain + smoothing * uniform


def _binary(outputs: np.ndarray, labels: np.ndarray, probabilities: bool) -> _Terms:
    def entropy(probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(-np.log(np.where(labels == 1, probabilities, 1 - probabilities)))

    form = LossForm("binary cross-entropy")
    if probabilities:
        yield form, entropy(outputs)
        form += LossForm(" with the sigmoid applied twice", ("sigmoid_twice",))
    yield form, entropy(expit(outputs))


def _regression(outputs: np.ndarray, targets: np.ndarray) -> _Terms:
    yield from _distances(np.abs(outputs - targets))
    if outputs.shape[1] == 1:
        for name, terms in _distances(np.abs(outputs - targets.T)):
            yield name + LossForm(" broadcast from (N,1) and (N,) to (N,N)", ("broadcast",)), terms


def _distances(errors: np.ndarray) -> _Terms:
    yield LossForm("squared error"), errors**2
    yield LossForm("half the squared error"), errors**2 / 2
    yield LossForm("absolute error"), errors
    yield LossForm("Huber loss"), np.where(errors < 1, errors**2 / 2, errors - 0.5)
