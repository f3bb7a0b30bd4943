"""The optimizer's part of a step: each weight's update, and the state left behind.

Both optimizers get the reference's gradients, so whatever differs here is the optimizer's doing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.parity.formulas import Formula, Simulation, StepInput, sample_of
from twinrun.shared.parity.measures import SAFETY, Cause, Measure, distance, magnitude, split_name
from twinrun.shared.parity.observer import Alternative
from twinrun.shared.parity.optimizer_causes import ACCEPTABLE_FIELDS, formula_causes, sparse_cause
from twinrun.shared.parity.schedules import Schedules
from twinrun.shared.parity.sides import ReferenceStep, Sides

_TORCH_CLIP_EPSILON = 1e-6
"""What `clip_grad_norm_` adds to the norm that it divides by."""

_DECLARED = (
    *(("weight_decay", "decoupled"), ("amsgrad",), ("clip",), ("centered",), ("nesterov",)),
    *(("epsilon", "epsilon_style"), ("beta_1",), ("beta_2",), ("rho",), ("momentum",)),
)
"""The fields of a `Formula` that can differ without a few steps showing it."""

Settings = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class _Seen:
    """A sample of one tensor's elements at one step."""

    given: StepInput
    rates: tuple[float, float]
    updates: tuple[np.ndarray, np.ndarray]
    """Theirs and ours, like the rates."""
    measure: Measure

    @classmethod
    def of(
        cls,
        given: StepInput,
        rates: tuple[float, float],
        updates: tuple[np.ndarray, np.ndarray],
        measure: Measure,
    ) -> "_Seen":
        weight, gradient, theirs, ours = map(sample_of, (given.weight, given.gradient, *updates))
        return cls(replace(given, weight=weight, gradient=gradient), rates, (theirs, ours), measure)


