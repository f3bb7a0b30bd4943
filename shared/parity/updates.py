"""The optimizer's part of a step: each weight's update, and the state left behind.

Both optimizers get the reference's gradients, so whatever differs here is the optimizer's doing.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shared.description import STATISTICS, Tensors
from shared.parity.formulas import Formula, Simulation, StepInput
from shared.parity.measures import SAFETY, Cause, Measure, distance, magnitude, split_name
from shared.parity.optimizer_causes import ACCEPTABLE_FIELDS, formula_causes
from shared.parity.schedules import Schedules
from shared.parity.sides import ReferenceStep, Sides

_SAMPLE = 512
_TORCH_CLIP_EPSILON = 1e-6
"""What `clip_grad_norm_` adds to the norm that it divides by."""

Settings = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class _Seen:
    """A sample of one tensor's elements at one step."""

    given: StepInput
    rates: tuple[float, float]
    updates: tuple[np.ndarray, np.ndarray]
    """Theirs and ours, like the rates."""
    measure: Measure


class Updates:
    def __init__(self, sides: Sides) -> None:
        self._sides = sides
        self._history: dict[str, list[_Seen]] = defaultdict(list)
        self._formulas: dict[str, tuple[Formula, Formula]] = {}
        self._tolerated: dict[str, tuple[Simulation, Simulation]] = {}
        self._differing: dict[str, None] = {}
        self._given: Tensors = {}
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

    def expect(self, gradients: Tensors, settings: Settings, moved: dict[str, float]) -> None:
        """Before the update: what our optimizer is given, and the decay left for it to add."""
        self._given, self._settings, self._moved = gradients, settings, moved

    def compare(self, step: ReferenceStep, after: Tensors, state: Tensors) -> Iterator[Measure]:
        norms = {name: float(np.linalg.norm(value)) for name, value in self._given.items()}
        global_norm = math.hypot(*norms.values())
        for name in (name for name in after if not name.endswith(STATISTICS)):
            before = step.before[name]
            theirs, ours = step.after[name] - before, after[name] - before
            own = {n: state[n] for n in state if split_name(n)[0] == name}
            expected = {n: step.state[n] for n in own if n in step.state}
            declared = step.facts["optimizer"].get(name)
            if declared and name in self._settings:
                given = StepInput(before, self._given[name], norms[name], global_norm)
                self._declare(name, declared)
                rates = declared["lr"], self._settings[name]["lr"]
                theirs, expected = self._with_accepted(name, given, rates[0], theirs, expected)
            update = self._measure(step, "update", name, theirs, ours, magnitude(before))
            if name in self._formulas:
                sample = slice(None, None, max(1, before.size // _SAMPLE) | 1)
                weight, gradient, *updates = (
                    each.ravel()[sample].copy()
                    for each in (before, self._given[name], step.after[name] - before, ours)
                )
                part = replace(given, weight=weight, gradient=gradient)
                self._history[name].append(_Seen(part, rates, (updates[0], updates[1]), update))
            states = [self._measure(step, "state", n, expected[n], own[n], 0.0) for n in expected]
            if any(measure.differs for measure in (update, *states)):
                self._differing[name] = None
            yield from (update, *states)
        self._given = {}

    def causes(self, schedules: Schedules) -> list[Cause]:
        causes, explained = [], set()
        for name in self._differing:
            if name not in self._formulas:
                causes.append(self._untrained(name))
                continue
            rates = np.array([seen.rates for seen in self._history[name]]).T
            if (alike := (self._formulas[name], rates.tobytes())) in explained:
                continue
            found = self._formula_causes(name) + schedules.explain(rates)
            explained |= {alike} if found else set()
            causes += found
        return causes

    def momentum_causes(self) -> list[Cause]:
        """Of a difference that only a change of rate, after the checked steps, would show."""
        waived = "sgd_momentum" in self._sides.accepted
        for name, (theirs, ours) in () if waived else self._formulas.items():
            if theirs.momentum and ours.momentum and theirs.momentum_style != ours.momentum_style:
                restyled = replace(theirs, momentum_style=ours.momentum_style)
                return formula_causes(self._sides, theirs, restyled, name)
        return []

    def decay_causes(self) -> Iterator[tuple[str, Cause]]:
        """By layer. A usual weight decay is smaller than the rounding of Adam's constants."""
        for name, (theirs, ours) in self._formulas.items():
            decayed = replace(theirs, weight_decay=ours.weight_decay, decoupled=ours.decoupled)
            if self._history[name][-1].given.weight.any():
                layer = split_name(name)[0]
                yield from ((layer, c) for c in formula_causes(self._sides, theirs, decayed, layer))

    def _declare(self, name: str, declared: dict[str, Any]) -> None:
        copies = [each or 1 for each in self._sides.setting(split_name(name)[0], "trained biases")]
        copies = copies if name.endswith("/bias") else [1, 1]
        theirs = Formula.declared(declared | {"copies": copies[0]})
        if decay := self._moved.get(name):
            total = decay + (0.0 if theirs.decoupled else theirs.weight_decay)
            theirs = replace(theirs, weight_decay=total, decoupled=False).normalized()
        ours = Formula.declared(self._settings[name] | {"copies": copies[1]}, theirs)
        self._formulas[name] = theirs, ours
        fields = (f for kind in self._sides.accepted for f in ACCEPTABLE_FIELDS.get(kind, ()))
        tolerated = replace(
            theirs, **{field: getattr(ours, field) for field in fields}
        ).normalized()
        comparable = theirs.known and theirs.kind == ours.kind
        if comparable and theirs.differences(tolerated) and name not in self._tolerated:
            self._tolerated[name] = Simulation(theirs), Simulation(tolerated)
            self.accepted += formula_causes(self._sides, theirs, tolerated, split_name(name)[0])

    def _with_accepted(
        self, name: str, given: StepInput, rate: float, update: np.ndarray, state: Tensors
    ) -> tuple[np.ndarray, Tensors]:
        """The reference's update and state, plus just what the accepted differences change."""
        if name not in self._tolerated:
            return update, state
        plain, changed = self._tolerated[name]
        update = update + changed.update(given, rate) - plain.update(given, rate)
        slots = {each: split_name(each)[1] for each in state}
        return update, {n: state[n] + changed.slots[s] - plain.slots[s] for n, s in slots.items()}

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

    def _reproduces(self, formula: Formula, name: str, side: int) -> bool:
        simulation = Simulation(formula)
        for seen in self._history[name]:
            observed, measure = seen.updates[side], seen.measure
            allowed = measure.tolerance * max(1, magnitude(observed) / (measure.size or math.inf))
            with np.errstate(all="ignore"):
                if (
                    not distance(simulation.update(seen.given, seen.rates[side]), observed)
                    <= allowed
                ):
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
