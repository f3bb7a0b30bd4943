"""Gives a replica the state that it starts from: the seed's, a file's or a checkpoint's."""

from dataclasses import dataclass, replace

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
    config, own, reads = job.config, replica.weights(), group.rank == 0
    begun = Start(spreads(own))
    group.gather(None)  # Mirrored replicas share their weights, so all must have read them first.
    native = config.semantics == "native" and side_of(config.framework) == "torch"
    if job.checkpoint:
        saved = group.gather(Checkpoint.open(job.checkpoint) if reads else None)[0]
        require_fitting(saved.state.weights, own)
        replica.restore(saved.state)
        return replace(begun, step=saved.state.step, progress=saved.progress)
    weights: Tensors | None = None
    if job.start_from:
        weights = group.gather(run_folder.load_tensors(job.start_from) if reads else None)[0]
        require_fitting(weights, own)
    elif config.model.init == "normal":
        weights = chance.normal_weights(config.seed, own)
    elif config.model.init == "seeded" and not native:
        weights = chance.initial_weights(config.seed, replica.description, own)
        weights = chance.varied(config.seed, weights) if setup.checking else weights
    if weights is not None:
        replica.set_weights(weights)
    return begun