class Updates:
    def __init__(self, sides: Sides) -> None:
        self._sides = sides
        self._history: dict[str, list[_Seen]] = defaultdict(list)
        self._formulas: dict[str, tuple[Formula, Formula]] = {}
        self._tolerated: dict[str, tuple[Simulation, Simulation]] = {}
        self._expected: dict[str, Formula] = {}
        self._differing: dict[str, None] = {}
        self._sparse: dict[str, None] = {}
        self._given = StepGradients({})
        self._hooked: set[str] = set()
        self._settings: Settings = {}
        self._moved: dict[str, float] = {}
        self.accepted: list[Cause] = []

    def decays(self, step: ReferenceStep, settings: Settings) -> dict[str, float]:
        """How much more decay our optimizer may add to each gradient than theirs does."""

        def coupled(declared: dict[str, Any]) -> float:
            return 0.0 if declared.get("decoupled") else declared.get("weight_decay", 0.0)

        theirs = step.facts["optimizer"]
        return {
            name: coupled(own) - coupled(theirs.get(name, {})) for name, own in settings.items()
        }

    def expect(
        self, given: StepGradients, settings: Settings, moved: dict[str, float], hooked: set[str]
    ) -> None:
        """Before the update: what our optimizer is given, the decay left for it to add, and the
        tensors whose gradient a hook changes on the way."""
        self._given, self._settings, self._moved = given, settings, moved
        self._hooked |= hooked

    def compare(self, step: ReferenceStep, after: Tensors, state: Tensors) -> Iterator[Measure]:
        gradients = self._given.dense
        norms = {name: float(np.linalg.norm(value)) for name, value in gradients.items()}
        global_norm = math.hypot(*norms.values())
        for name in (name for name in after if not name.endswith(STATISTICS)):
            given = None
            if step.facts["optimizer"].get(name) and name in self._settings:
                given = StepInput(step.before[name], gradients[name], norms[name], global_norm)
            own = {n: state[n] for n in state if split_name(n)[0] == name and n in step.state}
            yield from self._compare_tensor(step, name, given, after[name], own)
        self._given = StepGradients({})

    def _compare_tensor(
        self,
        step: ReferenceStep,
        name: str,
        given: StepInput | None,
        after: np.ndarray,
        state: Tensors,
    ) -> list[Measure]:
        before = given.weight if given else step.before[name]
        shifts: Tensors = {}
        if given:
            self._declare(name, declared := step.facts["optimizer"][name])
            shifts = self._accepted_shifts(name, given, declared["lr"])

        def against(expected: Alternative) -> list[Measure]:
            update = expected.weights[name] - before + shifts.get(name, 0)
            slots = {n: expected.state[n] + shifts.get(n, 0) for n in state}
            return [
                self._measure(step, "update", name, update, after - before, magnitude(before)),
                *(self._measure(step, "state", n, slots[n], state[n], 0.0) for n in state),
            ]

        options = [Alternative(False, False, step.after, step.state), *step.alternatives]
        chosen, measures = self._nearest(options, against)
        if any(measure.differs for measure in measures):
            self._differing[name] = None
        if given:
            updates = chosen.weights[name] - before, after - before
            rates = declared["lr"], self._settings[name]["lr"]
            self._history[name].append(_Seen.of(given, rates, updates, measures[0]))
        if not chosen.dense:
            return measures
        as_fit = next(o for o in options if o.unconstrained == chosen.unconstrained)
        updates = as_fit.weights[name] - before, chosen.weights[name] - before
        if not self._measure(step, "update", name, *updates, magnitude(before)).differs:
            return measures
        self._sparse |= dict.fromkeys(step.sparse)
        return measures if "sparse_updates" in self._sides.accepted else against(as_fit)

    def _nearest(
        self, options: list[Alternative], against: Callable[[Alternative], list[Measure]]
    ) -> tuple[Alternative, list[Measure]]:
        """The first that agrees. If none does, the one that the port could be expected to make."""
        tried = []
        for option in options:
            tried.append((option, against(option)))
            if not any(measure.differs for measure in tried[-1][1]):
                return tried[-1]
        styles = {self._settings.get(name, {}).get("style") for name in self._given.sparse}
        return [each for each in tried if not (each[0].dense and "keras" in styles)][-1]

    def proven_formulas(self) -> dict[str, Formula]:
        """By tensor, the reference's formula, where it gives our updates and so can be run on."""
        if self._moved and any(formula.clip for formula in self._expected.values()):
            return {}  # A penalty's gradient is clipped with the rest, which no formula here does.
        constrained = {layer.name for layer in self._sides.theirs.layers if layer.constrained}
        return {
            name: formula
            for name, formula in self._expected.items()
            if name in self._sides.trained and split_name(name)[0] not in constrained
            if self._reproduces(formula, name, 1, rate_of=0)
        }

    def sparse_causes(self) -> list[Cause]:
        return [sparse_cause(list(self._sparse))] if self._sparse else []

    def causes(self, schedules: Schedules) -> list[Cause]:
        causes, explained = [], set()
        for name in self._differing:
            if name not in self._formulas:
                causes.append(self._untrained(name))
                continue
            rates = np.array([seen.rates for seen in self._history[name]]).T
            alike = self._formulas[name], rates.tobytes()
            if alike in explained or self._is_clipped_otherwise(name):
                continue
            found = self._formula_causes(name) + schedules.explain(rates)
            explained |= {alike} if found else set()
            causes += found
        return (causes or self._causes_outside_the_formula()) + self.sparse_causes()

    def _is_clipped_otherwise(self, name: str) -> bool:
        """Both sides clip each tensor by its norm, in a layer whose tensors are not the same."""
        layer = self._sides.theirs.layer(split_name(name)[0])
        clips = {formula.clip and formula.clip[0] for formula in self._formulas.get(name, ())}
        return clips == {"clipnorm"} and bool(layer and layer.kind in ("attention", "gru"))

    def _causes_outside_the_formula(self) -> list[Cause]:
        sides = self._sides
        for name in self._differing:
            if self._is_clipped_otherwise(name):
                layer = split_name(name)[0]
                words = f"clipnorm clips each tensor, and {layer} has other tensors in PyTorch"
                fix = "Clip its query, key and value apart, and a GRU's two biases together."
                return [Cause("clipping", words, fix)]
            if name in self._hooked:
                words = f"a hook changes the gradient of {name} in {sides.our_name}"
                return [Cause("gradient_hook", words, "Do in it what the Keras optimizer does.")]
        return []

    def momentum_causes(self) -> list[Cause]:
        """Of a difference that only a change of rate, after the checked steps, would show."""
        waived = "sgd_momentum" in self._sides.accepted
        for name, (theirs, ours) in () if waived else self._formulas.items():
            if theirs.momentum and ours.momentum and theirs.momentum_style != ours.momentum_style:
                restyled = replace(theirs, momentum_style=ours.momentum_style)
                return formula_causes(self._sides, theirs, restyled, name)
        return []

    def declared_causes(self) -> Iterator[tuple[str, Cause]]:
        """By layer, for updates that agree: the settings that differ, and that these steps could
        not show. One that would have shown is made up for elsewhere, as clipping is in a hook."""
        waived = {f for kind in self._sides.accepted for f in ACCEPTABLE_FIELDS.get(kind, ())}
        for fields in (fields for fields in _DECLARED if fields[0] not in waived):
            changed = {
                name: replace(theirs, **{field: getattr(ours, field) for field in fields})
                for name, (theirs, ours) in self._formulas.items()
                if theirs.known or fields[0] in ("weight_decay", "amsgrad")
                if fields[0] != "weight_decay" or self._history[name][-1].given.weight.any()
            }
            changed = {n: f for n, f in changed.items() if f.differences(self._formulas[n][0])}
            if not any(self._would_show(formula, name) for name, formula in changed.items()):
                for name, formula in changed.items():
                    layer, theirs = split_name(name)[0], self._formulas[name][0]
                    yield from (
                        (layer, c) for c in formula_causes(self._sides, theirs, formula, layer)
                    )

    def _would_show(self, changed: Formula, name: str) -> bool:
        theirs = self._formulas[name][0]
        return theirs.known and self._reproduces(theirs, name, 0) > self._reproduces(
            changed, name, 0
        )

    def _declare(self, name: str, declared: dict[str, Any]) -> None:
        copies = [each or 1 for each in self._sides.setting(split_name(name)[0], "trained biases")]
        copies = copies if name.endswith("/bias") else [1, 1]
        theirs = Formula.declared(declared | {"copies": copies[0]})
        if decay := self._moved.get(name):
            total = decay + (
                theirs.weight_decay if theirs.is_plain_sgd or not theirs.decoupled else 0.0
            )
            theirs = replace(theirs, weight_decay=total, decoupled=False).normalized()
        ours = Formula.declared(self._settings[name] | {"copies": copies[1]}, theirs)
        self._formulas[name] = theirs, ours
        fields = (f for kind in self._sides.accepted for f in ACCEPTABLE_FIELDS.get(kind, ()))
        tolerated = replace(
            theirs, **{field: getattr(ours, field) for field in fields}
        ).normalized()
        comparable = theirs.known and theirs.kind == ours.kind
        self._expected |= {name: tolerated} if comparable else {}
        if comparable and theirs.differences(tolerated) and name not in self._tolerated:
            self._tolerated[name] = Simulation(theirs), Simulation(tolerated)
            self.accepted += formula_causes(self._sides, theirs, tolerated, split_name(name)[0])

    def _accepted_shifts(self, name: str, given: StepInput, rate: float) -> Tensors:
        """What the accepted differences change in the reference's update and in its slots."""
        if name not in self._tolerated:
            return {}
        plain, changed = self._tolerated[name]
        update = changed.update(given, rate) - plain.update(given, rate)
        slots = {f"{name}/{slot}": changed.slots[slot] - plain.slots[slot] for slot in plain.slots}
        return slots | {name: update}

    def _measure(
        self, step: ReferenceStep, stage: Any, name: str, theirs: Any, ours: Any, weight: float
    ) -> Measure:
        tensor = name if stage == "update" else split_name(name)[0]
        rounding, size = self._sides.rounding, magnitude(theirs)
        noise = size * _sensitivity(step.facts["optimizer"].get(tensor, {}))
        tolerance = rounding.tolerance(noise + rounding.resolution * weight, size)
        if decay := self._moved.get(tensor):  # Taken out of the gradient, and added to it again.
            tolerance += SAFETY * rounding.resolution * abs(decay) * magnitude(step.before[tensor])
        layer = split_name(tensor)[0]
        within = name.removeprefix(f"{layer}/")
        return Measure(step.number, stage, layer, within, distance(theirs, ours), tolerance, size)

    def _formula_causes(self, name: str) -> list[Cause]:
        (theirs, ours), layer = self._formulas[name], split_name(name)[0]
        if (steps := ours.gradient_accumulation_steps) != theirs.gradient_accumulation_steps:
            summed = replace(theirs, gradient_accumulation_steps=steps)
            return formula_causes(self._sides, theirs, summed, layer)
        if not (theirs.known and ours.known):
            return (
                formula_causes(self._sides, theirs, ours, layer) if ours.kind != theirs.kind else []
            )
        found = [
            next((f for f in formula.variants(other) if self._reproduces(f, name, side)), None)
            for side, (formula, other) in enumerate([(theirs, theirs), (ours, theirs)])
        ]
        return (
            formula_causes(self._sides, found[0], found[1], layer) if found[0] and found[1] else []
        )

    def _reproduces(
        self, formula: Formula, name: str, side: int, rate_of: int | None = None
    ) -> bool:
        """`side` is 0 for their updates and 1 for ours, at that side's rates unless told."""
        simulation = Simulation(formula)
        for seen in self._history[name]:
            observed, measure = seen.updates[side], seen.measure
            allowed = measure.tolerance * max(1, magnitude(observed) / (measure.size or math.inf))
            with np.errstate(all="ignore"):
                update = simulation.update(
                    seen.given, seen.rates[side if rate_of is None else rate_of]
                )
            if not distance(update, observed) <= allowed:
                return False
        return True

    def _untrained(self, name: str) -> Cause:
        sides, (layer, role) = self._sides, split_name(name)
        for side, model in ((sides.their_name, sides.theirs), (sides.our_name, sides.ours)):
            if (found := model.layer(layer)) and role in found.frozen:
                fix = "Freeze the same layers on both sides."
                return Cause("frozen", f"{layer} is frozen in {side} only", fix)
        side = sides.their_name if name in self._settings else sides.our_name
        words = f"the optimizer in {side} was not given the weights of {layer}"
        return Cause("not_optimized", words, "Build the optimizer from model.parameters().")


def _sensitivity(settings: dict[str, Any]) -> float:
    """The relative change in an update when the optimizer's constants are rounded to float32.

    A decay rate c enters as 1 - c, which magnifies its rounding: a thousandfold for 0.999.
    """
    rates = [v for k, v in settings.items() if k != "lr" and isinstance(v, float) and 0.5 < v < 1]
    limit = settings.get("clipnorm") or settings.get("global_clipnorm") or math.inf
    rounded = sum(abs(float(np.float32(rate)) - rate) / (1 - rate) for rate in rates)
    return rounded + _TORCH_CLIP_EPSILON / limit
