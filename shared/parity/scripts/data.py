"""The data stage: which samples reach each model, and with what values."""

import math

import numpy as np

from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.scripts import statistics, values
from twinrun.shared.parity.scripts.evidence import Logs, ScriptEvidence
from twinrun.shared.parity.scripts.pools import Pool, aligned, merged
from twinrun.shared.parity.sides import Pair
from twinrun.shared.script.log import ScriptLog
from twinrun.shared.script.mapping import Mapping
from twinrun.shared.script.matching import partners

_OF_VALUES = ("input_scale", "input_reshape", "channel_order", "input_values")
_VARYING = 0.2
"""With a larger share of its samples new in each pass, a side augments them."""


def compare(evidence: ScriptEvidence, logs: Logs, mapping: Mapping) -> Pair[Pool] | None:
    """Returns the training samples, for the report."""
    keras, torch = (merged([log.train for log in ranks]) for ranks in logs.values())
    if not (keras and torch and (train := aligned(keras, torch, mapping))):
        return None
    firsts = Pair(*(ranks[0] for ranks in logs.values()))
    _compare_training(evidence, Pair(*logs.values()), train)
    keras, torch = (merged([log.evaluation for log in ranks]) for ranks in logs.values())
    if not (keras and torch):
        lacking = [side for side, pool in zip(logs, (keras, torch), strict=True) if not pool]
        evidence.not_looked_at.append(f"evaluation, of which {' and '.join(lacking)} showed none")
    elif evaluation := aligned(keras, torch, mapping):
        _compare_evaluation(evidence, firsts, train, evaluation)
    else:
        words = "the evaluation's inputs have another shape in {candidate} than in {reference}"
        evidence.fail("data", Finding("evaluation_data", words, "Resize or crop them alike."))
    return train


def review_alone(evidence: ScriptEvidence, ranks: list[ScriptLog]) -> None:
    train, evaluation = (merged([vars(log)[n] for log in ranks]) for n in ("train", "evaluation"))
    if not (train and evaluation and train.inputs.shape[1] == evaluation.inputs.shape[1]):
        return
    if count := int(np.sum(partners(evaluation.inputs, train.inputs) >= 0)):
        words = "{count:,} of the {total:,} samples that it evaluates on are also trained on."
        evidence.warnings.append(Finding("leak", words, count=count, total=len(evaluation)))


def _matches(pools: Pair[Pool]) -> Pair[np.ndarray]:
    """For each side's samples, the numbers of their inputs among the other's, or -1."""
    inputs = pools.map(lambda pool: pool.inputs)
    return Pair(partners(*inputs), partners(*inputs[::-1]))


def _compare_training(
    evidence: ScriptEvidence, ranks: Pair[list[ScriptLog]], pools: Pair[Pool]
) -> None:
    logs = ranks.map(lambda each: each[0])
    workers = len(ranks.reference)
    found = _matches(pools)
    missing = found.map(lambda each: float(np.mean(each < 0)))
    uncertain = max(pool.unseen for pool in pools) > _VARYING
    if min(missing) and (causes := _value_causes(pools, min(missing), augmented=uncertain)):
        for each in causes:
            evidence.fail("data", each)
        return
    if cause := values.target_cause(pools, found.candidate, "training"):
        evidence.fail("data", cause)
    for index, (side, other) in enumerate((("tf", "torch"), ("torch", "tf"))):
        pool, others = pools[index], pools[1 - index]
        count = round(missing[index] * len(pool))
        may_be_dropped = count < logs[index].update_size * workers and not missing[1 - index]
        may_be_dropped &= len(set(map(sum, logs[1 - index].update_sizes))) == 1
        if missing[index] > _chance_of_missing(others) and not may_be_dropped:
            varies = (
                pool.unseen > _VARYING and len(logs[index].pass_ends) != 1 and not pool.cut_short
            )
            fields = {"side": side, "other": other, "count": count, "total": len(pool)}
            evidence.fail("data", _augments(**fields) if varies else _other_samples(**fields))
            if varies:
                break
    if evidence.has("augmentation", "samples", "labels"):
        return
    new = ranks.map(_new_in_second_pass)
    share = max(each or 0 for each in new)
    if 0 in new and share > _VARYING and missing[new.index(share)]:
        words = "only {side} augments its samples: {share:.0%} of its second epoch's are new"
        fields = {"side": ("tf", "torch")[new.index(share)], "share": share}
        evidence.fail("data", Finding("augmentation", words, "Augment both sides alike.", **fields))
    elif min(missing) and uncertain:
        _compare_statistics(evidence, logs, pools)
    elif cause := statistics.balance_cause(pools):
        evidence.fail("data", cause)


