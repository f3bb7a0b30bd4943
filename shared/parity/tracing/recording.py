"""The reference's side of a check: trains, and saves a trace that includes its rounding noise."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import RunError
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.optimizer import runs_train_step
from twinrun.shared.parity.observer import Checkable, HasAlternatives, HasConstraints, Observation
from twinrun.shared.parity.stages.gradients import sizes_of
from twinrun.shared.parity.stages.statistics import bessel_terms
from twinrun.shared.parity.tolerances import Rounding, perturbed
from twinrun.shared.parity.trace import ForwardPass, Probes, TensorMap, Update
from twinrun.shared.parity.tracing import constraints, probing
from twinrun.shared.parity.tracing.stream import TraceStart
from twinrun.shared.parity.tracing.tracer import CheckReply, Tracer
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import Intercept, PendingMetrics


class Recording(Tracer):
    """The reference's `StepLoop`."""

    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Checkable, group: Group, initial: Tensors
    ) -> None:
        super().__init__(job, spec, replica, group, "reference")
        self.choose_steps()
        self._large_gradient_sizes: tuple[float, ...] = ()
        self.intercept: Intercept | None = self._on_gradients
        self._rounding = Rounding.of(spec.config.precision)
        self._initial = self.files.shared("initial", initial)
        self._before: TensorMap = self.files.shared("0-weights", self.observer.weights())
        info = replica.info(with_spec=True)
        group.gather(None)  # Now the weights are written.
        start = TraceStart(spec.config.framework, info, len(self.steps), self._before)
        self.stream.save_start(start)

    def begin(self, step: int) -> Batch:
        self.report_step(step, "forward pass")
        self._batch = batch = self.batch(step)
        weights = self.observer.weights()
        # A single pass's gradients are those of the step itself, which saves a backward pass.
        several_passes = self.group.size > 1 or len(batch.passes()) > 1
        if step == 1 and not self.spec.config.model.built_in:
            self._rounding = self._rounding.suited_to(
                lambda each: self._observe(each, gradients=several_passes)[1], weights
            )
        # A pass without gradients is a graph of its own, not worth tracing for one short batch.
        is_short = step > 1 and batch.global_size < self.plan.global_batch
        outputs = self._trace_forward(step, weights, several_passes or is_short)
        self._optimizer = self.optimizer_settings(step)
        if step == 1:
            self.report_step(step, "probes")
            self.probes = self._probe(weights, outputs, several_passes)
            self.observer.set_weights(weights)
        self.report_step(step, "gradients")
        return batch

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        terms = self.group.gather(
            bessel_terms(self.description, self._forward, batch.share, len(batch.rows))
        )
        summed = {layer: np.sum([each[layer] for each in terms], axis=0) for layer in terms[0]}
        step = self.trace_step(
            batch,
            metrics,
            before=self._before,
            forward=self._forward,
            backward=self._backward,
            optimizer=self._optimizer,
            alternatives=self._alternatives,
            bessel_terms=self.files.shared(f"{batch.step}-bessel", summed),
        )
        self.traced.append(step)
        self.stream.save_step(step, self.probes if step.number == 1 else None)
        self._before = step.update.weights
        return batch.step < self.steps[-1]

    def finish(self) -> CheckReply:
        if not self.traced[-1].workers_agree:
            raise RunError("The reference's workers ended with different weights.")
        info = self.replica.info(with_spec=True)
        self.stream.save_whole(self.trace(info, self._initial))
        return self.reply(info)

    def _trace_forward(self, step: int, weights: Tensors, gradients: bool) -> Tensors:
        """Saves the pass and measures its noise. Returns the model's outputs."""
        seen, values = self._observe(weights, gradients)
        amount = self._rounding.perturbation
        seen_moved, values_moved = self._observe(perturbed(weights, amount, step), gradients=True)
        self.observer.set_weights(weights)  # Mirrored replicas share them, and take turns below.
        noise = self._rounding.noise(values, values_moved)
        noise |= self.max_over_workers({n: noise[n] for n in noise if n.endswith(STATISTICS)})
        saved = self.files.local(f"{step}-forward", values)
        self._forward = ForwardPass(
            values=saved, loss=seen.loss, penalty=seen.penalty, terms=seen.terms, noise=noise
        )
        self._local_gradients = seen.gradients
        self._perturbed_gradients = seen_moved.gradients
        return seen.outputs

    def _observe(self, weights: Tensors, gradients: bool) -> tuple[Observation, Tensors]:
        """A pass from these weights, and all its tensors whose noise is measured."""
        self.observer.set_weights(weights)
        evaluation = self.observer.predict(self.eval_batch)
        seen = self.observer.observe(self._batch.arrays, gradients=gradients)
        after = self.observer.weights()
        statistics = {name: after[name] for name in after if name.endswith(STATISTICS)}
        ends = {"loss": np.array([seen.loss]), "penalty": np.array([seen.penalty])}
        return seen, seen.tensors | evaluation.tensors | statistics | ends

    def _probe(self, weights: Tensors, outputs: Tensors, gradients: bool) -> Probes:
        def values_at(weights: Tensors) -> Tensors:
            self.observer.set_weights(weights)
            return self.observer.observe(batch.arrays, gradients=gradients).tensors

        batch = self._batch
        # Made anew for each pass, since a check's memory peaks here.
        large = partial(probing.amplified, self.description, weights)
        with np.errstate(all="ignore"):
            values = values_at(large())
            moved = values_at(perturbed(large(), self._rounding.perturbation))
            noise = self._rounding.noise(values, moved)
        amplified = ForwardPass(values=self.files.local("amplified", values), noise=noise)
        del values, moved  # Before the next passes make as many again.
        if runs_train_step(self.replica.recipe):
            self.observer.set_weights(large())
            seen = self.observer.observe(batch.arrays, gradients=True)
            self._large_gradient_sizes = sizes_of(seen.gradients)
        confident = None
        if not self.spec.config.model.built_in:
            usual = self._forward.loss
            confident = probing.confident_loss(
                self.observer, weights, batch, usual, gradients=gradients
            )
        self.observer.set_weights(weights)
        fitted = probing.nearly_fitted(self.description, outputs, batch)
        probed = {f"fitted {name}": each for name, each in fitted.items()}
        fitted_loss = self.observer.loss_of(fitted, batch.arrays) if fitted else np.nan
        if self.description.fused_dropout and outputs:
            probed["dropout"] = probing.dropout_passes(self.observer, self.description, batch)
        return Probes(
            amplified=amplified,
            outputs=self.files.local("probes", probed),
            fitted_loss=fitted_loss if np.isfinite(fitted_loss) else None,
            confident=confident,
            constrained=self._constrained(weights),
            gradient_norm=next(filter(math.isfinite, self._large_gradient_sizes[:1]), None),
        )

    def _constrained(self, weights: Tensors) -> TensorMap | None:
        if not isinstance(self.observer, HasConstraints):
            return None
        layers = {layer.name for layer in self.description.layers if layer.constrained}
        names = [name for name in weights if name.rpartition("/")[0] in layers]
        found = constraints.constrained(self.observer, weights, names)
        return self.files.shared("constrained", found)

    def _is_at_limit(self, gradients: Tensors) -> bool:
        large = self._large_gradient_sizes
        return any(large) and bool(np.isclose(large, sizes_of(gradients), rtol=1e-5, atol=0).any())

    def _on_gradients(self, found: StepGradients) -> StepGradients:
        step = self._batch.step
        self.report_step(step, "update")
        local = self._local_gradients
        noise = self._rounding.noise(local or found.dense, self._perturbed_gradients)
        self._local_gradients = self._perturbed_gradients = {}  # To free their memory.
        self._backward = replace(
            self.trace_gradients(step, found),
            noise=self.max_over_workers(noise),
            local=self.files.local(f"{step}-local-gradients", local),
            at_limit=self._is_at_limit(local or found.dense),
        )
        scaled = found.scaled(self.gradient_scale(step))
        here = self.files.on_this_host
        self._alternatives = [
            replace(each, weights=here(each.weights), state=here(each.state))
            for each in self.group.gather(self._save_alternatives(scaled))[0]
        ]
        return scaled.replacing(self.hooked(scaled.dense))

    def _save_alternatives(self, gradients: StepGradients) -> list[Update]:
        if not (self.files.is_writer and isinstance(self.observer, HasAlternatives)):
            return []
        saved = []
        for index, each in enumerate(self.observer.alternatives(gradients, self._batch.rate)):
            name = f"{self._batch.step}-alternative-{index}"
            weights = self.files.shared(f"{name}-weights", dict(each.weights))
            state = self.files.shared(f"{name}-state", dict(each.state))
            saved.append(replace(each, weights=weights, state=state))
        return saved
