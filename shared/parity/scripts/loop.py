"""The loop stage: what a script does around its steps and across an epoch's end."""

import math
from typing import Any

import numpy as np

from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.scripts.evidence import ScriptEvidence
from twinrun.shared.parity.sides import Pair
from twinrun.shared.parity.stages.schedule import end_of_decay
from twinrun.shared.script.log import LOSS, OTHER_METRIC, UNKNOWN_METRIC, LoopFault, ScriptLog

_FAULTS: dict[LoopFault, tuple[str, dict[str, str]]] = {
    "stale_gradients": (
        "{side} adds each step's gradients to the last one's, for want of a zero_grad",
        {"torch": "Call optimizer.zero_grad() once for each update."},
    ),
    "lost_gradients": (
        "{side} loses gradients, with a zero_grad between their backward pass and the update",
        {"torch": "Call optimizer.zero_grad() before an update's first backward pass."},
    ),
    "plateau_each_batch": (
        "{side} steps its ReduceLROnPlateau scheduler after each batch",
        {"torch": "Step it once an epoch, with the validation metric."},
    ),
    "trains_in_eval_mode": (
        "{side} trains in eval mode from step {step} on, which changes {modules:verbatim}",
        {"torch": "Call model.train() after each evaluation.", "tf": "Pass training=True."},
    ),
    "starts_in_eval_mode": (
        "{side} trains in eval mode from its first step on, which changes {modules:verbatim}",
        {"torch": "Call model.train() before training."},
    ),
    "evaluates_in_train_mode": (
        "{side} evaluates in training mode, which changes {modules:verbatim}",
        {"torch": "Call model.eval() before evaluating.", "tf": "Pass training=False."},
    ),
}
_RULES = {"early_stopping": "early stopping", "plateau": "the plateau rule"}
_METRIC = "monitored_metric"


def review(evidence: ScriptEvidence, log: ScriptLog, *, steps_agree: bool) -> None:
    """What needs no twin. If the `steps_agree`, the modes of the first step are as in Keras."""
    side = log.side
    for kind, incident in log.faults.items():
        if not (kind == "starts_in_eval_mode" and steps_agree):
            words, fixes = _FAULTS[kind]
            fields = {"side": side, "step": incident.update, "modules": incident.modules}
            evidence.fail("loop", Finding(kind, words, fixes[side], **fields), incident.update)
    if log.changes:
        words = "As it goes on, {side} changes {changes:verbatim}, which twinrun does not follow."
        evidence.doubts.append(Finding("changes", words, side=side, changes=log.changes))
    if not (log.reached_epoch_end or log.ended):
        words = "{side} was stopped before the end of its first epoch."
        fix = "Give it arguments for a shorter epoch."
        evidence.doubts.append(Finding("no_epoch_end", words, fix, side=side))
    evidence.warnings += [Finding("script", "{text:verbatim}", text=each) for each in log.warnings]
    evidence.not_looked_at += log.not_looked_at


def review_weights(evidence: ScriptEvidence, side: str, *, differs: bool) -> None:
    """For a script that changes its weights. That `differs` if the sides agree without it."""
    words = "the code in {side} changes the weights apart from its optimizer"
    if differs:
        fix = "Take out the clamp or the decay, or do it on both sides."
        for cause in evidence.take_accepted([Finding("weight_constraint", words, fix, side=side)]):
            evidence.fail("loop", cause)
    else:
        fix = "twinrun cannot see whether the other side does the same."
        doubt = Finding("weight_constraint", words.capitalize(), fix, side=side)
        evidence.doubt_unless_accepted([doubt])


def comparable_updates(keras: ScriptLog, torch: ScriptLog) -> int:
    """Over how many updates the two sides' learning rates can be compared."""
    limits: list[float] = [log.rate_table.shape[1] for log in (keras, torch)]
    # PyTorch's cosine rises again past its end, which a run that was not seen to get there lacks.
    if (end := end_of_decay(keras.rate_table[0])) >= max(keras.updates, torch.updates):
        limits.append(end)
    for log, other in ((keras, torch), (torch, keras)):
        if _may_have_plateau_by_hand(log, other):  # It would act on the dry run's figures.
            limits.append(len(log.update_sizes))
    return int(min(limits))


def compare(evidence: ScriptEvidence, logs: Pair[ScriptLog]) -> None:
    _compare_rules(evidence, logs)
    lengths = logs.map(lambda log: log.updates)
    shorter = min(logs, key=lambda log: (log.updates, not log.is_whole))
    # A stream has no short batch, so it may lack one step in each epoch.
    epoch = min((log.pass_ends[0] for log in logs if log.pass_ends), default=math.inf)
    slack = max(lengths) / epoch if any(log.streams for log in logs) else 0
    # No figure improves in a dry run, so early stopping by hand ends it after its patience.
    rule = max(logs, key=lambda log: log.updates).rule("early_stopping")
    stopped_early = rule and 0 <= shorter.updates / epoch - rule.patience <= 3
    if not shorter.ended or (np.ptp(lengths) and (stopped_early or not shorter.is_whole)):
        why = "where a stopping rule may have ended" if shorter.ended else "the time limit of"
        unseen = (
            f"the run's length, and what the loops do after {min(lengths):,} steps "
            f"({why} the dry run in {shorter.side})"
        )
        evidence.not_looked_at.append(unseen)
    elif np.ptp(lengths) > slack and not evidence.causes.keys() & {"data", "workers"}:
        counts = logs.map(lambda log: f"{log.updates:,}" + " or more" * (not log.ended))
        words = "the number of updates in the run is {counts}"
        fix = "Train for as many epochs, of as many steps."
        evidence.fail("loop", Finding("run_length", words, fix, counts=counts), min(lengths))
    _review_later_rates(evidence, logs)


