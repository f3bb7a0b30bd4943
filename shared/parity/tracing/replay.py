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
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.parity.comparator import compare
from twinrun.shared.parity.measures import first_differing
from twinrun.shared.parity.observer import Checkable, Restartable
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages import loss
from twinrun.shared.parity.stages.forward import Forward, epsilon_differences
from twinrun.shared.parity.stages.gradients import Gradients
from twinrun.shared.parity.tolerances import LOOSE_RTOL
from twinrun.shared.parity.trace import ForwardPass, Probes, Trace
from twinrun.shared.parity.tracing import dropout_sites, probing
from twinrun.shared.parity.tracing.soak import soak
from twinrun.shared.parity.tracing.tracer import CheckReply, Tracer
from twinrun.shared.parity.verdict import judge
from twinrun.shared.records import load_record
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import Intercept, PendingMetrics


class Replay(Tracer):
    """The candidate's `StepLoop`. At its end it has the two traces compared and judged."""

    def __init__(self, job: Job, spec: ReplicaSpec, replica: Checkable, group: Group) -> None:
        super().__init__(job, spec, replica, group, "candidate")
        self.intercept: Intercept | None = self._on_gradients
        self._reference = reference = load_record(Trace, self.reference_path)
        name = spec.config.framework
        require_paired({reference.framework: reference.info.description, name: self.description})
        self.description = dropout_sites.aligned(reference.info.description, self.description)
        info = replace(replica.info(), description=self.description)
        names = Pair(reference.framework, name)
        self._sides = sides = Sides(names, Pair(reference.info, info), spec.config)
        self._initial, _ = self.files.replicated("initial", self.observer.weights())
        for layers, cause in epsilon_differences(sides).items():
            # An accepted epsilon would change all that follows, so it is undone for the check.
            for layer in layers if cause.kind in sides.accepted else ():
                self.observer.set_epsilon(layer, sides.setting(layer, "epsilon").reference)

    def begin(self, step: int) -> Batch:
        self._expected = expected = self._reference.steps[step - 1]
        batch = self.batch(step)
        weights = dict(expected.before)
        self.observer.set_weights(weights)
        evaluation = self.observer.predict(self.eval_inputs)
        seen = self.observer.observe(batch, gradients=False)
        self.observer.set_weights(weights)
        values = self.files.local(f"{step}-forward", seen.tensors | {"evaluation": evaluation})
        overflows = sorted({name for each in self.group.gather(seen.overflows) for name in each})
        self._forward = ForwardPass(values=values, loss=seen.loss, overflows=overflows)
        passes = Forward(self._sides, expected, Pair(expected.forward, self._forward))
        self._layers = passes.layers
        # After a forward pass that differs, further experiments would only show it again.
        forward_differs = self._any_worker(first_differing(passes.measures))
        losses = Pair(expected.forward.loss, seen.loss)
        loss_differs = loss.measure(self._sides, expected, "loss", losses).differs
        self._pass_agrees = not (self._any_worker(loss_differs) or forward_differs)
        if step == 1 and not forward_differs:
            self.probes = self._probe(batch, seen.output, passes)
        return batch

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        shards = self.group.gather(hashlib.sha256(batch.inputs.tobytes()).digest())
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
        candidate = self.trace(sides.infos.candidate, self._initial)
        evidence, matched = compare(self._reference, candidate, sides.config, self._any_worker)
        if matched and isinstance(self.replica, Restartable):
            self.extend_timeout()
            soak(sides, evidence, matched, self.replica, self.hooked)
        verdict = judge(sides, self.group.gather(evidence))
        if self.files.is_writer:
            shutil.rmtree(self.files.folder)
        return self.reply(sides.infos.candidate, verdict)

    def _any_worker(self, condition: object) -> bool:
        self.extend_timeout()  # The comparator calls this at each step.
        return any(self.group.gather(bool(condition)))

    def _probe(self, batch: Batch, outputs: np.ndarray, passes: Forward) -> Probes:
        weights = dict(self._expected.before)
        expected = self._reference.probes
        assert expected
        probed = {}
        if "dropout" in expected.outputs:
            probed["dropout"] = probing.dropout_passes(self.observer, self.description, batch)
        fitted = expected.outputs["fitted"]
        if self._expected.classifies:
            fitted = probing.nearly_fitted(self.description, outputs, batch)
        alike = passes.comparable(expected.outputs["fitted"], fitted)
        fitted_loss = None
        if expected.fitted_loss is not None and np.allclose(
            *alike, rtol=LOOSE_RTOL, atol=LOOSE_RTOL
        ):
            fitted_loss = self.observer.loss_of(fitted, batch.targets)
        self.observer.set_weights(probing.amplified(self._sides.reference, weights))
        large = self.observer.observe(batch, gradients=False)
        self.observer.set_weights(weights)
        values = self.files.local("amplified", large.tensors)
        return Probes(
            amplified=ForwardPass(values=values, overflows=large.overflows),
            outputs=self.files.local("probes", probed | {"fitted": fitted}),
            fitted_loss=fitted_loss,
        )

    def _on_gradients(self, found: StepGradients) -> StepGradients:
        step = self._expected.number
        self._optimizer = self.optimizer_settings(step)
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
