"""The loss stage: each worker's loss, and the loss of the global batch."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from twinrun.shared.parity.causes.loss_formulas import Trait, identify
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, distance
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.trace import ForwardPass, TensorMap, TraceStep

_FIXES: dict[Trait, str] = {
    "softmax_twice": "F.cross_entropy takes logits. Remove the softmax before it, or, if your loss "
    "takes probabilities, pass it as loss.torch.",
    "sigmoid_twice": "BCEWithLogitsLoss takes logits. Remove the sigmoid before it.",
    "broadcast": "Give the output and the target one shape: output.squeeze(-1).",
    "fixed_divisor": "Divide by the batch's own size, since an epoch's last batch is short.",
    "weight_divisor": "Keras divides a weighted loss by the number of samples, and PyTorch's "
    "weight= by the sum of the weights. Use reduction='none', and take the mean.",
    "unweighted": "Weigh both sides. A PyTorch loss with a third parameter gets the weights.",
    "ignoring": "Leave out the same tokens, and divide by those that count. Keras's ignore_class "
    "and masks are PyTorch's ignore_index.",
    "class_weight": "Weigh the classes alike on both sides. Give fit's class_weight in data.load.",
    "scaled": "Scale the losses alike; Keras's loss_weights counts too.",
    "summed": "Average over the batch: reduction='mean'.",
    "label_smoothing": "Use the same label_smoothing on both sides.",
}


def compare(
    sides: Sides, evidence: Evidence, steps: Pair[TraceStep], *, bad_batch: bool, downstream: bool
) -> bool:
    def diagnose() -> list[Finding]:
        if len(passes.reference.terms) + len(passes.candidate.terms) > 1 and len(sides.outputs) > 1:
            return [] if downstream else _loss_weight_causes(sides, passes, found.tolerance)
        outputs = passes.map(lambda each: each.values.get("output", np.empty(0)))
        losses = passes.map(lambda each: each.loss)
        return causes(sides, steps.candidate.batch, outputs, losses, outputs_differ=downstream)

    passes = steps.map(lambda step: step.forward)
    found = measure(sides, steps.reference, passes)
    return evidence.add([found], list if bad_batch else diagnose, downstream=downstream)


def compare_global(
    sides: Sides, evidence: Evidence, steps: Pair[TraceStep], *, downstream: bool
) -> None:
    passes = steps.map(lambda s: replace(s.forward, loss=s.global_loss, penalty=s.penalty))
    found = replace(measure(sides, steps.reference, passes), tensor="global loss")
    evidence.add([found], downstream=downstream)
    penalties = steps.map(lambda step: step.penalty)
    if not (np.isclose(*penalties, rtol=1e-4, atol=0) or counts_penalty_as_loss(passes)):
        words = (
            "The reported losses differ by a penalty, which is {penalties}: weight decay is not "
            "part of a loss. The losses were compared without it."
        )
        evidence.note(Finding("penalty", words, penalties=penalties))


def causes(
    sides: Sides,
    batch: TensorMap,
    outputs: Pair[np.ndarray],
    losses: Pair[float],
    *,
    outputs_differ: bool = False,
) -> list[Finding]:
    """Names each side's loss. Outputs that differ explain a loss that no known formula gives."""
    if "targets" not in batch or sides.outputs != ["output"]:
        return []
    evaluated = partial(
        identify,
        batch=batch,
        precision=sides.rounding.tolerance(0, 1),
        batch_size=sides.config.train.batch_size,
    )
    found = [
        evaluated(values, model.output_named("output"), loss)
        for values, loss, model in zip(outputs, losses, sides.models, strict=True)
    ]
    if found[0] == found[1] or (outputs_differ and None in found):
        return []
    traits = [set(form.traits if form else ()) for form in found]
    fix = next(
        (_FIXES[each] for each in _FIXES if each in traits[0] ^ traits[1]), "Use the same loss."
    )
    forms = Pair(*found).map(lambda form: form or "a formula of its own")
    return [Finding("loss", "the loss is {forms}", fix, forms=forms)]


def counts_penalty_as_loss(passes: Pair[ForwardPass]) -> bool:
    """Whether the totals are nearer than the losses: a port's loss may hold Keras's `add_loss`."""
    return distance(*(each.total for each in passes)) < distance(*(each.loss for each in passes))


def measure(sides: Sides, reference: TraceStep, passes: Pair[ForwardPass]) -> Measure:
    noises = reference.forward.noise
    noise = noises["loss"] + noises.get("output", 0.0)
    losses = passes.map(lambda each: each.loss)
    if counts_penalty_as_loss(passes):
        noise += noises["penalty"]
        losses = passes.map(lambda each: each.total)
    size = abs(losses.reference)
    tolerance = sides.rounding.tolerance(noise, size)
    return Measure(reference.number, "loss", "loss", "loss", distance(*losses), tolerance, size)


def _loss_weight_causes(sides: Sides, passes: Pair[ForwardPass], tolerance: float) -> list[Finding]:
    """Finds the weights with which Keras's terms add up to the other side's loss."""
    keras = int(len(passes.candidate.terms) > len(passes.reference.terms))
    weights, values = map(np.array, zip(*passes[keras].terms, strict=True))
    other = passes[1 - keras].loss
    options = [np.ones_like(weights), np.full_like(weights, 1 / len(weights))]
    options += map(np.array, itertools.permutations(weights) if len(weights) < 5 else ())
    for index in np.flatnonzero(values):  # Some weight would fit any loss, so it must be round.
        changed = weights.copy()
        changed[index] = float(f"{weights[index] + (other - weights @ values) / values[index]:.2g}")
        options.append(np.round(changed, 6))
    if (found := next((w for w in options if abs(w @ values - other) <= tolerance), None)) is None:
        return []
    listed = [f"[{', '.join(f'{weight:g}' for weight in each)}]" for each in (weights, found)]
    words = "the loss weights of the outputs are {weights}"
    fix = "Multiply each output's loss by its weight in Keras's loss_weights."
    return [Finding("loss_weights", words, fix, weights=Pair(*listed[:: -1 if keras else 1]))]
