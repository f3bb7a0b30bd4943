"""The tested side of a check: repeats each of the reference's steps from the reference's weights.

Starting afresh at each step is what keeps chaos out: no rounding error lives long enough to grow.
The optimizer's state is never copied; it is the tested optimizer's own work.
"""

import hashlib
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from twinrun.shared.distributed.group import Group, equal_on_all_workers
from twinrun.shared.distributed.job import Job
from twinrun.shared.files import read_json
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import SparseRows, StepGradients, squares_each_row
from twinrun.shared.model.info import ModelInfo
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.parity import dropout, forward, inspections, kinks, latent, probes
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.forward import Forward
from twinrun.shared.parity.gradients import Gradients
from twinrun.shared.parity.losses import loss_causes
from twinrun.shared.parity.measures import Cause, Measure
from twinrun.shared.parity.observer import Alternative, Observation
from twinrun.shared.parity.optimizer_causes import sparse_cause
from twinrun.shared.parity.schedules import Schedules
from twinrun.shared.parity.sides import ReferenceStep, Sides
from twinrun.shared.parity.soak import Restartable, soak
from twinrun.shared.parity.statistics import RunningStatistics, bessel_terms
from twinrun.shared.parity.stepping import CheckedSide, TensorFile
from twinrun.shared.parity.updates import Updates
from twinrun.shared.parity.verdict import judge
from twinrun.shared.parity.weights import OwnWeights
from twinrun.shared.records import from_json
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import Intercept, PendingMetrics, StepMetrics

Replica = Any


