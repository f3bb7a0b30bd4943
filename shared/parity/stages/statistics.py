"""The statistics stage: BatchNorm's running mean and variance."""

import numpy as np

from twinrun.shared.model.description import STATISTICS, Description, Tensors
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, best_factor, distance, magnitude
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.tolerances import NOISE_FACTOR, same_constant
from twinrun.shared.parity.trace import ForwardPass, TensorMap, TraceStep


def compare(sides: Sides, evidence: Evidence, steps: Pair[TraceStep], *, downstream: bool) -> None:
    layers = [RunningStatistics(sides, steps, layer) for layer in steps.reference.bessel_terms]
    causes = evidence.take_accepted(cause for layer in layers for cause in layer.causes())
    measures = (measure for layer in layers for measure in layer.measures())
    evidence.add(measures, lambda: causes, downstream=downstream)


def frozen_cause(side: str) -> Finding:
    return Finding(
        "batchnorm_frozen",
        "BatchNorm stays in evaluation mode while training in {side}",
        "Freeze it on both sides or on neither. A plain loop's model.train() undoes eval(), so "
        "override train() to keep it frozen.",
        side=side,
    )


def call_count_causes(sides: Sides, values: Pair[TensorMap]) -> list[Finding]:
    """A shared tower may run once on its joined inputs, unless it takes a batch's statistics."""
    alike: dict[Pair[int], list[str]] = {}
    for layer in sides.reference.layers:
        if layer.kind == "batch_norm" and "moving_mean" not in layer.frozen:
            calls = Pair(*(len(_inputs_of(layer.name, each)) for each in values))
            if all(calls) and calls.reference != calls.candidate:
                alike.setdefault(calls, []).append(layer.name)
    words = "the number of BatchNorm's calls in a step is {calls} ({layers})"
    fix = "Call it as often on both sides: each call normalizes by its own batch's statistics."
    return [
        Finding("batchnorm_calls", words, fix, calls=calls, layers=layers)
        for calls, layers in alike.items()
    ]


def bessel_terms(model: Description, forward: ForwardPass, share: float, samples: int) -> Tensors:
    """By layer, one worker's part of what an unbiased variance has beyond the biased one."""
    terms: Tensors = {}
    for layer in (each for each in model.layers if each.kind == "batch_norm"):
        (channels,) = layer.shapes["moving_mean"]
        momentum = layer.settings.get("momentum")
        for name in _inputs_of(layer.name, forward.values):
            values = forward.values[name]
            if model.channels_first:
                values = values.reshape(samples, channels, -1).swapaxes(1, 2)
            rows = values.reshape(-1, channels)
            earlier = terms.get(layer.name, 0) * (momentum if isinstance(momentum, float) else 0)
            terms[layer.name] = earlier + share * rows.var(axis=0) / max(len(rows) - 1, 1)
    return terms


def _inputs_of(layer: str, values: TensorMap) -> list[str]:
    """The names of a layer's inputs, in the order of its calls."""
    names = (name for name in values if name.startswith(f"{layer}/input"))
    return sorted(names, key=lambda name: (len(name), name))


