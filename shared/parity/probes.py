"""Extra passes, for what the steps of a young model do not reach.

Large activations meet a cap. Outputs near their targets meet the part of a loss in which training
ends. And the dropout that the steps leave out is switched on.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shared import chance
from shared.description import Description, Tensors
from shared.interfaces import Replica
from shared.parity import dropout
from shared.parity.forward import Forward
from shared.parity.losses import loss_causes
from shared.parity.measures import Cause, Measure, distance, magnitude
from shared.parity.sides import ReferenceStep, Sides
from shared.plan import Batch

Finding = tuple[list[Measure], list[Cause]]

_FIRST_LAYERS_GAIN, _NORMALIZATION_GAIN = 64, 8
_DROPOUT_PASSES = 16


def amplified(model: Description, weights: Tensors) -> Tensors:
    """Weights that make every activation large."""
    changed = dict(weights)
    for layer in model.layers:
        for role in layer.shapes:
            name = f"{layer.name}/{role}"
            if role == "gamma":
                changed[name] = weights[name] * _NORMALIZATION_GAIN
            elif role in ("kernel", "embeddings") and not layer.input.sources:
                changed[name] = weights[name] * _FIRST_LAYERS_GAIN
    return changed


def nearly_fitted(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A regression's outputs late in training: off their targets a little, and either way."""
    targets = targets.reshape(len(targets), -1)
    return (
        0.9 * targets + 0.09 * np.roll(targets, 1, axis=0) + 0.01 * outputs.reshape(targets.shape)
    )


def dropout_passes(replica: Replica, model: Description, batch: Batch) -> np.ndarray:
    """The outputs of several passes in which only the dropout that is switched off varies."""
    passes = []
    for number in range(_DROPOUT_PASSES):
        masks = [
            chance.keep_mask(
                batch.config.seed, -number, site.name, site.rate, batch.rows, site.size
            )
            if site.fusable
            else mask
            for site, mask in zip(model.dropouts, batch.masks, strict=True)
        ]
        passes.append(replica.with_all_dropout(batch.inputs, masks).reshape(len(batch.rows), -1))
    return np.array(passes)


def large_activations(passes: Forward) -> Finding:
    """Numbers this large may overflow, or saturate, in a port that is right."""
    measures = [m for m in [*passes.layers, passes.output] if m.finite and not m.is_blunt()]
    first = next((each for each in measures if each.differs), None)
    if not first:
        return measures, []
    words = f"the forward passes part at {first.layer} once activations are large"
    fix = "Look for a clamp or a cap before it, on one side only."
    return measures, passes.causes(first) or [Cause("activation", words, fix)]


def late_loss(sides: Sides, probe: ReferenceStep, replica: Replica, targets: np.ndarray) -> Finding:
    outputs, theirs = probe.values["fitted outputs"], float(probe.values["fitted loss"][0])
    ours = replica.loss_of(outputs, targets)
    tolerance = sides.rounding.tolerance(probe.facts["noise"]["fitted loss"], abs(theirs))
    figures = abs(theirs - ours), tolerance, abs(theirs)
    measure = Measure(probe.number, "probe", "loss", "near the targets", *figures)
    words, fix = "the losses differ once the outputs near their targets", "Use the same loss."
    causes = loss_causes(sides, targets, (outputs, theirs), (outputs, ours))
    return [measure] if np.isfinite(theirs) else [], causes or [Cause("loss", words, fix)]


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


def as_probes(measures: list[Measure], step: int) -> Iterator[Measure]:
    return (replace(measure, stage="probe", step=step) for measure in measures)
