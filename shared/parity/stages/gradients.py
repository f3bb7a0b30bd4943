"""The gradient stage: each tensor's gradient, once the workers have combined them."""

import math
from dataclasses import replace

import numpy as np

from twinrun.shared.model.gradients import SparseRows, StepGradients
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import (
    Measure,
    best_factor,
    distance,
    first_differing,
    magnitude,
    scale_factor,
    split_name,
)
from twinrun.shared.parity.sides import Sides
from twinrun.shared.parity.tolerances import NOISE_FACTOR
from twinrun.shared.parity.trace import BackwardPass, TensorMap, TraceStep

TORCH_CLIP_EPSILON = 1e-6
"""What `clip_grad_norm_` adds to the norm that it divides by."""


def sizes_of(gradients: TensorMap) -> tuple[float, float]:
    """The two that clipping may limit: the global norm, and the largest value."""
    norm = math.hypot(*(float(np.linalg.norm(each)) for each in gradients.values()))
    return norm, max(map(magnitude, gradients.values()), default=0.0)


class Gradients:
    """The candidate's gradients of one step, against the reference's.

    Keras's L2 penalty is part of the gradient, and PyTorch's weight decay is added later, by the
    optimizer. So a gradient may agree only once the declared decay is added to it. Likewise a
    gradient hook may stand for a part of Keras's backward pass, or of its optimizer.
    """

    def __init__(
        self,
        sides: Sides,
        reference: TraceStep,
        candidate: BackwardPass,
        optimizer: dict[str, OptimizerSettings],
    ) -> None:
        self._sides = sides
        self._reference = reference
        self._candidate = candidate
        self._optimizer = optimizer
        self._expected = expected = reference.backward.gradients
        self._hooks_in_backward = {
            name
            for name, hooked in candidate.hooked.items()
            if name in expected
            and distance(expected[name], hooked)
            < distance(expected[name], candidate.gradients[name])
        }
        self.hooks_in_optimizer = set(candidate.hooked) - self._hooks_in_backward
        self.l2_as_decay: dict[str, float] = {}
        """By tensor, the decay that the reference's gradient holds and the candidate adds later."""
        names = [name for name in candidate.gradients if name in expected]
        largest = max((magnitude(expected[name]) for name in names), default=0.0)
        self._clipped_sizes = sizes_of(expected) if reference.backward.at_limit else None
        self.measures = [self._measure(name, largest) for name in reversed(names)]

    def compare(self, evidence: Evidence, *, downstream: bool) -> None:
        first = None if downstream else first_differing(self.measures)
        cause = first and self._cause(first)
        measures = self.measures if cause or downstream else map(self._allow_kink, self.measures)
        evidence.add(measures, lambda: [cause] if cause else [], downstream=downstream)

    @property
    def unexplained(self) -> bool:
        """Whether a gradient differs for no known cause, so that a kink may be the reason."""
        first = first_differing(self.measures)
        return first is not None and not self._cause(first)

    def for_optimizer(self) -> StepGradients:
        """What the candidate's optimizer is given: the reference's gradients, so that the update
        is compared apart from all that came before it."""
        scale = self._reference.gradient_scale
        dense = {}
        for name in self._candidate.gradients:
            known = name in self._expected
            dense[name] = self._expected[name] * scale if known else self._actual(name)
            if decay := self.l2_as_decay.get(name):
                dense[name] -= decay * self._reference.before[name]
        # Rows that are missing from a gradient that differs are no second fault.
        differs = first_differing(self.measures)
        actual = self._candidate.sparse
        sparse = {
            name: SparseRows(rows.indices, rows.values * scale)
            for name, rows in self._reference.backward.sparse.items()
            if name in actual
            if differs or np.array_equal(rows.occurrences, actual[name].occurrences)
        }
        return StepGradients(dense, sparse)

    def _actual(self, name: str) -> np.ndarray:
        hooked = name in self._hooks_in_backward
        return (self._candidate.hooked if hooked else self._candidate.gradients)[name]

    def _extra_decay(self, name: str) -> float:
        """How much more decay the candidate's optimizer adds to a gradient than the reference's."""
        if name not in self._optimizer:
            return 0.0
        reference = self._reference.optimizer.get(name)
        return self._optimizer[name].coupled_decay - (reference.coupled_decay if reference else 0.0)

    def _measure(self, name: str, largest: float) -> Measure:
        expected, actual = self._expected[name], self._actual(name)
        apart = distance(expected, actual)
        if decay := self._extra_decay(name):
            with_decay = distance(expected, actual + decay * self._reference.before[name])
            if with_decay < apart:
                apart = with_decay
                self.l2_as_decay[name] = decay
        size = magnitude(expected)
        rounding = self._sides.rounding
        tolerance = rounding.tolerance(self._reference.backward.noise[name], size)
        # A gradient that is zero but for noise, such as a bias's before BatchNorm, is what is left
        # of a sum of far larger terms, so its noise is on the scale of the other gradients.
        tolerance += NOISE_FACTOR * rounding.resolution * largest
        if self._clipped_sizes and size:
            tolerance += size * TORCH_CLIP_EPSILON / self._clipped_sizes[0]
        step = self._reference.number
        return Measure(step, "gradient", *split_name(name), apart, tolerance, size)

    def _allow_kink(self, measure: Measure) -> Measure:
        tolerance = measure.tolerance + 2 * self._candidate.kink_jumps.get(measure.name, 0.0)
        if measure.differs and measure.difference <= tolerance:
            return replace(measure, tolerance=tolerance, at_kink=True)
        return measure

    def _cause(self, measure: Measure) -> Finding | None:
        name = measure.name
        tolerance = measure.tolerance
        expected, actual = self._expected[name], self._actual(name)
        if not actual.any():
            words = "no gradient reaches {tensor} in {candidate}"
            fix = "Look for a detach() or no_grad after that layer."
            return Finding("no_gradient", words, fix, tensor=name)
        limits = self._clipped_sizes
        if limits and not np.isclose(limits, sizes_of(self._candidate.gradients), rtol=1e-4).any():
            words = (
                "the train_step in {reference} clips its gradients, and {candidate} does not alike"
            )
            fix = (
                "Clip to the same limit, in configure_gradient_clipping or with the trainer.* keys."
            )
            return Finding("clipping", words, fix)
        if (workers := self._sides.config.layout.workers) > 1:
            local = self._reference.backward.local[name]
            if any(distance(actual, local * by) <= tolerance for by in (1, self._reference.share)):
                words = "the gradients are not reduced in {candidate}: each worker keeps its own"
                return Finding("not_reduced", words, "Average the gradients over the workers.")
            if distance(actual / workers, expected) <= tolerance:
                words = "the gradients are summed over the workers in {candidate}, not averaged"
                return Finding("summed", words, "Divide by the number of workers.")
        growth = max(1, magnitude(actual) / (measure.size or 1))
        if factor := scale_factor(actual, expected, tolerance * growth):
            words = "the gradient of {tensor} is scaled by {factor:.6g} in {candidate}"
            fix = "Remove the factor."
            return Finding("gradient_scale", words, fix, tensor=name, factor=factor)
        if excess := best_factor(expected - actual, self._reference.before[name], tolerance):
            return self._penalty_cause(name, excess)
        if index := self._sides.differing_settings(measure.layer).get("padding_idx"):
            words = "padding_idx, which gives a row no gradient, is {index}"
            fix = "Leave it unset: Keras trains every row."
            return Finding("padding_idx", words, fix, index=index)
        return None

    def _penalty_cause(self, name: str, excess: float) -> Finding:
        """`excess` is how much more decay the reference's gradient holds than the candidate's."""
        declared = abs(self.l2_as_decay.get(name, 0.0))
        return Finding(
            "l2_penalty",
            "{sides[0]} has an L2 penalty of {l2:.4g} on {tensor}, which is a weight decay of "
            "{decay:.4g}; {sides[1]} has "
            + ("a decay of {declared:g}" if declared else "none in its gradient"),
            "For a Keras L2 penalty c, give the penalized tensors l2=c in torch_impl.optimizers, "
            "or weight_decay=2c in PyTorch's own. Decoupled decay, as in AdamW, is something else.",
            sides=self._sides.names[:: int(np.sign(excess))],
            tensor=name,
            l2=abs(excess) / 2,
            decay=abs(excess),
            declared=declared,
        )