class RunningStatistics:
    """One BatchNorm layer's statistics, which become `momentum * old + (1 - momentum) * batch`."""

    def __init__(self, sides: Sides, steps: Pair[TraceStep], layer: str) -> None:
        def statistics(weights: TensorMap) -> Tensors:
            return {role: weights[f"{layer}/{role}"] for role in STATISTICS}

        self._sides = sides
        self._step = steps.reference
        self._layer = layer
        self._old = statistics(steps.reference.before)
        self._expected, self._actual = steps.map(lambda step: statistics(step.update.weights))
        declared, self._candidate_momentum = sides.setting(layer, "momentum")
        self._momentum = declared if isinstance(declared, float) and declared < 1 else 0.0
        self._unbiased = sides.setting(layer, "variance").reference == "unbiased"

    def measures(self) -> list[Measure]:
        """Measures against the reference's values, changed by the differences that are accepted."""
        momentum = self._momentum
        accepted = {cause.kind for cause in self.causes()} & set(self._sides.accepted)
        if "batchnorm_momentum" in accepted or same_constant(momentum, self._candidate_momentum):
            momentum = self._found_momentum() or momentum
        return self._against(momentum, self._unbiased ^ ("batchnorm_variance" in accepted))

    def causes(self) -> list[Finding]:
        """The causes that the declared settings show, or that reproduce the observed values."""
        for side, new in zip(self._sides.names, (self._expected, self._actual), strict=True):
            if all(np.array_equal(self._old[role], new[role]) for role in STATISTICS):
                differs = any(m.differs for m in self._against(self._momentum, self._unbiased))
                return [frozen_cause(side)] if differs else []
        if (momentum := self._found_momentum()) is None:
            return []
        causes = []
        if not same_constant(self._momentum, momentum):
            words = "BatchNorm momentum (the old value's weight) is {values}"
            fix = (
                "Use torch_impl.layers.BatchNorm, or momentum={in_torch:.6g}: PyTorch's weighs the "
                "new value."
            )
            fields = {"values": Pair(self._momentum, momentum), "in_torch": 1 - self._momentum}
            causes.append(Finding("batchnorm_momentum", words, fix, **fields))
        reference, candidate = self._sides.setting(self._layer, "variance")
        if candidate is None and self._variance_fits(momentum, not self._unbiased):
            candidate = reference if self._variance_fits(momentum, self._unbiased) else "unbiased"
        if reference and candidate and reference != candidate:
            words = "BatchNorm's running variance is {values}"
            in_keras = reference if self._sides.names.reference.startswith("tf") else candidate
            like = "torch_impl.layers.BatchNorm" if in_keras == "biased" else "nn.BatchNorm2d"
            fix = f"Use {like}, or accept it with parity.accept=[batchnorm_variance]."
            values = Pair(reference, candidate)
            causes.append(Finding("batchnorm_variance", words, fix, values=values))
        return causes

    def _variance_fits(self, momentum: float, unbiased: bool) -> bool:
        return not self._against(momentum, unbiased)[1].differs

    def _batch(self, role: str) -> np.ndarray:
        """The batch's own statistic, solved from the reference's update."""
        return (self._expected[role] - self._momentum * self._old[role]) / (1 - self._momentum)

    def _found_momentum(self) -> float | None:
        """The candidate's momentum: as it declares it, or else as its running mean shows it."""
        if isinstance(self._candidate_momentum, float):
            return self._candidate_momentum
        role = "moving_mean"
        moved = self._actual[role] - self._old[role]
        pull = self._batch(role) - self._old[role]
        factor = best_factor(moved, pull, self._tolerance(role) / (1 - self._momentum))
        return None if factor is None else round(1 - factor, 6)

    def _tolerance(self, role: str) -> float:
        rounding = self._sides.rounding
        noise = self._step.forward.noise[f"{self._layer}/{role}"]
        size = self._batch(role)
        if role == "moving_mean":  # The values may cancel in their mean, and their errors need not.
            size = np.sqrt(size**2 + np.abs(self._batch("moving_variance")))
        newly_added = (1 - self._momentum) * magnitude(size)
        storage = NOISE_FACTOR * rounding.resolution * magnitude(self._expected["moving_variance"])
        return rounding.tolerance(noise, newly_added) + storage

    def _against(self, momentum: float, unbiased: bool) -> list[Measure]:
        """Measures against what the reference would hold, had it these settings."""
        measures = []
        gain = max(1, (1 - momentum) / (1 - self._momentum))
        for role in STATISTICS:
            expected = self._expected[role]
            if (momentum, unbiased) != (self._momentum, self._unbiased):
                batch = self._batch(role)
                if role == "moving_variance":
                    batch += (unbiased - self._unbiased) * self._step.bessel_terms[self._layer]
                expected = momentum * self._old[role] + (1 - momentum) * batch
            apart = distance(expected, self._actual[role])
            figures = apart, gain * self._tolerance(role), magnitude(expected)
            measures.append(Measure(self._step.number, "statistics", self._layer, role, *figures))
        return measures