class Replay(CheckedSide):
    _step: ReferenceStep
    _forward: Forward
    _gradients: Gradients
    _forward_differs: bool
    _loss_differs: bool
    """On any worker, in this step."""

    def __init__(self, job: Job, spec: ReplicaSpec, replica: Replica, group: Group) -> None:
        super().__init__(job, spec, replica, group)
        self.intercept: Intercept | None = self._on_gradients
        reference, config = read_json(self.facts_path(0)), spec.config
        name, theirs = reference["framework"], from_json(ModelInfo, reference["survey"])
        require_paired({name: theirs.description, config.framework: replica.description})
        self.description = dropout.aligned(theirs.description, replica.description)
        ours = replace(replica.info(), description=self.description)
        self._sides = sides = Sides(name, config.framework, theirs, ours, config)
        self._evidence, self._updates = Evidence(config.parity.accept), Updates(sides)
        self._update_measures: list[Measure] = []
        self._probes: list[probes.Finding] = []
        self._only_we_keep_rows: dict[str, None] = {}
        own = OwnWeights(sides, TensorFile(self.tensor_path(0, "own")), replica.weights())
        group.gather(None)  # Mirrored replicas share their weights, so all must have read them.
        own.compare(self._evidence, checking=True)
        inspections.inspect(sides, self._evidence)
        self._evidence.doubt(dropout.doubts(sides))
        if doubt := dropout.split_otherwise(sides):
            self._evidence.doubts.append(doubt)
            self._evidence.excused |= {"forward", "loss", "gradient", "statistics"}
        self._evidence.warnings += inspections.warnings_of_a_check(sides)
        for layers, cause in forward.epsilon_differences(sides).items():
            if not self._evidence.unaccepted([cause]):
                # It would change all that follows, so it is undone for the length of the check.
                for layer in layers:
                    replica.set_epsilon(layer, sides.setting(layer, "epsilon")[0])

    def begin(self, step: int) -> Batch:
        self._step, batch = self._open(step), self.batch(step)
        weights = dict(self._step.before)
        self.replica.set_weights(weights)
        evaluation = self.replica.predict(self.eval_inputs)
        seen = self.replica.observe(batch, gradients=False)
        self.replica.set_weights(weights)
        self._compare_passes(batch, seen, evaluation)
        if overflows := sorted(
            {name for each in self.group.gather(seen.overflows) for name in each}
        ):
            self._evidence.doubts.append(
                probes.overflow(self._sides, overflows, "on these batches")
            )
        if step == 1 and not self._forward_differs:
            self._probe(batch, weights, seen)
        return batch

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        step, after = self._step, self.replica.weights()
        self._update_measures += self._updates.compare(step, after, self.replica.optimizer_state())
        self._evidence.workers_disagree |= not equal_on_all_workers(after, self.group)
        self._compare_statistics(after, batch.share)
        self._compare_gradients(batch)
        self._compare_totals(StepMetrics(**step.facts["totals"]), metrics())
        return batch.step < self.steps[-1]

    def finish(self) -> dict[str, Any]:
        evidence, updates = self._evidence, self._updates
        theirs = TensorFile(self.tensor_path(self.steps[-1], "rates"))["rates"]
        schedules = Schedules.of(self._sides, theirs, self.replica.planned_rates(self.run_length))
        updates_differ = evidence.enter(self._update_measures, lambda: updates.causes(schedules))
        evidence.accepted += updates.accepted
        evidence.unaccepted(updates.sparse_causes())
        agreed = self._compare_schedules(schedules, updates_differ)
        self._compare_declared(updates_differ or "update" in evidence.excused)
        # Where anything else differs, a probe may show no more than that.
        alone = not self._anywhere(bool(evidence.causes.keys() - evidence.excused))
        for measures, causes in [*self._probes, self._soak(agreed)] if alone else ():
            evidence.enter(probes.as_probes(measures, self.steps[-1]), causes.copy)
        return judge(self._sides, self.group.gather(evidence)) | {
            "code_sha256": self.spec.factories.hashes(),
            "transport": self.group.transport,
            "survey": asdict(self._sides.our_info),
        }

    def _compare_schedules(self, schedules: Schedules, updates_differ: bool) -> np.ndarray:
        """Gives the reference's rates, as far as ours agree."""
        evidence, length = self._evidence, self.run_length
        measure, causes = schedules.compare(self._updates.momentum_causes())
        if measure.differs and measure.step > length and schedules.decay_ends_at(measure.step):
            late = f"After the config's {length:,} steps, {causes[0].words}."
            if schedules.end_of_decay <= length:
                evidence.warnings.append(late)
            else:
                evidence.doubts.append(f"{late} Set train.epochs to the length of your real run.")
        elif not measure.differs or measure.step > len(self.steps):
            evidence.enter([measure], lambda: causes)
        elif not updates_differ:
            evidence.doubts.append(
                "The optimizers' schedules differ within the checked steps and yet their updates "
                "do not, so the rest of the run could not be compared."
            )
        planned = all(info.recipe.follows_plan for _, info in self._sides.each())
        agree = not (measure.differs or "schedule" in evidence.excused)
        if agree and not planned and np.ptp(schedules.theirs[0]):
            evidence.notes["schedule"] = f"The rates agree over {schedules.ours.shape[1]:,} steps."
        return schedules.theirs[0, : measure.step - 1 if measure.differs else None]

    def _compare_declared(self, skip_optimizer: bool) -> None:
        evidence, last = self._evidence, self.steps[-1]
        found = [
            *latent.certain(self._sides),
            *([] if skip_optimizer else self._updates.declared_causes()),
        ]
        if self._only_we_keep_rows:
            found.append(("optimizer", sparse_cause(list(self._only_we_keep_rows))))
        found = [(layer, cause) for layer, cause in found if evidence.unaccepted([cause])]
        measures = (Measure(last, "settings", layer, cause.kind, 1, 0, 1) for layer, cause in found)
        evidence.enter(measures, lambda: [cause for _, cause in found])

    def _probe(self, batch: Batch, weights: Tensors, seen: Observation) -> None:
        sides, replica = self._sides, self.replica
        values = TensorFile(self.tensor_path(1, f"probe-{self.group.rank}"))
        probe = replace(self._step, values=values, facts=self._step.facts["probe"])
        known = [cause for _, cause in dropout.latent_causes(sides)]
        known += [cause for cause in dropout.doubts(sides) if cause.kind in sides.accepted]
        if "dropout" in values and not known:  # A known difference has an effect of its own.
            ours = probes.dropout_passes(replica, self.description, batch)
            found = probes.dropout_effect(sides, self._step, self._forward, values["dropout"], ours)
            self._probes.append(found)
        if "loss" not in self._evidence.excused:
            self._probes.append(probes.late_loss(sides, probe, replica, batch, seen, self._forward))
        replica.set_weights(probes.amplified(sides.theirs, weights))
        large = replica.observe(batch, gradients=False)
        replica.set_weights(weights)
        if large.overflows and not seen.overflows:
            when = "once activations are large"
            self._evidence.warnings.append(probes.overflow(sides, large.overflows, when))
        with np.errstate(all="ignore"):
            passes = Forward(sides, probe, large, bool(self.spec.data.classes))
            self._probes.append(probes.large_activations(passes, self._forward.not_compared))

    def _soak(self, rates: np.ndarray) -> probes.Finding:
        replica, formulas = self.replica, self._updates.proven_formulas()
        users = replica.recipe.sources["optimizer"] in ("factory", "model")
        judged = users and formulas and "update" not in self._evidence.excused
        if not (judged and isinstance(replica, Restartable)):
            return [], []
        hooked = self._gradients.hooks_in_optimizer
        return soak(self._sides, replica, formulas, rates, hooked)

    def _open(self, step: int) -> ReferenceStep:
        def file(what: str, at: int = step) -> TensorFile:
            return TensorFile(self.tensor_path(at, what))

        facts, rows = read_json(self.facts_path(step)), file("rows")
        return ReferenceStep(
            number=step,
            facts=facts,
            values=file(f"rank-{self.group.rank}"),
            before=file("weights", step - 1),
            gradients=file("gradients"),
            sparse={name: SparseRows(each, rows[name]) for name, each in file("indices").items()},
            after=file("weights"),
            state=file("state"),
            alternatives=[
                Alternative(dense, unconstrained, file(f"weights-{n}"), file(f"state-{n}"))
                for n, (dense, unconstrained) in enumerate(facts["alternatives"])
            ],
        )

    def _anywhere(self, flag: bool) -> bool:
        return any(self.group.gather(flag))

    def _compare_passes(self, batch: Batch, seen: Observation, evaluation: np.ndarray) -> None:
        sides, enter = self._sides, self._evidence.enter
        self._forward = passes = Forward(sides, self._step, seen, bool(self.spec.data.classes))
        self._evidence.not_compared = passes.not_compared
        shards = self.group.gather(hashlib.sha256(batch.inputs.tobytes()).digest())
        fed_wrongly = enter(passes.batch(batch), lambda: _batch_causes(sides, shards))

        def forward_causes() -> list[Cause]:
            return [] if fed_wrongly else forward.declared_causes(sides) + passes.causes()

        differs = enter([*passes.layers, passes.output], forward_causes, downstream=fed_wrongly)
        self._forward_differs = downstream = self._anywhere(differs or fed_wrongly)
        theirs = self._step.values["output"], float(self._step.values["loss"][0])
        ours = seen.output, seen.loss
        differs = enter(
            [self._loss("loss", theirs[1], ours[1])],
            lambda: (
                []
                if fed_wrongly
                else loss_causes(sides, batch.targets, theirs, ours, outputs_differ=downstream)
            ),
            downstream=downstream,
        )
        self._loss_differs = self._anywhere(differs) or downstream
        evaluated = [passes.evaluation(evaluation)]
        enter(evaluated, lambda: dropout.evaluation_causes(sides), downstream=downstream)

    def _loss(self, name: str, theirs: float, ours: float) -> Measure:
        noise = self._step.facts["noise"]["loss"] + self._step.facts["noise"]["output"]
        tolerance, apart = self.rounding.tolerance(noise, abs(theirs)), abs(theirs - ours)
        return Measure(self._step.number, "loss", "loss", name, apart, tolerance, abs(theirs))

    def _compare_totals(self, theirs: StepMetrics, ours: StepMetrics) -> None:
        measure = self._loss("global loss", theirs.loss, ours.loss)
        self._evidence.enter([measure], downstream=self._loss_differs)
        if not np.isclose(theirs.penalty, ours.penalty, rtol=1e-4, atol=0):
            self._evidence.notes["penalty"] = (
                "The reported losses differ by a penalty, which is "
                f"{self._sides.both(theirs.penalty, ours.penalty)}: weight decay is not part of a "
                "loss. The losses were compared without it."
            )

    def _on_gradients(self, found: StepGradients) -> StepGradients:
        step, settings = self._step, self.replica.optimizer_settings(self._step.number)
        decays, hooked = self._updates.decays(step, settings), self.replica.hooked(found.dense)
        self._gradients = gradients = Gradients(self._sides, step, found, hooked, decays)
        given = gradients.for_optimizer(self.stress(step.number))
        changed = {
            name: value
            for name, value in (self.replica.hooked(given.dense) if hooked else {}).items()
            if name in gradients.hooks_in_optimizer and not np.array_equal(value, given.dense[name])
        }
        self._updates.expect(given, settings, gradients.moved_to_optimizer, set(changed))
        if changed and inspections.averages_gradients(self.spec.config):
            self._evidence.doubts.append(inspections.LOCAL_HOOKS)
        for name in found.sparse.keys() - step.sparse.keys():
            if squares_each_row(settings.get(name, {})):
                self._only_we_keep_rows[name] = None
        return given.replacing(changed)

    def _compare_gradients(self, batch: Batch) -> None:
        measures = self._gradients.measures
        differs = not self._loss_differs and any(each.differs for each in measures)
        causes = self._gradients.causes(batch.share) if differs else []
        if self._anywhere(differs and not causes):
            jumps = kinks.jumps(self.replica, batch, dict(self._step.before), self._forward.layers)
            jumps = self.worst_of_all_workers(jumps)
            measures = measures if causes else kinks.allowing(measures, jumps)
        self._evidence.enter(measures, lambda: causes, downstream=self._loss_differs)

    def _compare_statistics(self, after: Tensors, share: float) -> None:
        terms = self.group.gather(bessel_terms(self._sides, self._step, share))
        bessel = {name: np.sum([each[name] for each in terms], axis=0) for name in terms[0]}
        layers = [RunningStatistics(self._sides, self._step, n, after, bessel[n]) for n in bessel]
        causes = self._evidence.unaccepted(cause for layer in layers for cause in layer.causes())
        measures = (measure for layer in layers for measure in layer.measures())
        self._evidence.enter(measures, lambda: causes, downstream=self._forward_differs)


def _batch_causes(sides: Sides, shards: list[bytes]) -> list[Cause]:
    if len(shards) == 1 or len(set(shards)) > 1:
        return []
    words = f"the workers are all fed the same shard of data in {sides.our_name}"
    return [Cause("same_shard", words, "Give each worker its own slice of the global batch.")]
