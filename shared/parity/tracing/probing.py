"""Extra passes through a live model, for what the steps of an untrained one do not reach.

Large activations meet a cap. Outputs near their targets meet the part of a loss in which training
ends. The dropout that the steps leave out is switched on. And nearby weights show a kink.
"""

import numpy as np
from scipy.special import expit, log_softmax, softmax

from twinrun.shared.data.arrays import members
from twinrun.shared.data.dataset import TargetKind
from twinrun.shared.model.description import Description, Output, Tensors
from twinrun.shared.model.losses import with_targets
from twinrun.shared.parity.measures import Measure, distance
from twinrun.shared.parity.observer import Observer
from twinrun.shared.parity.tolerances import perturbed
from twinrun.shared.parity.trace import ConfidentLoss
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Batch

_OUTER_GAIN = 64
_INNER_GAIN = 8
_CONFIDENT_GAINS = (16, 8, 4, 2)
_CONFIDENT_LOSS_GROWTH = 2.5
_RIGHT_MARGIN = 4
_WRONG_MARGIN = 8
_DROPOUT_PASSES = 16
_KINK_REACH = 128
"""A perturbation moves a typical value, and must go beyond the largest disagreement of any."""


def amplified(model: Description, weights: Tensors) -> Tensors:
    """Weights that make every activation large, the outputs included."""
    changed = dict(weights)
    for layer in model.layers:
        outer = not layer.input.sources or any(
            layer.name in each.flow.sources for each in model.outputs
        )
        gain = _OUTER_GAIN if outer else _INNER_GAIN
        gains = {"gamma": _INNER_GAIN, "kernel": gain, "embeddings": gain}
        for role in gains.keys() & layer.shapes.keys():
            changed[f"{layer.name}/{role}"] = weights[f"{layer.name}/{role}"] * gains[role]
    return changed


def confident(model: Description, weights: Tensors, gain: float) -> Tensors:
    """The weights, with the kernels of the layers that feed no other times `gain`."""
    feeding = {source for layer in model.layers for source in layer.input.sources}
    last = (f"{layer.name}/kernel" for layer in model.layers if layer.name not in feeding)
    return weights | {name: weights[name] * gain for name in last if name in weights}


def confident_loss(
    observer: Observer, weights: Tensors, batch: Batch, usual: float, *, gradients: bool
) -> ConfidentLoss:
    """At the largest gain that keeps the loss moderate. Beyond, right losses clip unalike."""
    for gain in _CONFIDENT_GAINS:
        observer.set_weights(confident(observer.description, weights, gain))
        seen = observer.observe(batch.arrays, gradients=gradients)
        if abs(seen.loss) <= _CONFIDENT_LOSS_GROWTH * abs(usual):
            break
    return ConfidentLoss(gain, seen.loss, seen.penalty)


def nearly_fitted(model: Description, outputs: Tensors, batch: Batch) -> Tensors:
    """Outputs as they are late in training, in the form that `outputs` have."""
    targets = members(batch.arrays.examples.targets)
    fitted = dict(outputs)
    for output, index in with_targets(model.outputs, batch.data):
        kind = batch.data.target_kinds[index]
        fitted[output.name] = _fitted(output, outputs[output.name], targets[index], kind)
    return fitted


def _fitted(
    output: Output, values: np.ndarray, targets: np.ndarray, kind: TargetKind
) -> np.ndarray:
    """A regression's are a little off their targets. A classifier's are confident, mostly right."""
    classes = (1, *output.shape)[-1]
    binary = values.size == targets.size and kind != "distribution"
    if binary and (kind == "values" or targets.max() > 1):
        targets = targets.reshape(values.shape)
        fitted = 0.9 * targets + 0.09 * np.roll(targets, 1, axis=0) + 0.01 * values
        return np.asarray(fitted, values.dtype)
    if values.size not in (targets.size, targets.size * classes):
        return values
    rows = values.reshape(-1, 1 if binary else classes)
    labels = targets.reshape(len(rows), -1)
    labels = labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0]
    wrong = np.arange(len(rows)) % 4 == 3
    answers = ((labels + wrong) % max(rows.shape[1], 2))[:, None]
    margin = np.where(wrong, _WRONG_MARGIN, _RIGHT_MARGIN)[:, None]
    sure = 2 * answers - 1 if binary else answers == np.arange(classes)
    logits = margin * sure + rng.uniform(rng.stream(0, "fitted"), rows.shape)
    if output.flow.ends_in("sigmoid"):
        logits = expit(logits)
    elif not binary and rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1):
        logits = softmax(logits, axis=1)
    elif not binary and rows.max() <= 0 and np.allclose(np.exp(rows).sum(axis=1), 1):
        logits = log_softmax(logits, axis=1)
    return np.asarray(logits, values.dtype).reshape(values.shape)


def dropout_passes(observer: Observer, model: Description, batch: Batch) -> np.ndarray:
    """The first output of several passes in which only the dropout that is switched off varies."""
    passes = []
    for number in range(_DROPOUT_PASSES):
        masks = [
            rng.keep_mask(batch.config.seed, -number, site, batch.rows) if site.fusable else mask
            for site, mask in zip(model.dropouts, batch.arrays.masks, strict=True)
        ]
        passes.append(observer.with_all_dropout(batch.arrays._replace(masks=masks))["output"])
    return np.array(passes)


def kink_jumps(
    observer: Observer, batch: Batch, weights: Tensors, forward: list[Measure]
) -> dict[str, float]:
    """How far each gradient jumps when the weights move as much as the forward passes disagree.

    Where Keras rounds a constant, the two passes differ by about 1e-8. Among millions of ReLU
    inputs one now and then lies nearer to zero than that, and its gradient is all or nothing.
    If the passes agree exactly, or the gradients are random, every jump is zero.
    """
    reach = _KINK_REACH * max((m.difference / m.size for m in forward if m.size), default=0)

    def gradients_at(amount: float, direction: int) -> Tensors:
        observer.set_weights(perturbed(weights, amount, "kink", direction))
        return observer.observe(batch.arrays, gradients=True).gradients

    here = gradients_at(0, 0)
    jumps = dict.fromkeys(here, 0.0)
    if all(np.array_equal(here[name], again) for name, again in gradients_at(0, 0).items()):
        for amount, direction in ((reach, 0), (-reach, 0), (reach, 1), (-reach, 1)):
            there = gradients_at(amount, direction)
            jumps = {name: max(jumps[name], distance(here[name], there[name])) for name in here}
    return jumps