def _review_later_rates(evidence: ScriptEvidence, logs: Pair[ScriptLog]) -> None:
    known = comparable_updates(*logs)
    covered = [log for log in logs if log.ended and log.updates <= known]
    if len(covered) == len(logs) or evidence.has("run_length"):
        return
    evidence.not_looked_at.append(f"the learning rate after {known:,} steps")
    for log, other in (logs, logs[::-1]):
        later = log.rate_table[:, known - 1 :]
        holds = not np.ptp(other.rate_table[:, :known], axis=1).any()
        if holds and np.ptp(later, axis=1).any() and not _may_have_plateau_by_hand(log, other):
            words = (
                "The learning rate in {side} changes after step {known:,}, which is as far as the "
                "other script could be followed."
            )
            fix = "Set its rate with a scheduler, or give both scripts shorter epochs."
            evidence.doubts.append(Finding("schedule", words, fix, side=log.side, known=known))


def _may_have_plateau_by_hand(log: ScriptLog, other: ScriptLog) -> bool:
    """No figure improves in a dry run, so such a rule would have acted once its patience ended."""
    rule = other.rule("plateau")
    if not rule or log.rule("plateau") or not log.may_stop_by_hand:
        return False
    epoch = max((each.pass_ends[0] for each in (log, other) if each.pass_ends), default=math.inf)
    if np.ptp(log.rate_table, axis=1).any():
        return not log.schedules_rate
    return log.updates <= (rule.patience + 3) * epoch


def _compare_rules(evidence: ScriptEvidence, logs: Pair[ScriptLog]) -> None:
    for kind, title in _RULES.items():
        rules = [log.rule(kind) for log in logs]
        keras, torch = rules
        if keras and torch:
            known = [name for name in keras.settings if name in torch.settings and name != "metric"]
            for name in known:
                values = Pair(keras.settings[name], torch.settings[name])
                _compare_setting(evidence, kind, name, values)
            evidence.not_looked_at.append(f"all of {title} but its {', '.join(known)}")
            metrics = Pair(keras, torch).map(lambda rule: rule.settings.get("metric"))
            _compare_metrics(evidence, title, metrics)
        elif keras or torch:
            lacking = logs[rules.index(None)]
            other = logs[1 - rules.index(None)]
            if kind == "plateau" and not _may_have_plateau_by_hand(lacking, other):
                words = "{side} has no rule that lowers the rate on a plateau, as the other has"
                fix = "Use ReduceLROnPlateau on both sides."
                evidence.fail("loop", Finding(kind, words, fix, side=lacking.side))
            else:
                unseen = f"{title}, which {lacking.side} lacks or has written by hand"
                evidence.not_looked_at.append(unseen)
    if not any(log.rules for log in logs) and any(log.may_stop_by_hand for log in logs):
        evidence.not_looked_at.append("any early stopping or plateau rule that is written by hand")


def _compare_metrics(evidence: ScriptEvidence, rule: str, metrics: Pair[Any]) -> None:
    fix = "Monitor the same metric. Keras's default is the validation loss."
    if set(metrics) == {LOSS, OTHER_METRIC}:
        finding = Finding(_METRIC, "{rule} follows {metrics}", fix, rule=rule, metrics=metrics)
        for cause in evidence.take_accepted([finding]):
            evidence.fail("loop", cause)
    elif metrics == (LOSS, UNKNOWN_METRIC):
        words = "In {reference}, {rule} follows the loss, and in {candidate} it does not seem to"
        evidence.doubt_unless_accepted([Finding(_METRIC, words, fix, rule=rule)])
    elif metrics != (LOSS, LOSS):
        evidence.not_looked_at.append(f"which metric {rule} follows")


def _compare_setting(evidence: ScriptEvidence, kind: str, name: str, values: Pair[Any]) -> None:
    are_words = isinstance(values.reference, str)
    if len(set(values)) == 1 or (not are_words and math.isclose(*values, rel_tol=1e-6)):
        return
    words = "the {name} of {rule} is {values}"
    fix = "Use the same settings."
    if name == "data":
        words = "the data whose metric {rule} follows is {values}"
        fix = "Monitor the same metric."
    if (kind, name) == ("plateau", "patience"):
        words += ", counted as Keras does"
        fix = "PyTorch waits one epoch more, so give it Keras's patience less one."
    fields = {"name": name, "rule": _RULES[kind], "values": values}
    if (kind, name) == ("plateau", "patience") and values.candidate == values.reference + 1:
        evidence.warnings.append(Finding(kind, f"T{words[1:]}.", fix, **fields))
    else:
        evidence.fail("loop", Finding(kind, words, fix, **fields))
