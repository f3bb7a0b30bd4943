"""The reference's side of a check: trains, and writes down each step with its rounding noise.

The noise is measured here, so that no fault of the other side can widen its own tolerance.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from twinrun.shared.distributed.group import Group, equal_on_all_workers
from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import RunError
from twinrun.shared.files import write_text
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.parity import probes
from twinrun.shared.parity.measures import nudged
from twinrun.shared.parity.observer import Observation
from twinrun.shared.parity.stepping import CheckedSide
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.run_folder import save_tensors
from twinrun.shared.train.step import Intercept, PendingMetrics

Replica = Any


class Recording(CheckedSide):
    def __init__(
        self, job: Job, spec: ReplicaSpec, replica: Replica, group: Group, own_weights: Tensors
    ) -> None:
        super().__init__(job, spec, replica, group)
        self.intercept: Intercept | None = self._on_gradients
        self._keeps_files = job.place(group.rank).keeps_files and job.is_process(group.rank)
        self._step = 0
        self._facts: dict[str, Any] = {}
        self._local_gradients: Tensors = {}
        self._nudged_gradients: Tensors = {}
        self._rate = 0.0
        self._save_once("own", own_weights)
        self._save_once("weights", replica.weights())

    def begin(self, step: int) -> Batch:
        self._step, batch, weights = step, self.batch(step), self.replica.weights()
        # A lone worker's gradients are those of the step itself, which saves a backward pass.
        in_parts = self.group.size > 1 or len(batch.passes()) > 1
        seen, values = self._pass(batch, weights, gradients=in_parts)
        moved = nudged(weights, self.rounding.nudge, step)
        seen_nudged, values_nudged = self._pass(batch, moved, gradients=True)
        self.replica.set_weights(weights)  # Mirrored replicas share them, and take turns below.
        noise = self._noise(values, values_nudged)
        statistics = {name: noise[name] for name in noise if name.endswith(STATISTICS)}
        self._facts = {
            "noise": noise | self.worst_of_all_workers(statistics),
            "optimizer": self.replica.optimizer_settings(step),
        }
        self._local_gradients, self._nudged_gradients = seen.gradients, seen_nudged.gradients
        local = {f"local/{name}": value for name, value in seen.gradients.items()}
        given = {"inputs": batch.inputs, "targets": batch.targets}
        save_tensors(self.tensor_path(step, f"rank-{self.group.rank}"), values | local | given)
        if step == 1:
            self._probe(batch, weights, seen.output, in_parts)
            self.replica.set_weights(weights)
        self._rate = batch.rate
        return batch

    def end(self, batch: Batch, metrics: PendingMetrics) -> bool:
        self._save_once("weights", self.replica.weights())
        self._save_once("state", self.replica.optimizer_state())
        facts = self._facts | {"totals": dataclasses.asdict(metrics())}
        write_text(self.facts_path(batch.step), json.dumps(facts))  # NaN must stay NaN here.
        return batch.step < self.steps[-1]

    def finish(self) -> dict[str, Any]:
        if not equal_on_all_workers(self.replica.weights(), self.group):
            raise RunError("The reference's workers ended with different weights.")
        info = dataclasses.asdict(self.replica.info(with_spec=True))
        facts = {"framework": self.spec.config.framework, "survey": info}
        write_text(self.facts_path(0), json.dumps(facts))
        self._save_once("rates", {"rates": self.replica.planned_rates(self.run_length)})
        return {
            "code_sha256": self.spec.factories.hashes(),
            "transport": self.group.transport,
            "steps": len(self.steps),
            "survey": info,
        }

    def _noise(self, values: Tensors, nudged_values: Tensors) -> dict[str, float]:
        return {name: self.rounding.noise(values[name], nudged_values[name]) for name in values}

    def _probe(self, batch: Batch, weights: Tensors, outputs: np.ndarray, gradients: bool) -> None:
        def passed(weights: Tensors) -> Tensors:
            self.replica.set_weights(weights)
            seen = self.replica.observe(batch, gradients=gradients)
            return seen.values | {"output": seen.output}

        large = probes.amplified(self.description, weights)
        with np.errstate(all="ignore"):
            values = passed(large)
            self._facts["probe"] = {
                "noise": self._noise(values, passed(nudged(large, self.rounding.nudge)))
            }
        fitted = values["fitted outputs"] = probes.nearly_fitted(self.description, outputs, batch)
        values["fitted loss"] = np.array([self.replica.loss_of(fitted, batch.targets)])
        if self.description.fused_dropout:
            self.replica.set_weights(weights)
            values["dropout"] = probes.dropout_passes(self.replica, self.description, batch)
        save_tensors(self.tensor_path(1, f"probe-{self.group.rank}"), values)

    def _pass(self, batch: Batch, weights: Tensors, gradients: bool) -> tuple[Observation, Tensors]:
        self.replica.set_weights(weights)
        evaluation = self.replica.predict(self.eval_inputs)
        seen = self.replica.observe(batch, gradients=gradients)
        after = self.replica.weights()
        statistics = {name: after[name] for name in after if name.endswith(STATISTICS)}
        ends = {"output": seen.output, "loss": np.array([seen.loss]), "evaluation": evaluation}
        return seen, seen.values | statistics | ends

    def _on_gradients(self, found: StepGradients) -> StepGradients:
        gradients, given = found.dense, found.scaled(self.stress(self._step))
        local = self._local_gradients or gradients
        noise = {n: self.rounding.noise(local[n], self._nudged_gradients[n]) for n in gradients}
        self._facts["gradient_noise"] = self.worst_of_all_workers(noise)
        self._local_gradients = self._nudged_gradients = {}
        self._save_once("gradients", gradients)
        self._save_once("indices", {name: rows.indices for name, rows in found.sparse.items()})
        self._save_once("rows", {name: rows.values for name, rows in found.sparse.items()})
        kinds: list[tuple[bool, bool]] = []
        for each in self.replica.alternatives(given, self._rate) if self._keeps_files else ():
            self._save_once(f"weights-{len(kinds)}", dict(each.weights))
            self._save_once(f"state-{len(kinds)}", dict(each.state))
            kinds.append((each.dense, each.unconstrained))
        self._facts["alternatives"] = self.group.gather(kinds)[0]
        return given.replacing(self.replica.hooked(given.dense))

    def _save_once(self, what: str, tensors: Tensors) -> None:
        if self._keeps_files:
            save_tensors(self.tensor_path(self._step, what), tensors)
