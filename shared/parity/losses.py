"""Names a loss by finding the formula that gives its value from the model's own outputs."""

from collections.abc import Iterator

import numpy as np

from twinrun.shared.parity.measures import SAFETY, Cause
from twinrun.shared.parity.sides import Sides

Reductions = Iterator[tuple[str, float]]
"""Ways from each sample's term to the loss, in words and as a value."""

_TWICE = "cross-entropy with the softmax applied twice"
_BROADCAST = "broadcast from (N,1) and (N,) to (N,N)"
_FIXES = {
    _TWICE: "F.cross_entropy takes logits. Remove the softmax before it, or, if your loss "
    "takes probabilities, pass it as loss.torch.",
    "sigmoid applied twice": "BCEWithLogitsLoss takes logits. Remove the sigmoid before it.",
    _BROADCAST: "Give the output and the target one shape: output.squeeze(-1).",
    "fixed": "Divide by the batch's own size, since an epoch's last batch is short.",
    "weight": "Weigh the classes alike on both sides. twinrun does not see fit's class_weight.",
    "times": "Scale the losses alike; Keras's loss_weights counts too.",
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
    *,
    outputs_differ: bool = False,
) -> list[Cause]:
    """Each side is its outputs and its loss. If the outputs differ, that alone explains a loss
    that no formula gives."""
    precision = sides.rounding.tolerance(0, 1)
    names = [
        identify(
            outputs,
            targets,
            loss,
            precision,
            model.output.ends_in("sigmoid"),
            sides.config.train.batch_size,
        )
        for (outputs, loss), model in ((theirs, sides.theirs), (ours, sides.ours))
    ]
    if names[0] == names[1] or (outputs_differ and None in names):
        return []
    text = sides.both(*(name or "a formula of its own" for name in names))
    fix = next((fix for sign, fix in _FIXES.items() if sign in text), "Use the same loss.")
    return [Cause("loss", f"the loss is {text}", fix)]


def identify(
    outputs: np.ndarray,
    targets: np.ndarray,
    loss: float,
    precision: float,
    ends_in_sigmoid: bool,
    batch_size: int,
) -> str | None:
    outputs = outputs.reshape(len(targets), -1).astype(np.float64)
    with np.errstate(all="ignore"):
        if targets.dtype.kind == "f":
            formulas = dict(_regression(outputs, targets.reshape(outputs.shape)))
        elif outputs.shape[1] == 1:
            formulas = dict(_binary(outputs[:, 0], targets, ends_in_sigmoid))
        else:
            formulas = dict(_classification(outputs, targets, loss))
        for reductions, slack in ((_plain, precision), (_fitted, precision / SAFETY)):
            for name, terms in formulas.items():
                for how, value in reductions(terms, targets, loss, batch_size):
                    if abs(value - loss) <= slack * abs(loss):
                        return name + how
    return None


def _plain(terms: np.ndarray, targets: np.ndarray, loss: float, batch_size: int) -> Reductions:
    yield "", terms.mean()
    yield ", summed and not averaged", terms.sum()
    yield f", divided by a fixed batch size of {batch_size}", terms.mean() * len(terms) / batch_size


def _fitted(terms: np.ndarray, targets: np.ndarray, loss: float, batch_size: int) -> Reductions:
    """Some number would fit any loss, so only a round one counts, and it must fit closely."""
    factor = float(f"{loss / terms.mean():.2g}")
    yield f", times {factor:g}", factor * terms.mean()
    for label in np.unique(targets) if targets.dtype.kind != "f" else ():
        own, rest = terms[targets == label], terms[targets != label]
        for over_weights, weight in (
            (False, (loss * len(terms) - rest.sum()) / own.sum()),
            (True, (loss * len(rest) - rest.sum()) / (own.sum() - loss * len(own))),
        ):
            weight = float(f"{weight:.3g}")
            divisor = len(rest) + len(own) * (weight if over_weights else 1)
            if weight > 0 and len(rest):
                value = (rest.sum() + weight * own.sum()) / divisor
                yield f", with class {label} weighted by {weight:g}", value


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


def _binary(
    outputs: np.ndarray, labels: np.ndarray, probabilities: bool
) -> Iterator[tuple[str, np.ndarray]]:
    def entropy(probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(-np.log(np.where(labels == 1, probabilities, 1 - probabilities)))

    if probabilities:
        yield "binary cross-entropy", entropy(outputs)
    twice = " with the sigmoid applied twice" if probabilities else ""
    yield f"binary cross-entropy{twice}", entropy(sigmoid(outputs))


def _regression(outputs: np.ndarray, targets: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    yield from _distances(np.abs(outputs - targets))
    if outputs.shape[1] == 1:
        for name, terms in _distances(np.abs(outputs - targets.T)):
            yield f"{name} {_BROADCAST}", terms


def _distances(errors: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    yield "squared error", errors**2
    yield "half the squared error", errors**2 / 2
    yield "absolute error", errors
    yield "Huber loss", np.where(errors < 1, errors**2 / 2, errors - 0.5)
