"""The candidate's side of a check: repeats each step of the reference's trace, and traces it.

Every step starts from the reference's weights, so no rounding error lives long enough to grow.
The optimizer is given the reference's gradients; its state is never copied.
"""

import hashlib
import shutil
from dataclasses import replace

import numpy as np

from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.pairing import require_paired, sharing_difference
from twinrun.shared.parity.comparator import compare
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.measures import first_differing
from twinrun.shared.parity.observer import (
    CanFollowReference,
    Checkable,
    HasTrainerHooks,
    Restartable,
)
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages import loss, settings
from twinrun.shared.parity.stages.forward import Forward, epsilon_differences
from twinrun.shared.parity.stages.gradients import Gradients, sizes_of
from twinrun.shared.parity.tolerances import LOOSE_RTOL
from twinrun.shared.parity.trace import ConfidentLoss, Constraints, ForwardPass, Probes, Trace
from twinrun.shared.parity.tracing import constraints, probing
from twinrun.shared.parity.tracing.soak import soak
from twinrun.shared.parity.tracing.tracer import CheckReply, Tracer
from twinrun.shared.parity.verdict import judge
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import Intercept, PendingMetrics


class Replay(Tracer):
    """The candidate's `StepLoop`. At its end it has the two traces compared and judged."""

    def __init__(self, job: Job, spec: ReplicaSpec, replica: Checkable, group: Group) -> None:
        super().__init__(job, spec, replica, group, "candidate")
        self.intercept: Intercept | None = self._on_gradients
        reference = self.stream.start()
        self.choose_steps(reference.steps)
        self._clipping: HasTrainerHooks | None = None
        """The replica, once its clipping is found to stand for that of a `train_step`."""
        name: str = spec.config.framework
        models = {reference.framework: reference.info.description, name: self.description}
        self._shares_otherwise = bool(sharing_difference(models))
        if self._shares_otherwise:  # No step could start from the same weights.
            self.steps = range(0)
        else:
            require_paired(models)
            self._initial, _ = self.files.replicated("initial", self.observer.weights())
            self.observer.set_weights(dict(reference.weights))
        info = replica.info()
        names = Pair(reference.framework, name)
        self._sides = sides = Sides(names, Pair(reference.info, info), spec.config)
        for layers, cause in epsilon_differences(sides).items():
            # An accepted epsilon would change all that follows, so it is undone for the check.
            for layer in layers if cause.kind in sides.accepted else ():
                self.observer.set_epsilon(layer, sides.setting(layer, "epsilon").reference)

    def load_reference(self) -> Trace:
        return self.stream.whole()

    def begin(self, step: int) -> Batch:
        expected, expected_probes = self.stream.step(step)
        self._expected = expected
        self.report_step(step, "forward pass")
        batch = self.batch(step)
        weights = dict(expected.before)
        self.observer.set_weights(weights)
        evaluation = self.observer.predict(self.eval_batch)
        seen = self.observer.observe(batch.arrays, gradients=False)
        self.observer.set_weights(weights)
        values = seen.tensors | evaluation.tensors
        overflows = sorted({name for each in self.group.gather(seen.overflows) for name in each})
        self._forward = ForwardPass(
            values=values,
            loss=seen.loss,
            penalty=seen.penalty,
            terms=seen.terms,
            overflows=overflows,
        )
        both = Pair(expected.forward, self._forward)
        passes = Forward(self._sides, expected, both)
        self._layers = passes.layers
        # After a forward pass that differs, further experiments would only show it again.
        forward_differs = self._any_worker(first_differing(passes.measures))
        loss_differs = loss.measure(self._sides, expected, both).differs
        self._pass_agrees = not (self._any_worker(loss_differs) or forward_differs)
        if not (forward_differs or passes.not_compared):  # No diagnosis will ask for the layers.
            values = seen.outputs | evaluation.tensors
            self._forward = replace(self._forward, agreed_layers=passes.layers)
        self._forward = replace(self._forward, values=self.files.local(f"{step}-forward", values))
        if forward_differs and isinstance(self.observer, CanFollowReference):
            followed = self.observer.observe_from(batch.arrays, expected.forward.values)
            self.observer.set_weights(weights)
            saved = self.files.local(f"{step}-from-reference", followed.tensors)
            self._forward = replace(self._forward, from_reference=saved)
        if expected_probes and not forward_differs:
            self.report_step(step, "probes")
            self.probes = self._probe(batch, seen.outputs, passes, expected_probes)
        self.report_step(step, "gradients")
        return batch

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        contents = b"".join(each.tobytes() for each in batch.arrays.examples.arrays)
        shards = self.group.gather(hashlib.sha256(contents).digest())
        step = self.trace_step(
            batch,
            metrics,
            before=self._expected.before,
            forward=self._forward,
            backward=self._backward,
            optimizer=self._optimizer,
            changed_by_hooks=self._changed_by_hooks,
            same_shard=len(shards) > 1 and len(set(shards)) == 1,
        )
        if self._any_worker(self._may_be_at_kink):
            jumps = probing.kink_jumps(self.observer, batch, dict(step.before), self._layers)
            backward = replace(step.backward, kink_jumps=self.max_over_workers(jumps))
            step = replace(step, backward=backward)
        self.traced.append(step)
        return batch.step < self.steps[-1]

    def finish(self) -> CheckReply:
        sides = self._sides
        if self._shares_otherwise:
            evidence = Evidence(sides.accepted)
            settings.compare_sharing(sides, evidence)
            return self.reply(sides.infos.candidate, judge(sides, [evidence]))
        reference = self.load_reference()
        self.report("comparing")
        sides = self._sides = replace(sides, infos=sides.infos._replace(reference=reference.info))
        candidate = self.trace(sides.infos.candidate, self._initial)
        candidate = replace(
            candidate,
            clips_in_backward=self._clipping is not None,
            constraints=self._probe_constraints(reference.probes, candidate),
        )
        evidence, matched = compare(reference, candidate, sides.config, self._any_worker)
        if matched and isinstance(self.replica, Restartable):
            self.extend_timeout()
            self.report("soak test of the optimizer")
            soak(sides, evidence, matched, self.replica, self.hooked)
        verdict = judge(sides, self.group.gather(evidence))
        if self.files.is_writer:
            shutil.rmtree(self.files.folder)
        return self.reply(sides.infos.candidate, verdict)

    def _any_worker(self, condition: object) -> bool:
        self.extend_timeout()  # The comparator calls this at each step.
        return any(self.group.gather(bool(condition)))

    def _probe(self, batch: Batch, outputs: Tensors, passes: Forward, expected: Probes) -> Probes:
        weights = dict(self._expected.before)
        probed = {}
        names = self._sides.outputs
        if "dropout" in expected.outputs and "output" in names:
            probed["dropout"] = probing.dropout_passes(self.observer, self.description, batch)
        fitted = probing.nearly_fitted(self.description, outputs, batch)

        def is_alike(name: str) -> bool:
            values = passes.comparable(name, expected.outputs[f"fitted {name}"], fitted[name])
            return np.allclose(*values, rtol=LOOSE_RTOL, atol=LOOSE_RTOL)

        fitted_loss = np.nan
        paired = len(names) == len(outputs) == len(self._sides.reference.outputs)
        if expected.fitted_loss is not None and paired and all(map(is_alike, names)):
            fitted_loss = self.observer.loss_of(fitted, batch.arrays)
        confident = None
        if expected.confident:
            gain = expected.confident.gain
            self.observer.set_weights(probing.confident(self._sides.reference, weights, gain))
            seen = self.observer.observe(batch.arrays, gradients=False)
            confident = ConfidentLoss(gain, seen.loss, seen.penalty)
        limited = expected.gradient_norm
        # Asked first: mirrored replicas share their weights, and take turns at each gather.
        with_gradients = self._any_worker(limited is not None)
        self.observer.set_weights(probing.amplified(self._sides.reference, weights))
        large = self.observer.observe(batch.arrays, gradients=with_gradients)
        gradient_norm = self._place_clipping(large.gradients, limited) if large.gradients else None
        self.observer.set_weights(weights)
        values = self.files.local("amplified", large.tensors)
        return Probes(
            amplified=ForwardPass(values=values, overflows=large.overflows),
            outputs=self.files.local(
                "probes", probed | {f"fitted {n}": v for n, v in fitted.items()}
            ),
            fitted_loss=None if np.isnan(fitted_loss) else fitted_loss,
            confident=confident,
            gradient_norm=gradient_norm,
        )

    def _place_clipping(self, gradients: Tensors, expected_norm: float | None) -> float:
        """Counts the port's clipping to its backward pass, if that brings these large gradients
        nearer to those of the reference's `train_step`. Returns the norm that they then have."""
        weights = self.observer.weights()
        decays = {n: each.coupled_decay for n, each in self.observer.optimizer_settings().items()}
        wanted = expected_norm or 0.0

        def norm_of(found: Tensors) -> float:
            """The port's weight decay may stand for a penalty in Keras's gradient."""
            decayed = {n: each + decays.get(n, 0) * weights[n] for n, each in found.items()}
            return min(sizes_of(found)[0], sizes_of(decayed)[0], key=lambda n: abs(n - wanted))

        gradients = gradients | self.hooked(gradients)
        norm = norm_of(gradients)
        if not isinstance(self.replica, HasTrainerHooks):
            return norm
        clipped = norm_of(self.replica.clipped(gradients))
        if not self._any_worker(wanted and abs(clipped - wanted) < abs(norm - wanted)):
            return norm
        self._clipping = self.replica
        self.replica.defer_clipping()
        return clipped

    def _probe_constraints(self, probes: Probes | None, candidate: Trace) -> Constraints:
        expected = probes.constrained if probes else None
        replica = self.replica
        if expected is None or not (candidate.updates_by_user and isinstance(replica, Restartable)):
            return Constraints()
        self.extend_timeout()
        weights = self.observer.weights()
        found = constraints.probe(
            self._sides, replica, expected, self.steps[-1], self.steps_per_update
        )
        self.observer.set_weights(weights)  # The soak test's large weights are made from them.
        return found

    def _on_gradients(self, found: StepGradients) -> StepGradients:
        step = self._expected.number
        self.report_step(step, "update")
        self._optimizer = self.optimizer_settings(step)
        if self._clipping:
            found = replace(found, dense=self._clipping.clipped(found.dense))
        hooked = self.files.local(f"{step}-hooked", self.hooked(found.dense))
        self._backward = replace(self.trace_gradients(step, found), hooked=hooked)
        gradients = Gradients(self._sides, self._expected, self._backward, self._optimizer)
        self._may_be_at_kink = self._pass_agrees and gradients.unexplained
        given = gradients.for_optimizer()
        changed = {
            name: value
            for name, value in (self.hooked(given.dense) if hooked else {}).items()
            if name in gradients.hooks_in_optimizer and not np.array_equal(value, given.dense[name])
        }
        self._changed_by_hooks = list(changed)
        return given.replacing(changed)
