"""The data stage's second part: the sizes of the batches, and the order of their samples."""

import math
from typing import Literal

import numpy as np

from twinrun.shared.config.schema import Side
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.scripts.evidence import Logs, ScriptEvidence
from twinrun.shared.parity.sides import Pair
from twinrun.shared.script.log import Samples, ScriptLog

Order = Literal["fixed", "batches", "samples"]
"""What is shuffled from one pass to the next."""
_MIN_REPEAT = 32
_SORTED = 0.3
_RESHUFFLE = (
    "Shuffle on both sides or on neither: fit shuffles arrays unless it is told not to, and a "
    "DataLoader only with shuffle=True."
)


def compare_sizes(evidence: ScriptEvidence, logs: Logs, *, has_batch_norm: bool) -> None:
    firsts = Pair(*(ranks[0] for ranks in logs.values()))
    sizes = firsts.map(lambda log: log.update_size)
    forward = firsts.map(lambda log: log.batch_size)
    if sizes.reference != sizes.candidate:
        words = "the batch size of an update is {sizes}"
        fix = "Use one batch size, and accumulate over as many batches. fit's default is 32."
        evidence.fail("data", Finding("batch_size", words, fix, sizes=sizes))
        return
    if has_batch_norm and forward.reference != forward.candidate:
        words = "the batch size of a forward pass, which BatchNorm depends on, is {sizes}"
        evidence.fail("data", Finding("batch_size", words, "Accumulate alike.", sizes=forward))
    short = firsts.map(lambda log: {sum(each) for each in log.update_sizes} - {log.update_size})
    if not all(log.read_a_pass for log in firsts):
        evidence.not_looked_at.append("an epoch's last batch")
    elif bool(short.reference) != bool(short.candidate) and not evidence.has("samples", "leak"):
        side: Side = "torch" if short.reference else "tf"
        size = min(short.reference or short.candidate)
        if logs[side][0].streams:
            words = "An epoch's last batch is short on one side, and {side} fills it from the next."
            evidence.warnings.append(Finding("last_batch", words, side=side))
        else:
            words = "{side} drops an epoch's last batch, which has {size} samples on the other side"
            fix = "Set drop_last and drop_remainder alike. fit keeps the short batch."
            evidence.fail("data", Finding("last_batch", words, fix, side=side, size=size))
    if all(log.pass_ends for log in firsts) and not evidence.causes.keys() & {"data", "workers"}:
        steps = firsts.map(lambda log: math.ceil(log.pass_ends[0] / log.accumulation))
        if steps.reference != steps.candidate:
            words = "the number of steps in an epoch is {steps}"
            fix = "Train on the same split, and set drop_last and drop_remainder alike."
            evidence.fail("data", Finding("samples", words, fix, steps=steps))


def compare_order(evidence: ScriptEvidence, logs: Logs) -> None:
    firsts = {side: ranks[0] for side, ranks in logs.items()}
    if all(
        log.pass_ends[:1] == [1] or log.update_size >= _distinct(log) for log in firsts.values()
    ):
        return  # One batch holds all the data.
    orders = {side: order_of(log) for side, log in firsts.items()}
    if orders.get("tf") == "fixed" and firsts["tf"].shuffles_arrays:
        orders["tf"] = "samples"
        words = (
            "This Keras shuffles fit's arrays once, and keeps that order in every epoch. It was "
            "taken to shuffle, as the script asks."
        )
        evidence.note(Finding("shuffling", words))
    if unknown := [side for side, order in orders.items() if not order]:
        evidence.not_looked_at.append(f"whether {' and '.join(unknown)} shuffles")
    fixed = [side for side, order in orders.items() if order == "fixed"]
    if len(fixed) == 1 and not unknown:
        words = "{side} does not shuffle: its samples come in the same order in every epoch"
        cause = Finding("shuffling", words, _RESHUFFLE if len(logs) > 1 else "", side=fixed[0])
        if firsts[fixed[0]].lacks_set_epoch:
            words = "the DistributedSampler gets no set_epoch, so it shuffles every epoch alike"
            cause = Finding("set_epoch", words, "Call sampler.set_epoch(epoch) before each epoch.")
        evidence.fail("data", cause)
    elif set(orders.values()) == {"batches", "samples"}:
        words = "{side} shuffles only the order of its batches, and the other side its samples."
        side = next(side for side, order in orders.items() if order == "batches")
        evidence.warnings.append(Finding("shuffling", words, side=side))
    runs = [_runs(log) for log in firsts.values()]
    if None not in runs and np.ptp(np.array(runs)) > _SORTED and not evidence.has("shuffling"):
        words = "one side is not shuffled well: a sample's chance of the last one's label is {runs}"
        fix = "Shuffle all the samples, with a buffer as large as the data."
        evidence.fail("data", Finding("shuffling", words, fix, runs=Pair(*runs)))


def order_of(log: ScriptLog) -> Order | None:
    """As the samples show it, or else as the script declares it."""
    samples = log.train
    assert samples
    keys = samples.tensors["keys"]
    labels = label_stream(samples)
    if (
        log.lacks_set_epoch
        or _repeats_itself(keys)
        or (labels is not None and _repeats_itself(labels))
    ):
        return "fixed"
    has_repeated = _distinct(log) <= 0.75 * len(keys)
    if has_repeated:
        batches = np.split(keys, np.cumsum(samples.sizes)[:-1])
        distinct = len({np.sort(each).tobytes() for each in batches})
        return "batches" if distinct <= 0.75 * len(batches) and log.batch_size > 1 else "samples"
    if labels is not None and len(log.pass_ends) > 1:
        return "samples"
    return None if log.declares_shuffling is None else ("fixed", "samples")[log.declares_shuffling]


def label_stream(samples: Samples) -> np.ndarray | None:
    """A number for each sample's first target, as they came. Augmentation leaves it alone."""
    kept = samples.tensors["kept"]
    keys = samples.tensors["keys"]
    if "target 0" not in samples.names or not np.isin(keys, kept).all():
        return None
    targets = samples.tensors["target 0"].reshape(len(kept), -1)
    numbers = np.unique(targets @ np.cos(np.arange(targets.shape[1])), return_inverse=True)[1]
    order = np.argsort(kept)
    stream = numbers[order][np.searchsorted(kept[order], keys)]
    return stream if 1 < numbers.max() + 1 <= len(keys) / 2 + 1 else None


def _distinct(log: ScriptLog) -> int:
    assert log.train
    return len(np.unique(log.train.tensors["keys"]))


def _repeats_itself(stream: np.ndarray) -> bool:
    """Whether it starts again at some point, for long enough to rule out chance."""
    for period in np.flatnonzero(stream == stream[0])[1:]:
        rest = stream[period:]
        if not np.array_equal(rest[:_MIN_REPEAT], stream[: min(len(rest), _MIN_REPEAT)]):
            continue
        is_long = len(rest) >= period or np.count_nonzero(np.diff(rest)) >= _MIN_REPEAT
        if is_long and np.array_equal(rest, stream[:-period]):
            return True
    return False


def _runs(log: ScriptLog) -> float | None:
    labels = label_stream(log.train) if log.train else None
    return None if labels is None or len(labels) < 200 else float(np.mean(np.diff(labels) == 0))
