"""Gives a replica the state that it starts from: the seed's, a file's or a checkpoint's."""

import numpy as np

from twinrun.shared.config.schema import side_of
from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import Tensors
from twinrun.shared.train import rng, run_folder
from twinrun.shared.train.checkpoints import Checkpoint, require_same_shapes
from twinrun.shared.train.replica import Trainable


def initialize(job: Job, replica: Trainable, group: Group, native: Tensors) -> Checkpoint | None:
    """Replaces the `native` weights that the model was built with. Returns any checkpoint used."""
    reads = group.rank == 0  # Other hosts need not have the files.
    group.gather(None)  # Mirrored replicas share their weights, so all must have read them first.
    if job.checkpoint:
        saved: Checkpoint = group.gather(Checkpoint.open(job.checkpoint) if reads else None)[0]
        require_same_shapes(saved.state.weights, native)
        replica.restore(saved.state)
        return saved
    if job.start_from:
        weights = group.gather(run_folder.load_tensors(job.start_from) if reads else None)[0]
        require_same_shapes(weights, native)
        replica.set_weights(weights)
    elif seeded := _seeded_weights(job, replica, native):
        replica.set_weights(seeded | {name: native[name] for name in replica.info().untrained})
    return None


def _seeded_weights(job: Job, replica: Trainable, native: Tensors) -> Tensors | None:
    """Initial weights drawn from the seed, or None if the model is to keep its native ones."""
    config = job.config
    torch_defaults = config.semantics == "native" and side_of(config.framework) == "torch"
    if config.model.init == "normal":
        return rng.normal_weights(config.seed, native)
    if config.model.init != "seeded" or torch_defaults:
        return None
    weights = rng.initial_weights(config.seed, replica.description, native)
    if job.task != "record":
        return weights
    for name, value in native.items():
        # A large constant bias, such as the targets' mean, may be what keeps the steps finite.
        if name.endswith("bias") and not np.ptp(value) and abs(value).max() > 1:
            weights[name] = value
    return rng.varied(config.seed, weights)