def _value_causes(pools: Pair[Pool], missing: float, *, augmented: bool) -> list[Finding]:
    """Why the training samples may be the same, though a share of them is `missing`."""
    causes = []
    if missing > 1 - values.FEW:
        causes = values.input_causes(pools, "training", augmented=augmented)
    is_vague = all(cause.kind == "input_values" for cause in causes)
    column = values.feature_cause(pools) if is_vague and not augmented else None
    return [column] if column else causes


def _new_in_second_pass(ranks: list[ScriptLog]) -> float | None:
    """The share of its samples that the first pass lacked. It needs only their hashes."""
    first, later = [], []
    for log in ranks:
        assert log.train
        if not (log.pass_ends and len(log.train.sizes) > log.pass_ends[0]):
            return None
        keys = log.train.tensors["keys"]
        end = sum(log.train.sizes[: log.pass_ends[0]])
        first.append(keys[:end])
        later.append(keys[end:])
    new = ~np.isin(np.concatenate(later), np.concatenate(first))
    # A dropped last batch leaves out a few.
    return float(new.mean()) if new.sum() >= ranks[0].update_size * len(ranks) else 0.0


def _augments(**fields: object) -> Finding:
    words = (
        "{side} augments its training samples, or draws new ones, as {other} does not: {count:,} "
        "of its {total:,} are never seen there"
    )
    return Finding("augmentation", words, "Augment both sides alike.", **fields)


def _other_samples(**fields: object) -> Finding:
    words = (
        "the split differs: {side} trains on {count:,} samples, of {total:,}, that {other} does not"
    )
    fix = "Use the same split. validation_split takes the last samples, before any shuffling."
    return Finding("samples", words, fix, **fields)


def _chance_of_missing(pool: Pool) -> float:
    """The share of the other side's samples that this one may have too, and did not show."""
    return 1.5 * pool.unseen + 4 * math.sqrt(pool.unseen / len(pool))


def _compare_statistics(evidence: ScriptEvidence, logs: Pair[ScriptLog], pools: Pair[Pool]) -> None:
    finders = statistics.input_cause, statistics.label_cause, statistics.balance_cause
    if cause := next(filter(None, (find(pools) for find in finders)), None):
        evidence.fail("data", cause)
    elif all(log.ended and len(log.pass_ends) < 2 for log in logs) and not any(
        p.cut_short for p in pools
    ):
        words = (
            "The scripts train on different samples, and end too soon to show whether those are "
            "augmented or another split."
        )
        evidence.doubts.append(Finding("samples", words, "Give both two epochs or more."))
    why = "too many to read" if any(pool.cut_short for pool in pools) else "randomly augmented"
    words = "The training samples are {why}, so they were compared by their statistics."
    evidence.note(Finding("statistics", words, why=why))
    evidence.not_looked_at.append(f"the training samples one by one ({why}; statistics only)")


def _compare_evaluation(
    evidence: ScriptEvidence, logs: Pair[ScriptLog], train: Pair[Pool], pools: Pair[Pool]
) -> None:
    names = Pair("tf", "torch")

    def trained(index: int, by: int) -> np.ndarray:
        return np.asarray(partners(pools[index].inputs, train[by].inputs) >= 0)

    same_shape = pools.reference.inputs.shape[1] == train.reference.inputs.shape[1]
    held_out = Pair(
        *(~trained(i, i) if same_shape else np.ones(len(pools[i]), bool) for i in (0, 1))
    )
    for index in (0, 1) if same_shape else ():
        if count := int(np.sum(held_out[index] & trained(index, 1 - index))):
            words = "{side} trains on {count:,} of the validation samples that {other} holds out"
            fields = {"side": names[1 - index], "other": names[index], "count": count}
            evidence.fail("data", Finding("leak", words, "Hold out the same samples.", **fields))
    found = _matches(pools)
    if cause := values.target_cause(pools, found.candidate, "evaluation's"):
        evidence.fail("data", cause)
    if len(pools.candidate.arrays) < len(train.candidate.arrays):
        evidence.not_looked_at.append("the evaluation's labels")
    # A side may also evaluate on its training samples, or on a test set.
    extra = Pair(
        *(int(np.sum(held & (each < 0))) for held, each in zip(held_out, found, strict=True))
    )
    if not any(extra) or evidence.has("leak", *_OF_VALUES):
        return
    unmatched = all((each < 0).all() for each in found)
    if unmatched and (causes := values.input_causes(pools, "evaluation's", augmented=False)):
        for cause in causes:
            evidence.fail("data", cause)
        return
    words = "the evaluations differ in their samples: those that the other side lacks are {extra}"
    comparable = logs.reference.evaluates_periodically == logs.candidate.evaluates_periodically
    if any(pool.cut_short for pool in pools):
        evidence.not_looked_at.append("most of the evaluation's samples")
    elif all(extra) and comparable:
        fix = "Evaluate on the same samples, without augmentation."
        evidence.fail("data", Finding("evaluation_data", words, fix, extra=extra))
    else:
        evidence.warnings.append(Finding("evaluation_data", f"T{words[1:]}.", extra=extra))
