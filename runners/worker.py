"""One rank's process: loads the job's strategy and runs its task. Only it loads a framework."""

import errno
import gc
import importlib
import os
import platform
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

from runners.launch import allocator, horovodrun
from twinrun.shared.config.schema import is_asynchronous, uses_horovod
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Failure, Job, Outcome
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.distributed.replica_threads import ReplicaThreads
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import InputError, RunError, TwinrunError, WorkerLostError
from twinrun.shared.files import cache_folder
from twinrun.shared.model.factories import raised_in_users_code, users_traceback
from twinrun.shared.parity.tracing.recording import Recording
from twinrun.shared.parity.tracing.replay import Replay
from twinrun.shared.records import to_json
from twinrun.shared.train import run_folder
from twinrun.shared.train.asynchronous import Chief, Worker
from twinrun.shared.train.checkpoints import Checkpoint
from twinrun.shared.train.initial_state import initialize
from twinrun.shared.train.loop import TimingLoop, TrainingLoop
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.results import AllreduceReply
from twinrun.shared.train.step import StepLoop
from twinrun.shared.train.strategy import AsyncStrategy, Strategy

AnyStrategy = Strategy[Any, Any] | AsyncStrategy
_STRATEGIES = {
    "tf": "tf_impl.strategies.horovod",
    "tf_mirrored": "tf_impl.strategies.mirrored",
    "tf_ps": "tf_impl.strategies.parameter_server",
    "torch": "torch_impl.strategies.horovod",
    "torch_ddp": "torch_impl.strategies.ddp",
    "lightning": "torch_impl.strategies.lightning",
    "torch_ps": "torch_impl.strategies.parameter_server",
}
_LOOPS = {"train": TrainingLoop, "time": TimingLoop, "replay": Replay}


def work(scratch: Path, rank_info: RankInfo) -> Outcome:
    """Runs this rank of the job in `scratch`, and saves its reply or its error there."""
    job = Job.open(scratch)
    rank = rank_info.rank
    job.marker("pid", rank).write_text(str(os.getpid()))
    watchdog = Watchdog(job.config.layout.timeout_seconds)
    with _redirect_output(job.log(rank)):
        try:
            watchdog.allow_set_up()
            if cores := job.place(rank).cores:
                os.sched_setaffinity(0, cores)
            reply = _run_task(job, rank_info, load_strategy(job, rank), watchdog)
            outcome = Outcome(rank, to_json(reply))
        except Exception as error:
            outcome = Outcome(rank, failure=Failure.of(_user_error(error, job, rank)))
            with suppress(OSError):  # The disk may be full.
                traceback.print_exc()
        watchdog.rest()
    outcome.save(scratch)
    return outcome


def _set_environment(job: Job, rank: int) -> None:
    place = job.place(rank)
    os.environ.update(
        dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(place.threads)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), place.interface),
        NCCL_SOCKET_IFNAME=f"={place.interface}",
        CUDA_VISIBLE_DEVICES=",".join(place.gpus),
        KERAS_BACKEND="tensorflow",
        HOROVOD_GLOO_TIMEOUT_SECONDS=str(10**6),  # Our watchdog detects stalls instead.
        HOROVOD_STALL_CHECK_DISABLE="1",
    )
    os.environ.pop("HOROVOD_TIMELINE", None)  # The command copies twinrun's timeline there.
    if job.config.timeline:
        os.environ["HOROVOD_TIMELINE"] = "DYNAMIC"
    # In ms. Horovod's polling shares the worker's core.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.2" if place.gpus else "5")
    if job.config.compile:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder("inductor")))
    if not place.gpus:
        allocator.retain_freed_memory()
        # TensorFlow turns oneDNN on only for CPUs with VNNI or AMX, but it wins with AVX2 too.
        if platform.machine() == "x86_64":
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def load_strategy(job: Job, rank: int) -> AnyStrategy:
    """Imports the job's strategy module, and with it the framework."""
    _set_environment(job, rank)  # The frameworks read some of it as they load.
    # The import makes a million long-lived objects, which each full collection would visit.
    gc.disable()
    try:
        return cast(AnyStrategy, importlib.import_module(_STRATEGIES[job.config.framework]))
    finally:
        gc.freeze()
        gc.enable()


def _run_task(job: Job, rank_info: RankInfo, strategy: AnyStrategy, watchdog: Watchdog) -> object:
    """Returns this rank's reply to the command."""
    config = job.config
    rank = rank_info.rank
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
    assert job.data
    checking = job.task in ("record", "replay")
    return ReplicaSpec(
        config=job.config,
        data=Dataset.open(job.data),
        on_gpu=bool(job.place(rank).gpus),
        disable_fused_dropout=checking,
        defer_gradient_hooks=checking,
        keras_recipe=job.keras_recipe,
    )


def _in_group(job: Job, strategy: Strategy[Any, Any], group: Group, rank: int) -> object:
    if (group.rank, group.size) != (rank, job.config.layout.workers):
        raise RunError(
            f"Worker {rank} of {job.config.layout.workers} found itself rank {group.rank} "
            f"in a group of {group.size}. `twinrun doctor` tests the transports."
        )
    reply = _reply(job, strategy, group)
    group.gather(None)  # Under Horovod, the first to leave ends the others' collectives.
    group.leave()
    return reply


def _reply(job: Job, strategy: Strategy[Any, Any], group: Group) -> object:
    if job.task == "allreduce":
        return AllreduceReply(group.sum(group.rank + 1.0), group.transport)
    spec = _spec(job, group.rank)
    replica = strategy.build(spec, group)
    if job.task == "describe":
        if job.start_from:
            run_folder.save_tensors(job.start_from, replica.weights())
        return replica.info(with_spec=True)
    if job.task == "export":
        initialize(replace(job, checkpoint=None), spec, replica, group, replica.weights())
        try:
            native = Checkpoint.open(job.checkpoint).state.own if job.checkpoint else {}
        except ValueError:  # The command warns of the tensors that are left unset.
            native = {}
        unset = replica.set_unnamed(native)
        replica.export(job.folder)
        return unset
    loop: StepLoop
    if job.task == "record":
        native = replica.weights()
        initialize(job, spec, replica, group, native)
        loop = Recording(job, spec, replica, group, native)
    else:
        loop = _LOOPS[job.task](job, spec, replica, group)
    if loop.steps:
        strategy.fit(replica, group, loop)
    return loop.finish()


def _user_error(error: Exception, job: Job, rank: int) -> TwinrunError:
    if isinstance(error, TwinrunError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(f"Cannot write {job.folder}: {error.strerror}. Make room on that disk.")
    if raised_in_users_code(error):
        detail = f"in your code:\n{users_traceback(error)}"
    else:
        detail = f"with {type(error).__name__}: {str(error).strip()[:2000]}"
    kind = InputError if job.task == "describe" else WorkerLostError
    return kind(f"{job.who(rank)}, failed {detail}\nIts log is logs/{job.log(rank).name}.")


@contextmanager
def _redirect_output(log: Path) -> Iterator[None]:
    """Sends stdout and stderr to `log` by file descriptor, which catches C++ output too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    saved = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with log.open("a") as file:
        try:
            for stream in saved:
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
            yield
        finally:
            for stream, original in saved.items():
                with suppress(OSError):
                    stream.flush()
                os.dup2(original, stream.fileno())
                os.close(original)


def main(scratch: Path, rank_info: RankInfo) -> NoReturn:
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)  # Removed with the job.
    failed = work(scratch, rank_info).failure
    # A framework's own teardown is slow, and can hang after a failure.
    os._exit(1 if failed else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), RankInfo.from_environment())
