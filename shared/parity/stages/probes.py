"""The probe stage: compares the extra passes that `tracing/probing.py` makes."""

import math
from dataclasses import replace

import numpy as np

from twinrun.shared.parity.causes import dropout
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, distance, first_differing, magnitude
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages import loss
from twinrun.shared.parity.stages.forward import Forward, overflow
from twinrun.shared.parity.tolerances import LOOSE_RTOL
from twinrun.shared.parity.trace import Probes, Trace, TraceStep

_EFFECT_FACTOR = 2
"""How far apart the random effects of the two sides' dropout may be, as root mean squares."""

_Result = tuple[list[Measure], list[Finding]]


def compare(sides: Sides, evidence: Evidence, traces: Pair[Trace]) -> None:
    if not (traces.reference.probes and traces.candidate.probes):
        return
    probes = Pair(traces.reference.probes, traces.candidate.probes)
    step = traces.reference.steps[0]
    forward = Forward(sides, step, traces.map(lambda trace: trace.steps[0].forward))
    results = []
    # A known difference in dropout has an effect of its own.
    accepted = [each for each in dropout.doubts(sides) if each.kind in sides.accepted]
    if "dropout" in probes.candidate.outputs and not [*dropout.latent_causes(sides), *accepted]:
        results.append(_dropout_effect(sides, step, forward, probes))
    alike = not loss.counts_penalty_as_loss(traces.map(lambda trace: trace.steps[0].forward))
    if "loss" not in evidence.excused:
        fitted = probes.candidate.fitted_loss is not None and alike
        results.append(_late_loss(sides, step, probes) if fitted else _confident_loss(probes))
    if sides.reference.fused_dropout and "dropout" not in probes.candidate.outputs:
        words = "The dropout that was switched off could not be probed: a step returns no outputs."
        evidence.doubts.append(Finding("dropout_effect", words, "Have the step call the model."))
    with np.errstate(all="ignore"):
        amplified = Forward(sides, step, probes.map(lambda each: each.amplified))
        results.append(_large_activations(amplified, forward.not_compared))
    last = len(traces.reference.steps)
    for measures, causes in results:
        evidence.add((replace(each, stage="probe", step=last) for each in measures), causes.copy)


def warn_of_overflow(evidence: Evidence, candidate: Trace) -> None:
    functions = candidate.probes and candidate.probes.amplified.overflows
    if functions and not candidate.steps[0].forward.overflows:
        evidence.warnings.append(overflow(functions, "once activations are large"))


def _large_activations(forward: Forward, not_compared: list[str]) -> _Result:
    # Numbers this large may overflow, or saturate, in a port that is right.
    measures = [each for each in forward.measures if each.finite and not each.is_loose()]
    measures = [each for each in measures if each.layer not in not_compared]
    if not (first := first_differing(measures)):
        return measures, []
    words = "the forward passes part at {layer}"
    fix = "Look for a clamp or a cap before it, on one side only."
    capped = Finding("activation", words, fix, layer=first.layer)
    return measures, [
        Finding(each.kind, f"once activations are large, {each.words}", each.fix, **each.fields)
        for each in forward.causes(measures) or [capped]
    ]


def _late_loss(sides: Sides, step: TraceStep, probes: Pair[Probes]) -> _Result:
    losses = probes.map(lambda each: math.nan if each.fitted_loss is None else each.fitted_loss)
    size = abs(losses.reference)
    measure = Measure(
        1, "probe", "loss", "near the targets", distance(*losses), LOOSE_RTOL * size, size
    )
    outputs = probes.map(lambda each: each.outputs["fitted output"])
    unnamed = Finding("loss", "the losses differ", "Use the same loss.")
    (cause,) = loss.causes(sides, step.batch, outputs, losses) or [unnamed]
    words = "once the outputs near their targets, {cause}"
    return [measure], [Finding(cause.kind, words, cause.fix, cause=cause)]


def _confident_loss(probes: Pair[Probes]) -> _Result:
    expected, actual = probes.map(lambda each: each.confident)
    if not (expected and actual):
        return [], []
    apart = expected.loss - actual.loss
    apart = min(abs(apart), abs(apart + expected.penalty - actual.penalty))
    size = max(abs(expected.loss), abs(expected.loss + expected.penalty))
    measure = Measure(1, "probe", "loss", "confident", apart, LOOSE_RTOL * size, size)
    words = "the losses part once the model is sure of its outputs"
    return [measure], [Finding("loss", words, "Look for a clamp or an epsilon in one of them.")]


def _dropout_effect(
    sides: Sides, step: TraceStep, forward: Forward, probes: Pair[Probes]
) -> _Result:
    on = forward.comparable("output", *probes.map(lambda each: each.outputs["dropout"]))
    output = step.forward.values["output"].reshape(on.reference.shape[1:])
    off = forward.comparable("output", output, on.candidate[0]).reference
    effects = on.map(lambda outputs: float(np.sqrt(np.mean((outputs - off) ** 2))))
    tolerance = forward.outputs[0].tolerance * max(
        1, magnitude(on.reference) / (magnitude(off) or 1)
    )
    apart = distance(*on)
    if not dropout.has_the_same_masks(sides):
        apart = distance(*effects)
        tolerance += (_EFFECT_FACTOR - 1) * min(effects)
    words = "the dropout that was switched off moves the outputs by {effects}"
    fix = "Apply it to the same tensors, along the same axes."
    measure = Measure(1, "probe", "model", "dropout", apart, tolerance, effects.reference)
    return [measure], [Finding("dropout_effect", words, fix, effects=effects)]
