"""From the scripts' logs, and the check of their single steps, to one verdict."""

from dataclasses import dataclass, replace

from twinrun.shared.config.schema import Config, Side
from twinrun.shared.parity.findings import Finding, Wording
from twinrun.shared.parity.measures import STAGES
from twinrun.shared.parity.scope import Scope
from twinrun.shared.parity.scripts import batches, data, loop, workers
from twinrun.shared.parity.scripts.evidence import Logs, ScriptEvidence
from twinrun.shared.parity.scripts.pools import Pool
from twinrun.shared.parity.sides import Pair
from twinrun.shared.parity.verdict import Divergence, Verdict
from twinrun.shared.script.reply import ScriptReply

Replies = dict[Side, ScriptReply]
_NO_STEPS = Verdict(
    verdict="inconclusive",
    divergence=None,
    reason=None,
    accepted=[],
    warnings=[],
    notes=[],
    worst_ratio=0.0,
    measures=[],
    layers=[],
)
_EPOCH_LENGTH = ("batch_size", "last_batch", "samples", "leak", "same_shard")
"""These change an epoch's number of steps, and so the step at which a rate changes."""
_OF_THE_RATE = ("rate", "rate_scaling", "schedule", "warm_up")
_ALONE = Finding("alone", "Parity was not judged, since there is no second script.")


@dataclass(frozen=True)
class Judged:
    """A verdict on scripts, with its scope and the training samples that it compared."""

    verdict: Verdict
    scope: Scope
    samples: Pair[Pool] | None


def judge_scripts(config: Config, logs: Logs, replies: Replies) -> Judged:
    evidence = ScriptEvidence(config.parity.accept)
    port = replies.get("torch", ScriptReply())
    steps = port.check.verdict if port.check else None
    followed: Logs = {}
    for side, ranks in logs.items():
        obstacles = [*(log.obstacle for log in ranks), replies[side].obstacle]
        if why := next(filter(None, obstacles), None):
            words = "twinrun cannot check the steps in {side}, since {why:verbatim}."
            evidence.doubts.append(Finding("obstacle", words, side=side, why=why))
        if not any(log.obstacle for log in ranks):
            followed[side] = ranks
            loop.review(evidence, ranks[0], steps_agree=bool(steps and not steps.divergence))
    if followed:
        workers.review(evidence, followed)
    samples = None
    if len(logs) == 1:
        evidence.doubts.append(_ALONE)
        for ranks in followed.values():
            data.review_alone(evidence, ranks)
            batches.compare_order(evidence, followed)
    elif len(followed) > 1:
        samples = _compare(evidence, followed, port)
    changing = [side for side, ranks in followed.items() if ranks[0].changes_weights]
    if steps and changing:
        steps = _without_failed_updates(steps, evidence)
    recorded = replies.get("tf", ScriptReply()).check
    constrains = recorded and any(x.constrained for x in recorded.info.description.layers)
    alone_in_it = len(changing) == 1 and steps and steps.verdict == "pass" and not constrains
    for side in changing:
        loop.review_weights(evidence, side, differs=bool(alone_in_it))
    return Judged(_combined(evidence, steps, [*logs][-1]), _scope(config, evidence, steps), samples)


def _compare(evidence: ScriptEvidence, logs: Logs, port: ScriptReply) -> Pair[Pool] | None:
    samples = data.compare(evidence, logs, port.mapping) if port.mapping else None
    if not samples:
        evidence.not_looked_at.append("the samples' values")
    layers = port.check.info.description.layers if port.check else []
    normalizes = any(x.kind == "batch_norm" and "moving_mean" not in x.frozen for x in layers)
    batches.compare_sizes(evidence, logs, has_batch_norm=normalizes)
    batches.compare_order(evidence, logs)
    loop.compare(evidence, Pair(*(ranks[0] for ranks in logs.values())))
    if port.evaluation_loss_differs:
        words = "the evaluation's loss in {candidate} is neither its training's nor {reference}'s"
        fix = "Give the same loss the same outputs in both."
        evidence.fail("loop", Finding("evaluation_loss", words, fix))
    elif port.evaluation_loss_differs is None and samples:
        evidence.not_looked_at.append("the evaluation's loss")
    elif not logs["tf"][0].replays_step:
        evidence.not_looked_at.append(
            "the evaluation's loss in tf (the script computes it by hand)"
        )
    evidence.not_looked_at.append("the metrics")
    return samples


def _without_failed_updates(steps: Verdict, evidence: ScriptEvidence) -> Verdict:
    """What a script does to its weights may make up for an optimizer that differs."""
    found = steps.divergence
    if not (found and found.stage in ("update", "state", "settings", "probe")):
        return steps
    if any(cause.kind in _OF_THE_RATE for cause in found.causes):
        return steps
    words = "The updates differ without that code: {cause:verbatim}."
    evidence.doubts.append(Finding("excused", words, cause=found.cause))
    return replace(steps, verdict="inconclusive", divergence=None)


def _combined(evidence: ScriptEvidence, steps: Verdict | None, framework: str) -> Verdict:
    wording = Wording(Pair("tf", "torch"))
    steps = steps or _NO_STEPS
    found = steps.divergence
    if evidence.measures:
        first = min(evidence.measures, key=lambda each: STAGES.index(each.stage))
        stages = sorted(evidence.causes, key=STAGES.index)
        causes = [wording.cause(cause) for stage in stages for cause in evidence.causes[stage]]
        later = found.causes if found else []
        if evidence.has(*_EPOCH_LENGTH):
            later = [cause for cause in later if cause.kind != "schedule"]
        causes = list(dict.fromkeys([*causes, *later]))
        found = Divergence(
            framework=framework,
            step=first.step,
            stage=first.stage,
            layer=first.layer,
            own_names={},
            tensor=first.tensor,
            difference=first.difference,
            tolerance=first.tolerance,
            amount="",
            cause="; ".join(cause.words for cause in causes),
            fix=" ".join(cause.fix for cause in causes if cause.fix),
            causes=causes,
            pairing=found.pairing if found else None,
        )
    reason = " ".join(filter(None, (*wording.texts(evidence.doubts), steps.reason)))
    return replace(
        steps,
        verdict="fail" if found else "inconclusive" if reason else steps.verdict,
        divergence=found,
        reason=None if found else reason or None,
        accepted=[*steps.accepted, *wording.accepted(evidence.accepted)],
        warnings=[*wording.texts(evidence.warnings), *steps.warnings],
        notes=[*wording.texts(evidence.notes.values()), *steps.notes],
        worst_ratio=max([steps.worst_ratio, *(each.ratio for each in evidence.measures)]),
        measures=[*evidence.measures, *steps.measures],
    )


def _scope(config: Config, evidence: ScriptEvidence, steps: Verdict | None) -> Scope:
    both = len(config.script.sides) > 1
    yours = [
        "both scripts: their models, losses, optimizers, data and loops" if both else "the script"
    ]
    ours = ["a dry run of each loop after its first steps"]
    skipped = list(dict.fromkeys(evidence.not_looked_at))
    if steps:
        start = (
            "your own initial weights" if config.model.init == "own" else "shared initial weights"
        )
        ours.insert(0, f"single steps in {config.precision}, with {start} and random draws")
    else:
        skipped.insert(0, "the model, the loss and the update")
    return Scope(yours, ours, skipped)
