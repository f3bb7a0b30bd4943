"""Names a loss by finding the formula that gives its value from the model's own outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, softmax, xlogy

from twinrun.shared.model.description import Output
from twinrun.shared.parity.tolerances import NOISE_FACTOR

Trait = Literal[
    "softmax_twice",
    "sigmoid_twice",
    "broadcast",
    "fixed_divisor",
    "weight_divisor",
    "unweighted",
    "ignoring",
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
    described: Output,
    loss: float,
    batch: Mapping[str, np.ndarray],
    precision: float,
    batch_size: int,
) -> LossForm | None:
    targets = batch["targets"]
    outputs = outputs.reshape(len(targets), -1).astype(np.float64)
    classes = (1, *described.shape)[-1]
    probabilities = described.flow.ends_in("sigmoid")
    formulas: dict[LossForm, np.ndarray] = {}
    with np.errstate(all="ignore"):
        if outputs.size == targets.size * classes and classes > 1:
            rows = outputs.reshape(-1, classes)
            labels = targets.ravel().astype(np.int64).clip(0, classes - 1)
            formulas |= _classification(rows, labels[:, None] == np.arange(classes), loss)
        elif outputs.size == targets.size:
            values = targets.reshape(outputs.shape).astype(np.float64)
            formulas |= _regression(outputs, values)
            if values.min() >= 0 and values.max() <= 1:
                formulas |= _binary(outputs, values, probabilities)
                rows = outputs.reshape(-1, classes)
                formulas |= (
                    _classification(rows, values.reshape(rows.shape), loss) if classes > 1 else {}
                )
        for reductions, slack in ((_plain, precision), (_fitted, precision / NOISE_FACTOR)):
            for name, terms in formulas.items():
                for how, value in reductions(
                    terms.reshape(len(targets), -1), batch, loss, batch_size
                ):
                    if abs(value - loss) <= slack * abs(loss):
                        return name + how
    return None


def _plain(
    terms: np.ndarray, batch: Mapping[str, np.ndarray], loss: float, batch_size: int
) -> _Reductions:
    weights = batch.get("weights")
    if weights is not None and weights.size in (len(terms), terms.size):
        weights = np.broadcast_to(weights.reshape(len(terms), -1), terms.shape)
        weighted = (weights * terms).sum()
        yield LossForm(", weighted and divided by the number of samples"), weighted / terms.size
        by_weights = LossForm(
            ", weighted and divided by the sum of the weights", ("weight_divisor",)
        )
        yield by_weights, weighted / weights.sum()
        yield LossForm(", without the weights", ("unweighted",)), terms.mean()
    yield LossForm(""), terms.mean()
    yield LossForm(", summed and not averaged", ("summed",)), terms.sum()
    fixed = LossForm(f", divided by a fixed batch size of {batch_size}", ("fixed_divisor",))
    yield fixed, terms.mean() * len(terms) / batch_size
    for left_out, counted in _masks(batch, terms):
        yield LossForm(f" that leaves out {left_out}", ("ignoring",)), terms[counted].mean()
        form = LossForm(f" that leaves out {left_out} but counts it in the divisor", ("ignoring",))
        yield form, terms[counted].sum() / terms.size


def _masks(batch: Mapping[str, np.ndarray], terms: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Ways to leave out tokens or pixels, each with those that still count."""
    for name, values in reversed(list(batch.items())):
        if values.dtype.kind == "i" and values.size == terms.size:
            for ignored in {0, values.min(), values.max()} if name == "targets" else {0}:
                counted = values.reshape(terms.shape) != ignored
                if counted.any() and not counted.all():
                    yield f"label {ignored}" if name == "targets" else "the padding", counted


def _fitted(
    terms: np.ndarray, batch: Mapping[str, np.ndarray], loss: float, batch_size: int
) -> _Reductions:
    """Some number would fit any loss, so only a round one counts, and it must fit closely."""
    factor = float(f"{loss / terms.mean():.2g}")
    yield LossForm(f", times {factor:g}", ("scaled",)), factor * terms.mean()
    targets = batch["targets"].ravel()
    terms = terms.ravel()
    for label in (
        np.unique(targets) if targets.dtype.kind != "f" and targets.size == terms.size else ()
    ):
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


def _classification(outputs: np.ndarray, targets: np.ndarray, loss: float) -> _Terms:
    """`targets` has a one-hot or soft label for each row of `outputs`."""

    def at_label(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(targets != 0, targets * values, 0).sum(axis=-1))

    normalized = outputs.min() >= 0 and np.allclose(outputs.sum(axis=-1), 1)
    probabilities = outputs if normalized else softmax(outputs, axis=-1)
    plain = -at_label(np.log(probabilities))
    uniform = -np.log(probabilities).mean(axis=-1)
    yield LossForm("cross-entropy"), plain
    twice = LossForm("cross-entropy with the softmax applied twice", ("softmax_twice",))
    yield twice, -at_label(np.log(softmax(probabilities, axis=-1)))
    not_logs = LossForm("negative log-likelihood of outputs that are not log-probabilities")
    yield not_logs, -at_label(outputs)
    clipped = np.clip(outputs / outputs.sum(axis=-1, keepdims=True), 1e-7, 1 - 1e-7)
    yield LossForm("cross-entropy that takes logits for probabilities"), -at_label(np.log(clipped))
    # Only a round value counts as found: some smoothing would fit any loss at all.
    smoothing = np.round((loss - plain.mean()) / (uniform.mean() - plain.mean()), 2)
    if 0 < smoothing <= 0.5:
        form = LossForm(f"cross-entropy with label smoothing {smoothing:g}", ("label_smoothing",))
        yield form, (1 - smoothing) * plain + smoothing * uniform


def _binary(outputs: np.ndarray, labels: np.ndarray, probabilities: bool) -> _Terms:
    def entropy(probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(-xlogy(labels, probabilities) - xlogy(1 - labels, 1 - probabilities))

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
