"""The update and state stages: each weight's update, and the optimizer's state after it.

Both optimizers get the reference's gradients, so whatever differs here is the optimizer's doing.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.optimizer import ACCUMULATOR, AVERAGE, OptimizerSettings
from twinrun.shared.parity.causes.optimizer import (
    accepted_fields,
    sparse_cause,
)
from twinrun.shared.parity.causes.optimizer_formulas import (
    Formula,
    Simulation,
    StepInput,
    subsample,
)
from twinrun.shared.parity.causes.update import UpdateDiagnosis
from twinrun.shared.parity.causes.update_history import SubsampledStep, UpdateHistory
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import (
    Measure,
    Stage,
    distance,
    first_differing,
    magnitude,
    split_name,
)
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages.gradients import TORCH_CLIP_EPSILON, Gradients
from twinrun.shared.parity.stages.schedule import Schedules
from twinrun.shared.parity.tolerances import NOISE_FACTOR
from twinrun.shared.parity.trace import CONSTRAINT_EPSILON, Constraints, TraceStep, Update


class Updates:
    """The two optimizers' updates. They are measured step by step, and diagnosed at the end."""

    diagnosis: UpdateDiagnosis
    _steps: Pair[TraceStep]
    _l2_as_decay: dict[str, float]
    """By tensor, the reference's L2 penalty, where the candidate has it as weight decay."""

    def __init__(self, sides: Sides, constraints: Constraints) -> None:
        self._sides = sides
        self._constrained_alike = set(constraints.proven)
        self._constrained_otherwise = {measure.name for measure in constraints.wrong}
        self._measures: list[Measure] = []
        self._histories: dict[str, UpdateHistory] = {}
        self._accepted: list[Finding] = []
        self._changed_by_hooks: set[str] = set()
        self._accumulated: Tensors = {}
        # Ordered sets of tensors' names.
        self._differing: dict[str, None] = {}
        self._summed_by_candidate: dict[str, None] = {}
        self._summed_by_reference: dict[str, None] = {}

    def add_step(self, steps: Pair[TraceStep], gradients: Gradients) -> None:
        reference, candidate = self._steps = steps
        self.diagnosis = UpdateDiagnosis(self._sides, steps, self._histories)
        self._l2_as_decay = gradients.l2_as_decay
        self._changed_by_hooks.update(candidate.changed_by_hooks)
        given = gradients.for_optimizer()
        self._sparse = list(given.sparse)
        norms = {name: self._norm_to_clip(name, value) for name, value in given.dense.items()}
        global_norm = math.hypot(*norms.values())
        for name in (name for name in candidate.update.weights if not name.endswith(STATISTICS)):
            before = reference.before[name]
            inputs = None
            if name in reference.optimizer and name in candidate.optimizer:
                inputs = StepInput(before, given.dense[name], norms[name], global_norm)
            self._measures += self._measure_tensor(name, before, inputs)
        for name in candidate.backward.sparse_indices:
            settings = candidate.optimizer.get(name)
            if (
                name not in reference.backward.sparse_indices
                and settings
                and settings.squares_each_row
            ):
                self._summed_by_reference[name] = None

    def compare(self, evidence: Evidence, schedules: Schedules) -> bool:
        summed = list(self._summed_by_candidate)
        sparse = [sparse_cause(summed)] if summed else []
        explained = self._differing.keys() <= self._constrained_otherwise
        differs = evidence.add(
            self._measures, lambda: self._causes(schedules) + sparse, downstream=explained
        )
        evidence.accepted += self._accepted
        evidence.take_accepted(sparse)
        evidence.doubts += self._accumulation_doubts()
        return differs

    @property
    def steps_per_update(self) -> int:
        """How many steps make one update, if that is alike on both sides, and otherwise 1."""
        counts = {each.steps_per_update for step in self._steps for each in step.optimizer.values()}
        return counts.pop() if len(counts) == 1 else 1

    @property
    def rtol(self) -> float:
        """The largest factor, less one, by which all updates of a step could differ and agree."""
        by_step: dict[int, float] = {}
        for each in (each for each in self._measures if each.stage == "update" and each.size):
            by_step[each.step] = min(by_step.get(each.step, math.inf), each.tolerance / each.size)
        return max(by_step.values(), default=0.0)

    def matched_formulas(self) -> dict[str, Formula]:
        """By tensor, the reference's formula, where it also gives the candidate's updates."""
        expected = {name: h.expected for name, h in self._histories.items() if h.expected}
        if self._l2_as_decay and any(formula.clip for formula in expected.values()):
            return {}  # A penalty's gradient is clipped with the rest, which no formula here does.
        constrained = {layer.name for layer in self._sides.reference.layers if layer.constrained}
        return {
            name: formula
            for name, formula in expected.items()
            if name in self._sides.trained and split_name(name)[0] not in constrained
            if self._histories[name].is_reproduced_by(formula, 1, rates_of=0)
        }

    def candidate_only_sparse(self) -> list[tuple[str, Finding]]:
        """Sparse gradients whose rows only the candidate's optimizer squares one by one."""
        tensors = list(self._summed_by_reference)
        return [("optimizer", sparse_cause(tensors))] if tensors else []

    def _causes(self, schedules: Schedules) -> list[Finding]:
        unexplained = [name for name in self._differing if name not in self._constrained_otherwise]
        if causes := self.diagnosis.causes(unexplained, schedules.causes_of):
            return causes
        return self.diagnosis.causes_outside_the_formula(self._differing, self._changed_by_hooks)

    def _norm_to_clip(self, name: str, gradient: np.ndarray) -> float:
        """The norm of the gradient, or of the mean that the reference has accumulated with it."""
        step = self._steps.reference
        steps = step.optimizer[name].steps_per_update if name in step.optimizer else 1
        total = gradient + self._accumulated.pop(name) if name in self._accumulated else gradient
        if step.number % steps:
            self._accumulated[name] = total
        return float(np.linalg.norm(total)) / steps

    def _accumulation_doubts(self) -> list[Finding]:
        """The last gradients are the ones that set off clipping, so their effect must be seen."""
        reference, candidate = self._steps
        steps = max((each.steps_per_update for each in reference.optimizer.values()), default=1)
        sums_seen = any(split_name(slot)[1] == ACCUMULATOR for slot in candidate.update.state)
        if reference.number % steps == 0 or (sums_seen and reference.number > steps):
            return []
        words = "The check ends between two updates, which come every {steps} steps."
        fix = "Set train.max_steps to a multiple of {steps}."
        return [Finding("accumulation", words, fix, steps=steps)]

    def _measure_tensor(
        self, name: str, before: np.ndarray, given: StepInput | None
    ) -> list[Measure]:
        reference, candidate = self._steps
        actual = candidate.update.weights[name] - before
        slots = (slot for slot in candidate.update.state if split_name(slot)[0] == name)
        slots_of_both = [slot for slot in slots if slot in reference.update.state]
        shifts = self._accepted_shifts(name, given) if given else {}

        def against(option: Update) -> list[Measure]:
            expected = option.weights[name] - before + shifts.get(name, 0)
            update = self._measure("update", name, Pair(expected, actual), before)
            del expected  # One tensor may be most of a large model.
            return [update, *(of_slot(option, slot) for slot in slots_of_both)]

        def of_slot(option: Update, slot: str) -> Measure:
            values = Pair(option.state[slot] + shifts.get(slot, 0), candidate.update.state[slot])
            if split_name(slot)[1] == AVERAGE:  # The weight's size would swamp what it moved.
                values = values.map(lambda value: value - before)
            return self._measure("state", slot, values, before)

        # A port may sum a sparse gradient first, or lack the constraints.
        options = [reference.update, *reference.alternatives]
        chosen, measures = self._nearest(options, against)
        if first_differing(measures):
            self._differing[name] = None
        expected = chosen.weights[name] - before
        if given:
            given = replace(given, weight=subsample(before), gradient=subsample(given.gradient))
            rates = self._steps.map(lambda step: step.optimizer[name].lr)
            if reference.number % reference.optimizer[name].steps_per_update:  # It uses none.
                rates = Pair(rates.reference, rates.reference)
            updates = Pair(expected, actual).map(subsample)
            self._histories[name].steps.append(SubsampledStep(given, rates, updates, measures[0]))
        if not chosen.dense:
            return measures
        of_keras_fit = next(each for each in options if each.unconstrained == chosen.unconstrained)
        updates = Pair(of_keras_fit.weights[name] - before, expected)
        if not self._measure("update", name, updates, before).differs:
            return measures
        self._summed_by_candidate |= dict.fromkeys(reference.backward.sparse_indices)
        return measures if "sparse_updates" in self._sides.accepted else against(of_keras_fit)

    def _nearest(
        self, options: list[Update], against: Callable[[Update], list[Measure]]
    ) -> tuple[Update, list[Measure]]:
        """The first update that agrees, or else the one that the port could be expected to make."""
        tried = []
        for option in options:
            tried.append((option, against(option)))
            if not first_differing(tried[-1][1]):
                return tried[-1]
        declared = self._steps.candidate.optimizer
        keeps_rows = any(declared[n].follows == "keras" for n in self._sparse if n in declared)
        return [each for each in tried if not (each[0].dense and keeps_rows)][-1]

    def _declared_formulas(self, name: str) -> Pair[Formula]:
        layer, role = split_name(name)
        biases = self._sides.setting(layer, "trained biases") if role == "bias" else Pair(1, 1)
        settings = self._steps.map(lambda step: step.optimizer[name])
        reference = Formula.declared(settings.reference, biases.reference or 1)
        if decay := self._l2_as_decay.get(name):
            if reference.is_plain_sgd or not reference.decoupled:
                decay += reference.weight_decay
            reference = replace(reference, weight_decay=decay, decoupled=False).normalized()
        candidate = Formula.declared(settings.candidate, biases.candidate or 1, reference)
        return Pair(reference, candidate)

    def _accepted_shifts(self, name: str, given: StepInput) -> Tensors:
        """Notes a tensor's formulas. Returns what the accepted differences between them change in
        the reference's update and slots."""
        reference, candidate = formulas = self._declared_formulas(name)
        history = self._histories.setdefault(name, UpdateHistory(formulas))
        history.formulas = formulas
        if reference.known and reference.kind == candidate.kind:
            accepted = [*accepted_fields(self._sides), *self.diagnosis.fields_left_to_the_loop()]
            history.expected = expected = reference.with_fields_of(candidate, accepted).normalized()
            if reference.differences(expected) and not history.simulations:
                history.simulations = Simulation(reference), Simulation(expected)
                self._accepted += self.diagnosis.differences(
                    Pair(reference, expected), split_name(name)[0]
                )
        if not history.simulations:
            return {}
        plain, changed = history.simulations
        rate = self._steps.reference.optimizer[name].lr
        update = changed.update(given, rate) - plain.update(given, rate)
        in_both = plain.slots.keys() & changed.slots.keys()
        slots = {f"{name}/{slot}": changed.slots[slot] - plain.slots[slot] for slot in in_both}
        return slots | {name: update}

    def _measure(
        self, stage: Stage, name: str, values: Pair[np.ndarray], before: np.ndarray
    ) -> Measure:
        step = self._steps.reference
        tensor = name if stage == "update" else split_name(name)[0]
        rounding = self._sides.rounding
        size = magnitude(values.reference)
        noise = size * _sensitivity(step.optimizer[tensor]) if tensor in step.optimizer else 0.0
        if stage == "update" or split_name(name)[1] == AVERAGE:  # Two rounded weights' difference.
            noise += rounding.resolution * magnitude(before)
        tolerance = rounding.tolerance(noise, size)
        if decay := self._l2_as_decay.get(tensor):  # Taken out of the gradient, and put back.
            tolerance += NOISE_FACTOR * rounding.resolution * abs(decay) * magnitude(before)
        if stage == "update" and tensor in self._constrained_alike:
            # Keras's epsilon moves a weight by up to itself, times what the norm was scaled up by.
            growth = magnitude(before + values.reference) / (magnitude(before) or math.inf)
            tolerance += CONSTRAINT_EPSILON * max(1, growth)
        layer, _ = split_name(tensor)
        within = name.removeprefix(f"{layer}/")
        return Measure(step.number, stage, layer, within, distance(*values), tolerance, size)


def _sensitivity(settings: OptimizerSettings) -> float:
    """The relative change in an update when the optimizer's constants are rounded to float32.

    A decay rate c enters as 1 - c, which magnifies its rounding: a thousandfold for 0.999.
    """
    options = settings.options
    rates = [value for value in options.values() if isinstance(value, float) and 0.5 < value < 1]
    limit = options.get("clipnorm") or options.get("global_clipnorm") or math.inf
    rounded = sum(abs(float(np.float32(rate)) - rate) / (1 - rate) for rate in rates)
    return rounded + TORCH_CLIP_EPSILON / limit
