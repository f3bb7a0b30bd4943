"""The loss stage: each worker's loss, and the loss of the global batch."""

import numpy as np

from twinrun.shared.parity.causes.loss_formulas import Trait, identify
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.trace import TraceStep

_FIXES: dict[Trait, str] = {
    "softmax_twice": "F.cross_entropy takes logits. Remove the softmax before it, or, if your loss "
    "takes probabilities, pass it as loss.torch.",
    "sigmoid_twice": "BCEWithLogitsLoss takes logits. Remove the sigmoid before it.",
    "broadcast": "Give the output and the target one shape: output.squeeze(-1).",
    "fixed_divisor": "Divide by the batch's own size, since an epoch's last batch is short.",
    "class_weight": "Weigh the classes alike on both sides. twinrun does not see fit's "
    "class_weight.",
    "scaled": "Scale the losses alike; Keras's loss_weights counts too.",
    "summed": "Average over the batch: reduction='mean'.",
    "label_smoothing": "Use the same label_smoothing on both sides.",
}


def compare(
    sides: Sides, evidence: Evidence, steps: Pair[TraceStep], *, bad_batch: bool, downstream: bool
) -> bool:
    def diagnose() -> list[Finding]:
        outputs = steps.map(lambda step: step.forward.values["output"])
        targets = steps.candidate.batch["targets"]
        return causes(sides, targets, outputs, losses, outputs_differ=downstream)

    losses = steps.map(lambda step: step.forward.loss)
    measures = [measure(sides, steps.reference, "loss", losses)]
    return evidence.add(measures, list if bad_batch else diagnose, downstream=downstream)


def compare_global(
    sides: Sides, evidence: Evidence, steps: Pair[TraceStep], *, downstream: bool
) -> None:
    losses = steps.map(lambda step: step.global_loss)
    evidence.add([measure(sides, steps.reference, "global loss", losses)], downstream=downstream)
    penalties = steps.map(lambda step: step.penalty)
    if not np.isclose(*penalties, rtol=1e-4, atol=0):
        words = (
            "The reported losses differ by a penalty, which is {penalties}: weight decay is not "
            "part of a loss. The losses were compared without it."
        )
        evidence.note(Finding("penalty", words, penalties=penalties))


def causes(
    sides: Sides,
    targets: np.ndarray,
    outputs: Pair[np.ndarray],
    losses: Pair[float],
    *,
    outputs_differ: bool = False,
) -> list[Finding]:
    """Names each side's loss. Outputs that differ explain a loss that no known formula gives."""
    precision = sides.rounding.tolerance(0, 1)
    batch_size = sides.config.train.batch_size
    found = [
        identify(output, targets, loss, precision, model.output.ends_in("sigmoid"), batch_size)
        for output, loss, model in zip(outputs, losses, sides.models, strict=True)
    ]
    if found[0] == found[1] or (outputs_differ and None in found):
        return []
    traits = {trait for form in found if form for trait in form.traits}
    fix = next((_FIXES[trait] for trait in _FIXES if trait in traits), "Use the same loss.")
    forms = Pair(*found).map(lambda form: form or "a formula of its own")
    return [Finding("loss", "the loss is {forms}", fix, forms=forms)]


def measure(sides: Sides, reference: TraceStep, name: str, losses: Pair[float]) -> Measure:
    noise = reference.forward.noise["loss"] + reference.forward.noise["output"]
    size = abs(losses.reference)
    apart = abs(losses.reference - losses.candidate)
    tolerance = sides.rounding.tolerance(noise, size)
    return Measure(reference.number, "loss", "loss", name, apart, tolerance, size)
