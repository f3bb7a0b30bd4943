"""Gives a replica the state that it starts from: the seed's, a file's or a checkpoint's."""

from dataclasses import dataclass, replace

import numpy as np

from shared import chance, run_folder
from shared.checkpoints import Checkpoint, Progress, require_fitting
from shared.config.schema import side_of
from shared.description import Tensors
from shared.initializers import Spreads, spreads
from shared.interfaces import Group, Replica, Setup
from shared.job import Job


@dataclass(frozen=True)
class Start:
    own_spreads: Spreads
    """Of the weights that the model made itself."""
    step: int = 0
    progress: Progress | None = None


def start(job: Job, setup: Setup, replica: Replica, group: Group) -> Start:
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
    elif drawn := _drawn(setup, replica, own):
        replica.set_weights(drawn | {name: own[name] for name in replica.survey().untrained})
    return begun


def _drawn(setup: Setup, replica: Replica, own: Tensors) -> Tensors | None:
    config = setup.config
    native = config.semantics == "native" and side_of(config.framework) == "torch"
    if config.model.init == "normal":
        return chance.normal_weights(config.seed, own)
    if config.model.init != "seeded" or native:
        return None
    weights = chance.initial_weights(config.seed, replica.description, own)
    if not setup.checking:
        return weights
    # A large constant bias, such as the targets' mean, may be what keeps the steps finite.
    large = (n for n, v in own.items() if n.endswith("bias") and not np.ptp(v) and abs(v).max() > 1)
    return chance.varied(config.seed, weights | {name: own[name] for name in large})
