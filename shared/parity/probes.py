"""Extra passes, for what the steps of a young model do not reach.

Large activations meet a cap. Outputs near their targets meet the part of a loss in which training
ends. And the dropout that the steps leave out is switched on.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from twinrun.shared.model.description import Description, Tensors
from twinrun.shared.parity import dropout
from twinrun.shared.parity.forward import Forward
from twinrun.shared.parity.losses import loss_causes, sigmoid, softmax
from twinrun.shared.parity.measures import Cause, Measure, distance, magnitude
from twinrun.shared.parity.observer import Observation
from twinrun.shared.parity.sides import ReferenceStep, Sides
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Batch

Finding = tuple[list[Measure], list[Cause]]

GROSS = 1e-3
"""The tolerance of a probe that is to let a harmless epsilon pass, as a share of the size."""
_OUTER_GAIN, _INNER_GAIN, _NORMALIZATION_GAIN = 64, 8, 8
_RIGHT_MARGIN, _WRONG_MARGIN = 4, 8
_DROPOUT_PASSES = 16
_OTHER_LOSS = Cause("loss", "the losses differ", "Use the same loss.")

Replica = Any


def amplified(model: Description, weights: Tensors) -> Tensors:
    """Weights that make every activation large, the outputs included."""
    changed = dict(weights)
    for layer in model.layers:
        outer = not layer.input.sources or layer.name in model.output.sources
        gain = _OUTER_GAIN if outer else _INNER_GAIN
        gains = {"gamma": _NORMALIZATION_GAIN, "kernel": gain, "embeddings": gain}
        for role in gains.keys() & layer.shapes.keys():
            changed[f"{layer.name}/{role}"] = weights[f"{layer.name}/{role}"] * gains[role]
    return changed


def nearly_fitted(model: Description, outputs: np.ndarray, batch: Batch) -> np.ndarray:
    """The outputs late in training, in the form that `outputs` have now: a regression's off their
    targets a little, and either way; a classifier's sure, and mostly right."""
    outputs, targets = outputs.reshape(len(outputs), -1), batch.targets
    if not batch.data.classes:
        targets = targets.reshape(outputs.shape)
        return 0.9 * targets + 0.09 * np.roll(targets, 1, axis=0) + 0.01 * outputs
    binary, wrong = outputs.shape[1] == 1, np.arange(len(targets)) % 4 == 3
    answers = ((targets + wrong) % max(outputs.shape[1], 2))[:, None]
    margin = np.where(wrong, _WRONG_MARGIN, _RIGHT_MARGIN)[:, None]
    sure = 2 * answers - 1 if binary else answers == np.arange(outputs.shape[1])
    logits = margin * sure + rng.uniform(rng.stream(0, "fitted"), outputs.shape)
    if model.output.ends_in("sigmoid"):
        logits = sigmoid(logits)
    elif not binary and outputs.min() >= 0 and np.allclose(outputs.sum(axis=1), 1):
        logits = softmax(logits)
    elif not binary and outputs.max() <= 0 and np.allclose(np.exp(outputs).sum(axis=1), 1):
        logits = np.log(softmax(logits))
    return logits.astype(outputs.dtype)


def dropout_passes(replica: Replica, model: Description, batch: Batch) -> np.ndarray:
    """The outputs of several passes in which only the dropout that is switched off varies."""
    passes = []
    for number in range(_DROPOUT_PASSES):
        masks = [
            rng.keep_mask(batch.config.seed, -number, site.name, site.rate, batch.rows, site.size)
            if site.fusable
            else mask
            for site, mask in zip(model.dropouts, batch.masks, strict=True)
        ]
        passes.append(replica.with_all_dropout(batch.inputs, masks).reshape(len(batch.rows), -1))
    return np.array(passes)


def large_activations(passes: Forward, not_compared: list[str]) -> Finding:
    """Numbers this large may overflow, or saturate, in a port that is right."""
    measures = [m for m in [*passes.layers, passes.output] if m.finite and not m.is_blunt()]
    measures = [each for each in measures if each.layer not in not_compared]
    first = next((each for each in measures if each.differs), None)
    if not first:
        return measures, []
    words = f"the forward passes part at {first.layer} once activations are large"
    fix = "Look for a clamp or a cap before it, on one side only."
    return measures, passes.causes(first) or [Cause("activation", words, fix)]


def late_loss(
    sides: Sides,
    probe: ReferenceStep,
    replica: Replica,
    batch: Batch,
    seen: Observation,
    passes: Forward,
) -> Finding:
    theirs = probe.values["fitted outputs"], float(probe.values["fitted loss"][0])
    outputs = nearly_fitted(sides.ours, seen.output, batch) if batch.data.classes else theirs[0]
    alike = passes.comparable(theirs[0], outputs)
    if not (np.isfinite(theirs[1]) and np.allclose(*alike, rtol=GROSS, atol=GROSS)):
        return [], []
    ours, size = (outputs, replica.loss_of(outputs, batch.targets)), abs(theirs[1])
    figures = abs(theirs[1] - ours[1]), GROSS * size, size
    measure = Measure(probe.number, "probe", "loss", "near the targets", *figures)
    (cause,) = loss_causes(sides, batch.targets, theirs, ours) or [_OTHER_LOSS]
    return [measure], [replace(cause, words=f"once the outputs near their targets, {cause.words}")]


def dropout_effect(
    sides: Sides, step: ReferenceStep, passes: Forward, theirs: np.ndarray, ours: np.ndarray
) -> Finding:
    """`theirs` and `ours` are from `dropout_passes`, and `passes` has the step's own."""
    theirs, ours = passes.comparable(theirs, ours)
    off = passes.comparable(step.values["output"].reshape(theirs.shape[1:]), ours[0])[0]
    effects = [dropout.effect(off, on) for on in (theirs, ours)]
    rounding = passes.output.tolerance * max(1, magnitude(theirs) / (magnitude(off) or 1))
    if dropout.has_the_same_masks(sides):
        figures = distance(theirs, ours), rounding
    else:
        figures = (
            abs(effects[0] - effects[1]),
            (dropout.EFFECT_FACTOR - 1) * min(effects) + rounding,
        )
    words = f"the dropout that was switched off moves the outputs by {sides.both(*effects)}"
    fix = "Apply it to the same tensors, along the same axes."
    measure = Measure(step.number, "probe", "model", "dropout", *figures, effects[0])
    return [measure], [Cause("dropout_effect", words, fix)]


def overflow(sides: Sides, functions: list[str], when: str) -> str:
    return (
        f"In float32, {' and '.join(functions)} in {sides.our_name} would give an infinity {when}. "
        "Use a stable form, such as softmax, log_softmax or softplus."
    )


def as_probes(measures: list[Measure], step: int) -> Iterator[Measure]:
    return (replace(measure, stage="probe", step=step) for measure in measures)
