"""One rank of a job: the only process in which a framework is loaded."""

import dataclasses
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
from pathlib import Path
from typing import Any, NoReturn

from runners.launch import allocator, horovodrun
from twinrun.shared.config.schema import is_asynchronous, uses_horovod
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.distributed.group import Group
from twinrun.shared.distributed.job import Job, Outcome
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.distributed.replica_threads import ReplicaThreads
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import InputError, RunError, TwinrunError, WorkerLostError
from twinrun.shared.files import cache_folder
from twinrun.shared.model.factories import raised_in_users_code, users_traceback
from twinrun.shared.model.recipe import Recipe
from twinrun.shared.parity.recording import Recording
from twinrun.shared.parity.replay import Replay
from twinrun.shared.records import from_json, to_json
from twinrun.shared.train import run_folder
from twinrun.shared.train.asynchronous import Chief, Worker
from twinrun.shared.train.checkpoints import Checkpoint
from twinrun.shared.train.loop import Timing, Training
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.results import AllreduceReply
from twinrun.shared.train.start import start
from twinrun.shared.train.step import StepLoop
from twinrun.shared.train.strategy import Replica

_STRATEGIES = {
    "tf": "tf_impl.strategies.horovod",
    "tf_mirrored": "tf_impl.strategies.mirrored",
    "tf_ps": "tf_impl.strategies.parameter_server",
    "torch": "torch_impl.strategies.horovod",
    "torch_ddp": "torch_impl.strategies.ddp",
    "lightning": "torch_impl.strategies.lightning",
    "torch_ps": "torch_impl.strategies.parameter_server",
}


def work(scratch: Path, rank_info: RankInfo) -> Outcome:
    job, rank = Job.open(scratch), rank_info.rank
    job.marker("pid", rank).write_text(str(os.getpid()))
    watchdog = Watchdog(job.config.layout.timeout_seconds)
    with _output_to(job.log(rank)):
        try:
            watchdog.allow_set_up()
            if cores := job.place(rank).cores:
                os.sched_setaffinity(0, cores)
            outcome = Outcome(
                rank, to_json(_do(job, rank_info, load_strategy(job, rank), watchdog))
            )
        except Exception as error:
            outcome = Outcome.failure(rank, _explained(error, job, rank))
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
        HOROVOD_GLOO_TIMEOUT_SECONDS=str(10**6),  # Our watchdog knows a wait from a stall.
        HOROVOD_STALL_CHECK_DISABLE="1",
    )
    os.environ.pop("HOROVOD_TIMELINE", None)  # The command copies our own timeline there.
    if job.config.timeline:
        os.environ["HOROVOD_TIMELINE"] = "DYNAMIC"
    # In ms. Horovod's polling shares the worker's core.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.2" if place.gpus else "5")
    if job.config.compile:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder("inductor")))
    if not place.gpus:
        allocator.keep_pages()
        # TensorFlow turns oneDNN on only for CPUs with VNNI or AMX, but it wins with AVX2 too.
        if platform.machine() == "x86_64":
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def load_strategy(job: Job, rank: int) -> Any:
    _set_environment(job, rank)  # The frameworks read some of it as they load.
    # A framework is a million objects that stay, and each full collection would visit them all.
    gc.disable()
    try:
        return importlib.import_module(_STRATEGIES[job.config.framework])
    finally:
        gc.freeze()
        gc.enable()


def _do(job: Job, rank_info: RankInfo, strategy: Any, watchdog: Watchdog) -> object:
    config, rank = job.config, rank_info.rank
    if is_asynchronous(config.framework):
        if rank >= config.layout.workers:
            watchdog.rest()
            # Slurm signals every process, and the chief needs the servers for its checkpoint.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            strategy.serve(job, rank, _spec(job, rank))
            return None
        spec = _spec(job, rank)
        replica, servers = strategy.connect(job, rank, spec)
        settings = replica.observer.optimizer_settings().values()
        if config.layout.servers > 1 and any(
            each.options.get("global_clipnorm") for each in settings
        ):
            raise InputError(
                "Each parameter server updates its own tensors, which would change what the "
                "global_clipnorm of the model's own optimizer does. Set layout.servers=1."
            )
        return (Worker if rank else Chief)(job, spec, replica, servers, rank).run()
    if uses_horovod(config.framework, config.layout.workers) and rank_info.launcher == "twinrun":
        horovodrun.meet(job, rank)
    group = strategy.join(job, rank)
    if isinstance(group, ReplicaThreads):
        return group.run(lambda member: _in_group(job, strategy, member, member.rank))
    return _in_group(job, strategy, group, rank)


def _spec(job: Job, rank: int) -> ReplicaSpec:
    assert job.data
    checking = job.task in ("record", "replay")
    recipe = from_json(Recipe, job.keras_recipe) if job.keras_recipe else None
    return ReplicaSpec(
        config=job.config,
        data=Dataset.open(job.data),
        on_gpu=bool(job.place(rank).gpus),
        disable_fused_dropout=checking,
        defer_gradient_hooks=checking,
        keras_recipe=recipe,
    )


def _in_group(job: Job, strategy: Any, group: Group, rank: int) -> object:
    value: object
    if (group.rank, group.size) != (rank, job.config.layout.workers):
        raise RunError(
            f"Worker {rank} of {job.config.layout.workers} found itself rank {group.rank} "
            f"in a group of {group.size}. `twinrun doctor` tests the transports."
        )
    if job.task == "allreduce":
        value = AllreduceReply(group.sum(rank + 1.0), group.transport)
    else:
        spec = _spec(job, rank)
        replica = strategy.build(spec, group)
        if job.task == "describe":
            value = _describe(job, replica)
        elif job.task == "export":
            value = _export(job, spec, replica, group)
        else:
            loop = _loop(job, spec, replica, group)
            if loop.steps:
                strategy.fit(replica, group, loop)
            value = loop.finish()
    group.gather(None)  # Under Horovod, the first to leave ends the others' collectives.
    group.leave()
    return value


def _describe(job: Job, replica: Replica) -> dict[str, Any]:
    if job.start_from:
        run_folder.save_tensors(job.start_from, replica.weights())
    return dataclasses.asdict(replica.info(with_spec=True))


def _export(job: Job, spec: ReplicaSpec, replica: Replica, group: Group) -> list[str]:
    start(dataclasses.replace(job, checkpoint=None), spec, replica, group)
    unset = replica.set_unnamed(Checkpoint.open(job.checkpoint).state.own if job.checkpoint else {})
    replica.export(job.folder)
    return unset


def _loop(job: Job, spec: ReplicaSpec, replica: Replica, group: Group) -> StepLoop:
    if job.task == "replay":
        return Replay(job, spec, replica, group)
    own = replica.weights() if job.task == "record" else {}
    begun = start(job, spec, replica, group)
    if job.task == "record":
        return Recording(job, spec, replica, group, own)
    return (Timing if job.task == "time" else Training)(job, spec, replica, group, begun)


def _explained(error: Exception, job: Job, rank: int) -> TwinrunError:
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
def _output_to(log: Path) -> Iterator[None]:
    """By file descriptor, since most of a framework's chatter comes from C++."""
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
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)  # So that it is swept with the job.
    failed = work(scratch, rank_info).error
    # A framework's own teardown is slow, and can hang after a failure.
    os._exit(1 if failed else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), RankInfo.from_environment())
