"""What a worker does for each kind of job, once its process is set up."""

import importlib
import signal
from dataclasses import replace
from types import ModuleType
from typing import Any, cast

from runners.launch import horovodrun
from twinrun.shared.config.schema import is_asynchronous, side_of, uses_horovod
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.distributed.replica_threads import ReplicaThreads
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import Float64UnavailableError, InputError, RunError, UnfitDataError
from twinrun.shared.train import run_folder
from twinrun.shared.train.asynchronous import Chief, Worker
from twinrun.shared.train.checkpoints import Checkpoint
from twinrun.shared.train.initial_state import initialize
from twinrun.shared.train.loop import TimingLoop, TrainingLoop
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.results import AllreduceReply
from twinrun.shared.train.step import StepLoop
from twinrun.shared.train.strategy import AsyncStrategy, Replica, Strategy

AnyStrategy = Strategy[Any, Any] | AsyncStrategy


def run_task(job: Job, rank_info: RankInfo, strategy: AnyStrategy, watchdog: Watchdog) -> object:
    """Returns this rank's reply to the command."""
    config = job.config
    rank = rank_info.rank
    if job.task == "script":
        horovodrun.join_at_init(job, rank)
        return _module(job, "script.task").observe(job, rank)
    if is_asynchronous(config.framework):
        strategy = cast(AsyncStrategy, strategy)
        if rank >= config.layout.workers:
            watchdog.rest()
            # Slurm signals every process, and the chief needs the servers for its checkpoint.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            strategy.serve(job, rank, _spec(job, rank))
            return None
        spec = _spec(job, rank)
        replica, servers = strategy.connect(job, rank, spec)
        settings = replica.observer.optimizer_settings().values()
        clipped = any(each.options.get("global_clipnorm") for each in settings)
        if clipped and config.layout.servers > 1:
            raise InputError(
                "Each parameter server updates its own tensors, which would change what the "
                "global_clipnorm of the model's own optimizer does. Set layout.servers=1."
            )
        return (Worker if rank else Chief)(job, spec, replica, servers, rank).run()
    if uses_horovod(config.framework, config.layout.workers) and rank_info.launcher == "twinrun":
        horovodrun.join_rendezvous(job, rank)
    synchronous = cast(Strategy[Any, Any], strategy)
    group = synchronous.join(job, rank)
    if isinstance(group, ReplicaThreads):
        return group.run(lambda member: _in_group(job, synchronous, member, member.rank))
    return _in_group(job, synchronous, group, rank)


def _spec(job: Job, rank: int) -> ReplicaSpec:
    spec = ReplicaSpec(
        config=job.config,
        data=Dataset.open(job.data) if job.data else Dataset.empty(),
        on_gpu=bool(job.place(rank).gpus),
        keras_recipe=job.keras_recipe,
        guide=job.guide,
    )
    return spec.for_check() if job.checks else spec


def _in_group(job: Job, strategy: Strategy[Any, Any], group: Group, rank: int) -> object:
    if (group.rank, group.size) != (rank, job.config.layout.workers):
        raise RunError(
            f"Worker {rank} of {job.config.layout.workers} found itself rank {group.rank} "
            f"in a group of {group.size}. `twinrun doctor` tests the transports."
        )
    reply = _execute(job, strategy, group)
    group.gather(None)  # Under Horovod, the first to leave ends the others' collectives.
    group.leave()
    return reply


def _execute(job: Job, strategy: Strategy[Any, Any], group: Group) -> object:
    if job.task == "allreduce":
        return AllreduceReply(group.sum(group.rank + 1.0), group.transport)
    if job.task == "replay":
        job = _guided_by_reference(job, group.rank)
    spec = _spec(job, group.rank)
    if job.task in ("inputs", "signature"):
        return _module(job, "input_spec").read_signature(spec, with_targets=job.task == "signature")
    if job.task == "convert":
        return _module(job, "conversion").convert(spec, job.reference)
    if job.task == "port":
        return _module(job, "port.export").export(spec, job.reference)
    if job.task == "fit":
        return _module(job, "script.up_to_fit").read_fit(spec, job.reference)
    job.report("building the model", group.rank)
    replica = _build(job, strategy, spec, group)
    if job.task == "describe":
        if job.start_from:
            run_folder.save_tensors(job.start_from, replica.weights())
        return replica.info(with_spec=True)
    if job.task == "export":
        initialize(replace(job, checkpoint=None), replica, group, replica.weights())
        try:
            native = Checkpoint.open(job.checkpoint).state.native if job.checkpoint else {}
        except ValueError:  # The command warns of the tensors that are left unset.
            native = {}
        unset = replica.set_unnamed(native)
        replica.export(job.folder)
        return unset
    loop = _loop(job, spec, replica, group)
    if loop.steps:
        strategy.fit(replica, group, loop)
    return loop.finish()


def _guided_by_reference(job: Job, rank: int) -> Job:
    """A PyTorch candidate goes by a Keras reference's layers, optimizer and loss."""
    from twinrun.shared.parity.tracing.stream import TraceStream

    importlib.import_module("twinrun.shared.parity.tracing.replay")  # Rather than sit idle.
    start = TraceStream(job, rank).start()
    if (side_of(start.framework), side_of(job.config.framework)) != ("tf", "torch"):
        return job
    return replace(job, guide=start.info.description, keras_recipe=start.info.recipe)


def _module(job: Job, name: str) -> ModuleType:
    """A module of the job's side, which only a worker may import."""
    return importlib.import_module(f"{side_of(job.config.framework)}_impl.{name}")


def _build(job: Job, strategy: Strategy[Any, Any], spec: ReplicaSpec, group: Group) -> Any:
    """Builds the replica. Only if that fails does it ask whether default data is to blame."""
    try:
        return strategy.build(spec, group)
    except Exception as error:
        if not job.default_data or side_of(job.config.framework) != "tf":
            raise
        input_spec = _module(job, "input_spec")
        fits = input_spec.fits(spec)
        if fits is False:
            raise UnfitDataError("The default data does not fit the Keras model.") from error
        # After a Float64UnavailableError, the command tries float32.
        final = isinstance(error, InputError) and not isinstance(error, Float64UnavailableError)
        if fits is None and final:
            advice = f"No data was given, so that was MNIST. {input_spec.NO_INPUT_SPEC}"
            raise InputError(f"{error}\n{advice}") from error
        raise


def _loop(job: Job, spec: ReplicaSpec, replica: Replica, group: Group) -> StepLoop:
    if job.task in ("train", "time"):
        return (TimingLoop if job.task == "time" else TrainingLoop)(job, spec, replica, group)
    # These load SciPy, which would count towards a run's start-up time.
    from twinrun.shared.parity.tracing.recording import Recording
    from twinrun.shared.parity.tracing.replay import Replay

    if job.task == "replay":
        return Replay(job, spec, replica, group)
    native = replica.weights()
    initialize(job, replica, group, native)
    return Recording(job, spec, replica, group, native)
