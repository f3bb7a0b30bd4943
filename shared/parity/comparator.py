"""The comparator: takes two traces through the stages of a check. It touches no model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from twinrun.shared.config.schema import Config
from twinrun.shared.model.optimizer import AVERAGE
from twinrun.shared.parity import substitutions
from twinrun.shared.parity.causes import dropout
from twinrun.shared.parity.causes.optimizer_formulas import Formula
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages import batch, hooks, loss, probes, settings, statistics
from twinrun.shared.parity.stages.forward import Forward, epsilon_differences
from twinrun.shared.parity.stages.gradients import Gradients
from twinrun.shared.parity.stages.schedule import Schedules
from twinrun.shared.parity.stages.update import Updates
from twinrun.shared.parity.stages.weights import InitialWeights
from twinrun.shared.parity.trace import Trace, TraceStep

AnyWorker = Callable[[object], bool]
"""Says whether a condition holds on any worker."""


@dataclass(frozen=True)
class MatchedOptimizer:
    """What the checked steps have shown a user's optimizer to do."""

    formulas: dict[str, Formula]
    rates: np.ndarray
    hooks_in_optimizer: set[str]
    """The tensors whose gradient hooks stand for a part of Keras's optimizer."""
    last_step: int


def compare(
    reference: Trace, candidate: Trace, config: Config, any_worker: AnyWorker = bool
) -> tuple[Evidence, MatchedOptimizer | None]:
    """The evidence of one worker's two traces, and a user's optimizer if it merits a soak test.

    Traces stay on the hosts that wrote them. So each worker compares its own two, and learns
    through `any_worker` whether an earlier stage differs on another.
    """
    traces = Pair(reference, candidate)
    sides = Sides(traces.map(lambda t: t.framework), traces.map(lambda t: t.info), config)
    evidence = Evidence(config.parity.accept)
    weights = InitialWeights(sides, traces.map(lambda trace: trace.initial_weights))
    weights.compare(evidence, replays_steps=True)
    averaged = (any(n.endswith(f"/{AVERAGE}") for n in t.steps[-1].update.state) for t in traces)
    substitutions.review(
        sides,
        evidence,
        averages_compared=all(averaged),
        proven_layers=candidate.constraints.proven_layers,
    )
    hooks.review(sides, evidence, candidate)
    settings.warn_of_tf32(sides, evidence)
    dropout.review(sides, evidence)
    evidence.take_accepted(epsilon_differences(sides).values())

    updates = Updates(sides, candidate.constraints)
    for steps in map(Pair, reference.steps, candidate.steps):
        loss_differs = _compare_passes(sides, evidence, steps, any_worker)
        expected, actual = steps
        gradients = Gradients(sides, expected, actual.backward, actual.optimizer)
        gradients.compare(evidence, downstream=loss_differs)
        loss.compare_global(sides, evidence, steps, downstream=loss_differs)
        updates.add_step(steps, gradients)
        evidence.workers_disagree |= not actual.workers_agree
        if actual.changed_by_hooks and substitutions.averages_gradients(config):
            evidence.doubts.append(substitutions.LOCAL_HOOKS)
    probes.warn_of_overflow(evidence, candidate)

    last = len(reference.steps)
    schedules = Schedules.of(sides, traces.map(lambda trace: trace.schedule["rates"]))
    schedules = _at_updates(schedules, updates.steps_per_update)
    updates_differ = updates.compare(evidence, schedules)
    agreed_rates = schedules.compare(
        evidence,
        updates.diagnosis.momentum_causes(),
        checked_steps=last,
        run_length=candidate.run_length,
        updates_differ=updates_differ,
        update_rtol=updates.rtol,
    )
    updates_judged = "update" not in evidence.excused
    latent = (
        list(updates.diagnosis.latent_causes()) if updates_judged and not updates_differ else []
    )
    settings.compare(sides, evidence, latent + updates.candidate_only_sparse(), last)
    if updates_judged:
        hooks.compare_constraints(evidence, candidate.constraints)

    # Where anything else differs, a probe may show no more than that.
    if any_worker(evidence.causes.keys() - evidence.excused):
        return evidence, None
    probes.compare(sides, evidence, traces)
    hooks.compare_large_gradients(evidence, traces, any_worker)
    # The reference's formula would leave out its own hooks.
    users = candidate.updates_by_user and not reference.runs_hooks
    if not (users and updates_judged and (formulas := updates.matched_formulas())):
        return evidence, None
    return evidence, MatchedOptimizer(formulas, agreed_rates, gradients.hooks_in_optimizer, last)


def _at_updates(schedules: Schedules, steps_per_update: int) -> Schedules:
    """Gives a step that only accumulates the rate of its update, since it uses none itself."""
    steps = schedules.rates.reference.shape[1]
    if steps < steps_per_update:
        return schedules
    columns = np.arange(steps_per_update - 1, steps, steps_per_update).repeat(steps_per_update)
    return replace(schedules, rates=schedules.rates.map(lambda rates: rates[:, columns]))


def _compare_passes(
    sides: Sides, evidence: Evidence, steps: Pair[TraceStep], any_worker: AnyWorker
) -> bool:
    """Compares what a step's forward pass leaves. Says whether it differs up to the loss."""
    forward = Forward(sides, steps.reference, steps.map(lambda step: step.forward))
    bad_batch = batch.compare(evidence, steps)
    differs = any_worker(forward.compare(evidence, bad_batch=bad_batch) or bad_batch)
    loss_differs = loss.compare(sides, evidence, steps, bad_batch=bad_batch, downstream=differs)
    forward.compare_evaluation(evidence, downstream=differs)
    statistics.compare(sides, evidence, steps, downstream=differs)
    return any_worker(loss_differs) or differs
