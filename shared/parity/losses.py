"""Names a loss by finding the formula that gives its value from the model's own outputs."""

from collections.abc import Iterator

import numpy as np

from shared.parity.measures import Cause
from shared.parity.sides import Sides

_TWICE = "cross-entropy with the softmax applied twice"
_BROADCAST = "squared error broadcast from (N,1) and (N,) to (N,N)"
_FIXES = {
    _TWICE: "F.cross_entropy takes logits. Remove the softmax before it, or, if your loss "
    "takes probabilities, pass it as loss.torch.",
    "sigmoid applied twice": "BCEWithLogitsLoss takes logits. Remove the sigmoid before it.",
    _BROADCAST: "Give the output and the target one shape: output.squeeze(-1).",
    "summed": "Average over the batch: reduction='mean'.",
    "label smoothing": "Use the same label_smoothing on both sides.",
}


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def loss_causes(
    sides: Sides,
    targets: np.ndarray,
    theirs: tuple[np.ndarray, float],
    ours: tuple[np.ndarray, float],
) -> list[Cause]:
    """Each side is its outputs and its loss."""
    precision = sides.rounding.tolerance(0, 1)
    names = [identify(outputs, targets, loss, precision) for outputs, loss in (theirs, ours)]
    if names[0] == names[1]:
        return []
    text = sides.both(*(name or "a formula of its own" for name in names))
    fix = next((fix for sign, fix in _FIXES.items() if sign in text), "Use the same loss.")
    return [Cause("loss", f"the loss is {text}", fix)]


def identify(outputs: np.ndarray, targets: np.ndarray, loss: float, precision: float) -> str | None:
    outputs = outputs.reshape(len(targets), -1).astype(np.float64)
    with np.errstate(all="ignore"):
        if targets.dtype.kind == "f":
            formulas = dict(_regression(outputs, targets.reshape(outputs.shape)))
        elif outputs.shape[1] == 1:
            formulas = dict(_binary(outputs[:, 0], targets))
        else:
            formulas = dict(_classification(outputs, targets, loss))
    for name, terms in formulas.items():
        for value, how in ((terms.mean(), ""), (terms.sum(), ", summed and not averaged")):
            if abs(value - loss) <= precision * abs(loss):
                return name + how
    return None


def _classification(
    outputs: np.ndarray, labels: np.ndarray, loss: float
) -> Iterator[tuple[str, np.ndarray]]:
    def at_label(values: np.ndarray) -> np.ndarray:
        return np.asarray(values[np.arange(len(labels)), labels])

    normalized = outputs.min() >= 0 and np.allclose(outputs.sum(axis=-1), 1)
    probabilities = outputs if normalized else softmax(outputs)
    plain, uniform = -np.log(at_label(probabilities)), -np.log(probabilities).mean(axis=-1)
    yield "cross-entropy", plain
    yield _TWICE, -np.log(at_label(softmax(probabilities)))
    yield "negative log-likelihood of outputs that are not log-probabilities", -at_label(outputs)
    clipped = np.clip(outputs / outputs.sum(axis=-1, keepdims=True), 1e-7, 1 - 1e-7)
    yield "cross-entropy that takes logits for probabilities", -np.log(at_label(clipped))
    # Only a round value counts as found: some smoothing would fit any loss at all.
    smoothing = np.round((loss - plain.mean()) / (uniform.mean() - plain.mean()), 2)
    if 0 < smoothing <= 0.5:
        smoothed = (1 - smoothing) * plain + smoothing * uniform
        yield f"cross-entropy with label smoothing {smoothing:g}", smoothed


def _binary(outputs: np.ndarray, labels: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    def entropy(probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(-np.log(np.where(labels == 1, probabilities, 1 - probabilities)))

    if outputs.min() >= 0 and outputs.max() <= 1:
        yield "binary cross-entropy", entropy(outputs)
        yield "binary cross-entropy with the sigmoid applied twice", entropy(sigmoid(outputs))
    else:
        yield "binary cross-entropy", entropy(sigmoid(outputs))


def _regression(outputs: np.ndarray, targets: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    errors = np.abs(outputs - targets)
    yield "squared error", errors**2
    yield "half the squared error", errors**2 / 2
    yield "absolute error", errors
    yield "Huber loss", np.where(errors < 1, errors**2 / 2, errors - 0.5)
    if outputs.shape[1] == 1:
        yield _BROADCAST, (outputs - targets.T) ** 2
