"""The batch stage: both sides must be fed the very same samples."""

from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, distance, magnitude
from twinrun.shared.parity.sides import Pair
from twinrun.shared.parity.trace import TraceStep

_SAME_SHARD = Finding(
    "same_shard",
    "the workers are all fed the same shard of data in {candidate}",
    "Give each worker its own slice of the global batch.",
)


def compare(evidence: Evidence, steps: Pair[TraceStep]) -> bool:
    measures = []
    for name in steps.reference.batch:
        expected, actual = (step.batch[name] for step in steps)
        size = magnitude(expected)
        apart = distance(expected, actual) if expected.shape == actual.shape else 1 + size
        measures.append(Measure(steps.reference.number, "batch", "batch", name, apart, 0.0, size))
    return evidence.add(measures, lambda: [_SAME_SHARD] if steps.candidate.same_shard else [])
