"""The gradients, once the workers have combined them."""

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import SparseRows, StepGradients
from twinrun.shared.parity.measures import (
    SAFETY,
    Cause,
    Measure,
    best_factor,
    distance,
    magnitude,
    split_name,
)
from twinrun.shared.parity.sides import ReferenceStep, Sides


class Gradients:
    """Keras's L2 penalty is part of the gradient, and PyTorch's weight decay is added later, by
    the optimizer. So a gradient may agree only once the declared decay is added to it. Likewise
    a gradient hook may stand for a part of Keras's backward pass, or of its optimizer."""

    def __init__(
        self,
        sides: Sides,
        step: ReferenceStep,
        found: StepGradients,
        hooked: Tensors,
        decays: dict[str, float],
    ) -> None:
        in_backward = {
            name: value
            for name, value in hooked.items()
            if name in step.gradients
            and distance(step.gradients[name], value)
            < distance(step.gradients[name], found.dense[name])
        }
        ours = found.dense | in_backward
        self._sides, self._step, self._ours, self._sparse = sides, step, ours, found.sparse
        self.hooks_in_optimizer = hooked.keys() - in_backward.keys()
        self.moved_to_optimizer: dict[str, float] = {}
        """The decay, by tensor, that their gradient holds and our optimizer is to add."""
        names = [n for n in reversed(ours) if n in step.gradients]  # As the backward pass goes.
        largest = max((magnitude(step.gradients[name]) for name in names), default=0.0)
        self.measures = [self._measure(name, decays.get(name, 0.0), largest) for name in names]

    def for_optimizer(self, stress: float) -> StepGradients:
        """Their gradients, so that the update is compared apart from all that came before it."""
        chosen = dict(self._ours)
        for name in (name for name in chosen if name in self._step.gradients):
            chosen[name] = self._step.gradients[name] * stress
            if decay := self.moved_to_optimizer.get(name):
                chosen[name] -= decay * self._step.before[name]
        sparse = {
            name: SparseRows(rows.indices, rows.values * stress)
            for name, rows in self._step.sparse.items()
            if name in self._sparse and self._has_their_rows(name)
        }
        return StepGradients(chosen, sparse)

    def causes(self, share: float) -> list[Cause]:
        first = next(measure for measure in self.measures if measure.differs)
        sides, name, tolerance = self._sides, f"{first.layer}/{first.tensor}", first.tolerance
        theirs, ours, our_name = self._step.gradients[name], self._ours[name], sides.our_name
        if not ours.any():
            words = f"no gradient reaches {name} in {our_name}"
            return [Cause("no_gradient", words, "Look for a detach() or no_grad after that layer.")]
        if sides.workers > 1:
            local = self._step.values[f"local/{name}"]
            if any(distance(ours, local * each) <= tolerance for each in (1, share)):
                words = f"the gradients are not reduced in {our_name}: each worker keeps its own"
                return [Cause("not_reduced", words, "Average the gradients over the workers.")]
            if distance(ours / sides.workers, theirs) <= tolerance:
                words = f"the gradients are summed over the workers in {our_name}, not averaged"
                return [Cause("summed", words, "Divide by the number of workers.")]
        if factor := best_factor(
            ours, theirs, tolerance * max(1, magnitude(ours) / (first.size or 1))
        ):
            words = f"the gradient of {name} is scaled by {factor:.6g} in {our_name}"
            return [Cause("gradient_scale", words, "Remove the factor.")]
        if penalty := best_factor(theirs - ours, self._step.before[name], tolerance):
            return [self._penalty_cause(name, penalty)]
        if index := sides.differing_settings(first.layer).get("padding_idx"):
            words = f"padding_idx, which gives a row no gradient, is {sides.both(*index)}"
            return [Cause("padding_idx", words, "Leave it unset: Keras trains every row.")]
        return []

    def _has_their_rows(self, name: str) -> bool:
        """Rows that are missing from a gradient that differs are no second fault."""
        differs = any(each.differs for each in self.measures)
        theirs, ours = self._step.sparse[name], self._sparse[name]
        return differs or np.array_equal(theirs.occurrences, ours.occurrences)

    def _measure(self, name: str, decay: float, largest: float) -> Measure:
        theirs, rounding = self._step.gradients[name], self._sides.rounding
        apart = distance(theirs, self._ours[name])
        if decay:
            with_decay = distance(theirs, self._ours[name] + decay * self._step.before[name])
            if with_decay < apart:
                apart, self.moved_to_optimizer[name] = with_decay, decay
        size = magnitude(theirs)
        tolerance = rounding.tolerance(self._step.facts["gradient_noise"][name], size)
        # A gradient that is zero but for noise, such as a bias's before BatchNorm, is what is left
        # of a sum of far larger terms, so its noise is on the scale of the other gradients.
        tolerance += SAFETY * rounding.resolution * largest
        return Measure(self._step.number, "gradient", *split_name(name), apart, tolerance, size)

    def _penalty_cause(self, name: str, excess: float) -> Cause:
        sides, decay = self._sides, self.moved_to_optimizer.get(name, 0.0)
        declared = f"a decay of {abs(decay):g}" if decay else "none in its gradient"
        having, other = (sides.their_name, sides.our_name)[:: int(np.sign(excess))]
        return Cause(
            "l2_penalty",
            f"{having} has an L2 penalty of {abs(excess) / 2:.4g} on {name}, which is a weight "
            f"decay of {abs(excess):.4g}; {other} has {declared}",
            "For a Keras L2 penalty c, give the penalized tensors l2=c in torch_impl.optimizers, "
            "or weight_decay=2c in PyTorch's own. Decoupled decay, as in AdamW, is something else.",
        )
