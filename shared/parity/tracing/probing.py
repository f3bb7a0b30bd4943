"""Extra passes through a live model, for what the steps of an untrained one do not reach.

Large activations meet a cap. Outputs near their targets meet the part of a loss in which training
ends. The dropout that the steps leave out is switched on. And nearby weights show a kink.
"""

import numpy as np
from scipy.special import expit, log_softmax, softmax

from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.parity.measures import Measure, distance
from twinrun.shared.parity.observer import Observer
from twinrun.shared.parity.tolerances import perturbed
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Batch

_OUTER_GAIN = 64
_INNER_GAIN = 8
_RIGHT_MARGIN = 4
_WRONG_MARGIN = 8
_DROPOUT_PASSES = 16
_KINK_REACH = 128
"""A perturbation moves a typical value, and must go beyond the largest disagreement of any."""


def amplified(model: Description, weights: Tensors) -> Tensors:
    """Weights that make every activation large, the outputs included."""
    changed = dict(weights)
    for layer in model.layers:
        outer = not layer.input.sources or layer.name in model.output.sources
        gain = _OUTER_GAIN if outer else _INNER_GAIN
        gains = {"gamma": _INNER_GAIN, "kernel": gain, "embeddings": gain}
        for role in gains.keys() & layer.shapes.keys():
            changed[f"{layer.name}/{role}"] = weights[f"{layer.name}/{role}"] * gains[role]
    return changed


def nearly_fitted(model: Description, outputs: np.ndarray, batch: Batch) -> np.ndarray:
    """Outputs as they are late in training, in the form that `outputs` have.

    A regression's are a little off their targets. A classifier's are confident, and mostly right.
    """
    outputs = outputs.reshape(len(outputs), -1)
    targets = batch.targets
    if not batch.data.classes:
        targets = targets.reshape(outputs.shape)
        return 0.9 * targets + 0.09 * np.roll(targets, 1, axis=0) + 0.01 * outputs
    binary = outputs.shape[1] == 1
    wrong = np.arange(len(targets)) % 4 == 3
    answers = ((targets + wrong) % max(outputs.shape[1], 2))[:, None]
    margin = np.where(wrong, _WRONG_MARGIN, _RIGHT_MARGIN)[:, None]
    sure = 2 * answers - 1 if binary else answers == np.arange(outputs.shape[1])
    logits = margin * sure + rng.uniform(rng.stream(0, "fitted"), outputs.shape)
    if model.output.ends_in("sigmoid"):
        logits = expit(logits)
    elif not binary and outputs.min() >= 0 and np.allclose(outputs.sum(axis=1), 1):
        logits = softmax(logits, axis=1)
    elif not binary and outputs.max() <= 0 and np.allclose(np.exp(outputs).sum(axis=1), 1):
        logits = log_softmax(logits, axis=1)
    return np.asarray(logits, outputs.dtype)


def dropout_passes(observer: Observer, model: Description, batch: Batch) -> np.ndarray:
    """The outputs of several passes in which only the dropout that is switched off varies."""
    passes = []
    for number in range(_DROPOUT_PASSES):
        masks = [
            rng.keep_mask(batch.config.seed, -number, site.name, site.rate, batch.rows, site.size)
            if site.fusable
            else mask
            for site, mask in zip(model.dropouts, batch.masks, strict=True)
        ]
        passes.append(observer.with_all_dropout(batch.inputs, masks).reshape(len(batch.rows), -1))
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
        return observer.observe(batch, gradients=True).gradients

    here = gradients_at(0, 0)
    jumps = dict.fromkeys(here, 0.0)
    if all(np.array_equal(here[name], again) for name, again in gradients_at(0, 0).items()):
        for amount, direction in ((reach, 0), (-reach, 0), (reach, 1), (-reach, 1)):
            there = gradients_at(amount, direction)
            jumps = {name: max(jumps[name], distance(here[name], there[name])) for name in here}
    return jumps
