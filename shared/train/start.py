"""Gives a replica the state that it starts from: the seed's, a file's or a checkpoint's."""

from dataclasses import dataclass, replace

import numpy as np

from twinrun.shared.config.schema import side_of
from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.initializers import Spreads, spreads
from twinrun.shared.train import rng, run_folder
from twinrun.shared.train.checkpoints import Checkpoint, Progress, require_fitting
from twinrun.shared.train.replica import ReplicaSpec, Trainable


@dataclass(frozen=True)
class Start:
    own_spreads: Spreads
    """Of the weights that the model made itself."""
    step: int = 0
    progress: Progress | None = None


def start(job: Job, spec: ReplicaSpec, replica: Trainable, group: Group) -> Start:
    """Only rank 0 reads files, since other hosts need not have them."""
    own, reads = replica.weights(), group.rank == 0
    begun = Start(spreads(own))
    group.gather(None)  # Mirrored replicas share their weights, so all must have read them first.
    if job.checkpoint:
        saved = group.gather(Checkpoint.open(job.checkpoint) if reads else None)[0]
        require_fitting(saved.state.weights, own)
        replica.restore(saved.state)
        return replace(begun, step=saved.state.step, progress=saved.progress)
    if job.start_from:
        weights = group.gather(run_folder.load_tensors(job.start_from) if reads else None)[0]
        require_fitting(weights, own)
        replica.set_weights(weights)
    elif drawn := _drawn(spec, replica, own):
        replica.set_weights(drawn | {name: own[name] for name in replica.info().untrained})
    return begun


def _drawn(spec: ReplicaSpec, replica: Trainable, own: Tensors) -> Tensors | None:
    config = spec.config
    native = config.semantics == "native" and side_of(config.framework) == "torch"
    if config.model.init == "normal":
        return rng.normal_weights(config.seed, own)
    if config.model.init != "seeded" or native:
        return None
    weights = rng.initial_weights(config.seed, replica.description, own)
    if not spec.disable_fused_dropout:
        return weights
    # A large constant bias, such as the targets' mean, may be what keeps the steps finite.
    large = (n for n, v in own.items() if n.endswith("bias") and not np.ptp(v) and abs(v).max() > 1)
    return rng.varied(config.seed, weights | {name: own[name] for name in large})
