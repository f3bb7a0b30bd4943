"""BatchNorm's running statistics."""

import numpy as np

from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.parity.measures import SAFETY, Cause, Measure, best_factor, distance, magnitude
from twinrun.shared.parity.sides import ReferenceStep, Sides, same_constant

_FIX = "Use torch_impl.layers.BatchNorm"


def frozen_cause(side: str) -> Cause:
    return Cause(
        "batchnorm_frozen",
        f"BatchNorm stays in evaluation mode while training in {side}",
        "Freeze it on both sides or on neither. A plain loop's model.train() undoes eval(), so "
        "override train() to keep it frozen.",
    )


def bessel_terms(sides: Sides, step: ReferenceStep, share: float) -> Tensors:
    """This worker's part of what an unbiased variance has beyond the biased one, by layer."""
    terms = {}
    for layer in sides.theirs.layers:
        if layer.kind == "batch_norm":
            rows = step.values[f"{layer.name}/input"].reshape(-1, *layer.shapes["moving_mean"])
            terms[layer.name] = share * rows.var(axis=0) / max(len(rows) - 1, 1)
    return terms


class RunningStatistics:
    """One layer's. Its new values are `momentum * old + (1 - momentum) * batch's`."""

    def __init__(
        self, sides: Sides, step: ReferenceStep, layer: str, after: Tensors, bessel: np.ndarray
    ) -> None:
        self._sides, self._step, self._layer, self._bessel = sides, step, layer, bessel
        self._ours = {role: after[f"{layer}/{role}"] for role in STATISTICS}
        self._old = {role: step.before[f"{layer}/{role}"] for role in STATISTICS}
        self._new = {role: step.after[f"{layer}/{role}"] for role in STATISTICS}
        declared, self._our_momentum = sides.setting(layer, "momentum")
        self._momentum = declared if isinstance(declared, float) and declared < 1 else 0.0
        self._unbiased = sides.setting(layer, "variance")[0] == "unbiased"
        self._frozen = all(np.array_equal(self._old[r], self._new[r]) for r in STATISTICS)

    def measures(self) -> list[Measure]:
        """Against the reference's values, changed by whatever differences were accepted."""
        momentum, unbiased = self._momentum, self._unbiased
        accepted = {cause.kind for cause in self.causes()} & set(self._sides.accepted)
        if "batchnorm_momentum" in accepted or same_constant(momentum, self._our_momentum):
            momentum = self._found_momentum() or momentum
        return self._against(momentum, unbiased ^ ("batchnorm_variance" in accepted))

    def causes(self) -> list[Cause]:
        """Those that the declared settings show, or else that reproduce the observed values."""
        sides, causes, momentum = self._sides, [], self._found_momentum()
        if self._frozen or all(np.array_equal(self._old[r], self._ours[r]) for r in STATISTICS):
            if not any(
                measure.differs for measure in self._against(self._momentum, self._unbiased)
            ):
                return []
            return [frozen_cause(sides.their_name if self._frozen else sides.our_name)]
        if momentum is None:
            return []
        if not same_constant(self._momentum, momentum):
            both = sides.both(self._momentum, momentum)
            words = f"BatchNorm momentum (the old value's weight) is {both}"
            fix = f"{_FIX}, or momentum={1 - self._momentum:.6g}: PyTorch's weighs the new value."
            causes.append(Cause("batchnorm_momentum", words, fix))
        theirs, ours = sides.setting(self._layer, "variance")
        if ours is None and not self._against(momentum, not self._unbiased)[1].differs:
            ours = theirs if not self._against(momentum, self._unbiased)[1].differs else "unbiased"
        if theirs and ours and theirs != ours:
            words = f"BatchNorm's running variance is {sides.both(theirs, ours)}"
            fix = f"{_FIX}, or accept it with parity.accept=[batchnorm_variance]."
            causes.append(Cause("batchnorm_variance", words, fix))
        return causes

    def _batch(self, role: str) -> np.ndarray:
        return (self._new[role] - self._momentum * self._old[role]) / (1 - self._momentum)

    def _found_momentum(self) -> float | None:
        if isinstance(self._our_momentum, float):
            return self._our_momentum
        role = "moving_mean"
        moved, pull = self._ours[role] - self._old[role], self._batch(role) - self._old[role]
        factor = best_factor(moved, pull, self._tolerance(role) / (1 - self._momentum))
        return None if factor is None else round(1 - factor, 6)

    def _tolerance(self, role: str) -> float:
        rounding, noise = self._sides.rounding, self._step.facts["noise"][f"{self._layer}/{role}"]
        newly_added = (1 - self._momentum) * magnitude(self._batch(role))
        own_rounding = SAFETY * rounding.resolution * magnitude(self._new["moving_variance"])
        return rounding.tolerance(noise, newly_added) + own_rounding

    def _against(self, momentum: float, unbiased: bool) -> list[Measure]:
        measures, gain = [], max(1, (1 - momentum) / (1 - self._momentum))
        for role in STATISTICS:
            batch, expected = self._batch(role), self._new[role]
            if role == "moving_variance":
                batch = batch + (unbiased - self._unbiased) * self._bessel
            if (momentum, unbiased) != (self._momentum, self._unbiased):
                expected = momentum * self._old[role] + (1 - momentum) * batch
            figures = distance(expected, self._ours[role]), gain * self._tolerance(role)
            where = self._step.number, "statistics", self._layer, role
            measures.append(Measure(*where, *figures, magnitude(expected)))  # type: ignore[arg-type]
        return measures
