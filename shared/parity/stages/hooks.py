"""What a port does around its optimizer's formula: its clipping hooks and its constraints."""

import math
from collections.abc import Callable

from twinrun.shared.parity import substitutions
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.tolerances import LOOSE_RTOL
from twinrun.shared.parity.trace import Constraints, Trace


def review(sides: Sides, evidence: Evidence, candidate: Trace) -> None:
    if candidate.clips_in_backward and substitutions.averages_gradients(sides.config):
        evidence.doubts.append(substitutions.LOCAL_HOOKS)
        evidence.excused.add("gradient")
    if any(each.hooked for each in candidate.steps[-1].optimizer.values()):
        words = "A hook in {candidate} changes very large gradients, and by none of Keras's clips."
        fix = "Clip all of the optimizer's gradients, once."
        evidence.doubts.append(Finding("gradient_hook", words, fix))


def compare_constraints(evidence: Evidence, found: Constraints) -> None:
    if not found.wrong:
        return
    words = (
        "apart from the optimizer's formula, {candidate} changes {tensors} otherwise than the "
        "constraints in {reference} do"
    )
    fix = (
        "Constrain the same tensors to the same limits, after the update. A Keras kernel's axis 0 "
        "is a Linear's axis 1, and on_before_zero_grad comes after the next forward pass."
    )
    tensors = [measure.name for measure in found.wrong]
    evidence.measures += found.wrong
    # Accepting the kind vouches for what was not seen, and this was.
    evidence.causes["probe"] = [Finding("weight_constraint", words, fix, tensors=tensors)]


def compare_large_gradients(
    evidence: Evidence, traces: Pair[Trace], any_worker: Callable[[object], bool]
) -> None:
    """A `train_step` may clip to a limit that the checked steps do not reach."""
    expected, actual = (trace.probes.gradient_norm if trace.probes else None for trace in traces)
    apart = (
        expected and actual is not None and not math.isclose(expected, actual, rel_tol=LOOSE_RTOL)
    )
    if any_worker(apart):
        words = (
            "With large weights, the gradients of the train_step in {reference} have another norm "
            "than those in {candidate}."
        )
        evidence.doubts.append(
            Finding("clipping", words, "If it clips them, clip alike in the port.")
        )
