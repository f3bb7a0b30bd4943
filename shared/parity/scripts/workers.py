"""The workers stage: whether a script's workers stay in step, and share out the data."""

import math

import numpy as np

from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.scripts.batches import label_stream
from twinrun.shared.parity.scripts.evidence import Logs, ScriptEvidence
from twinrun.shared.script.gradients import gradient_path, is_alike
from twinrun.shared.script.log import ScriptLog

_SAME_GRADIENTS = 1e-3
_SAME_UPDATES = 0.05
"""Weight decay makes the updates of workers with different weights differ a little."""
_SAME_WEIGHTS = 1e-5
_OVERLAP = 0.9
_BROADCAST = {
    "tf": "Add hvd.callbacks.BroadcastGlobalVariablesCallback(0), or hvd.broadcast_variables.",
    "torch": "Call hvd.broadcast_parameters(model.state_dict(), root_rank=0) before training.",
}
_SHARD = "Give each worker its own shard: dataset.shard(size, rank), or a DistributedSampler."


def review(evidence: ScriptEvidence, logs: Logs) -> None:
    if len(next(iter(logs.values()))) == 1:
        return
    for ranks in logs.values():
        for cause in filter(None, (_out_of_step(ranks), _same_batches(ranks))):
            evidence.fail("workers", cause)
    if not evidence.has("same_shard"):
        _compare_overlap(evidence, logs)
    paths = {side: gradient_path(ranks) for side, ranks in logs.items()}
    summing = [s for s, path in paths.items() if path and math.isclose(path.factor, len(logs[s]))]
    if len(summing) == 1 and len(logs) > 1:
        words = "the gradients are summed over the workers in {side}, not averaged"
        evidence.fail("workers", Finding("summed", words, "Use op=hvd.Average.", side=summing[0]))


def _out_of_step(ranks: list[ScriptLog]) -> Finding | None:
    first = ranks[0]
    updates = list(zip(*(log.probes for log in ranks), strict=False))
    moves = [
        [np.subtract(*x).tolist() for x in zip(p.after, p.before, strict=True)] for p in updates[0]
    ]
    move_alike = any(map(np.any, moves[0])) and is_alike(moves, _SAME_UPDATES)
    if not (is_alike([each.given for each in updates[0]], _SAME_GRADIENTS) or move_alike):
        if first.horovod_optimizer and first.keras_major == 3:
            words = (
                "hvd.DistributedOptimizer averages nothing under Keras 3, so each worker in tf "
                "trains a model of its own"
            )
            fix = "Run the script under Keras 2, or use hvd.DistributedGradientTape."
            return Finding("not_reduced", words, fix)
        words = "the gradients are not averaged over the workers in {side}: each keeps its own"
        fix = "Use hvd.DistributedOptimizer, hvd.DistributedGradientTape or DDP."
        return Finding("not_reduced", words, fix, side=first.side)
    # Horovod's callback broadcasts only after the first step.
    if not is_alike([each.before for each in updates[:2][-1]], _SAME_WEIGHTS):
        words = (
            "the workers in {side} have different weights, since no broadcast gives them one set"
        )
        return Finding("no_broadcast", words, _BROADCAST[first.side], side=first.side)
    known = min(log.updates for log in ranks)
    if not all(np.allclose(x.rate_table[:, :known], first.rate_table[:, :known]) for x in ranks):
        words = "the workers in {side} have different learning rates"
        return Finding("worker_rates", words, "Step the schedule on every rank.", side=first.side)
    return None


def _same_batches(ranks: list[ScriptLog]) -> Finding | None:
    samples = [log.train for log in ranks[:2] if log.train]
    labels = [each for each in map(label_stream, samples) if each is not None]
    for streams, least in (([each.tensors["keys"] for each in samples], 1), (labels, 32)):
        count = min(map(len, streams), default=0)
        is_varied = count and np.count_nonzero(np.diff(streams[0][:count])) >= least
        if len(streams) == 2 and is_varied and (streams[0][:count] == streams[1][:count]).all():
            words = "the workers in {side} all read the same shard, in the same order"
            return Finding("same_shard", words, _SHARD, side=ranks[0].side)
    return None


def _compare_overlap(evidence: ScriptEvidence, logs: Logs) -> None:
    """Workers may each shuffle all the data, if an epoch is cut to a worker's share of steps."""
    overlapping = [side for side, ranks in logs.items() if _overlap(ranks) > _OVERLAP]
    if len(overlapping) != 1 or logs[overlapping[0]][0].streams:
        return
    side = overlapping[0]
    words = "the workers in {side} all read the same shard, each in an order of its own"
    if len(logs) > 1:
        evidence.fail("workers", Finding("same_shard", words, _SHARD, side=side))
    else:
        evidence.warnings.append(Finding("same_shard", f"T{words[1:]}.", _SHARD, side=side))


def _overlap(ranks: list[ScriptLog]) -> float:
    """The share of rank 0's first pass that rank 1's has too."""
    passes = []
    for log in ranks[:2]:
        assert log.train
        keys = log.train.tensors["keys"]
        passes.append(
            keys[: sum(log.train.sizes[: log.pass_ends[0]]) if log.pass_ends else len(keys) // 2]
        )
    has_duplicates = len(np.unique(passes[0])) < _OVERLAP * len(passes[0])
    return 0.0 if has_duplicates else float(np.isin(passes[0], passes[1]).mean())
