"""The process of one rank: its environment, log and errors. Only it loads a framework."""

import errno
import gc
import importlib
import os
import platform
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, cast

from runners.launch import allocator
from runners.tasks import AnyStrategy, run_task
from twinrun.shared.config.schema import side_of
from twinrun.shared.distributed.job import Failure, Job, Outcome
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.distributed.watchdog import Watchdog
from twinrun.shared.errors import (
    Float64UnavailableError,
    InputError,
    RunError,
    TwinrunError,
    WorkerLostError,
)
from twinrun.shared.files import cache_folder
from twinrun.shared.model.factories import raised_in_users_code, users_traceback
from twinrun.shared.records import to_json

_STRATEGIES = {
    "tf": "tf_impl.strategies.horovod",
    "tf_mirrored": "tf_impl.strategies.mirrored",
    "tf_ps": "tf_impl.strategies.parameter_server",
    "torch": "torch_impl.strategies.horovod",
    "torch_ddp": "torch_impl.strategies.ddp",
    "lightning": "torch_impl.strategies.lightning",
    "torch_ps": "torch_impl.strategies.parameter_server",
}
_NO_FLOAT64_KERNEL = re.compile(r"No OpKernel was registered to support Op '(\w+)'.*T=DT_DOUBLE")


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
            job.report("importing", rank)
            reply = run_task(job, rank_info, load_strategy(job, rank), watchdog)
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
    if job.checks:
        # An idle thread would spin on the core that the other side needs.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # Else TensorFlow keeps a pool of its own, from which NumPy gets nothing back.
        os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
    if job.config.compile:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder("inductor")))
    if not place.gpus:
        allocator.retain_freed_memory(release_large=job.checks)
        # TensorFlow turns oneDNN on only for CPUs with VNNI or AMX, but it wins with AVX2 too.
        if platform.machine() == "x86_64":
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def load_strategy(job: Job, rank: int) -> AnyStrategy:
    """Imports the job's strategy module, and with it the framework."""
    _set_environment(job, rank)  # The frameworks read some of it as they load.
    # The import makes a million long-lived objects, which each full collection would visit.
    gc.disable()
    try:
        if side_of(job.config.framework) == "tf":
            major = int(job.config.model.keras or 3)
            importlib.import_module("tf_impl.keras_version").activate(major)
        return cast(AnyStrategy, importlib.import_module(_STRATEGIES[job.config.framework]))
    finally:
        gc.freeze()
        gc.enable()


def _user_error(error: Exception, job: Job, rank: int) -> TwinrunError:
    if isinstance(error, TwinrunError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(f"Cannot write {job.folder}: {error.strerror}. Make room on that disk.")
    if job.config.precision == "float64" and (op := _NO_FLOAT64_KERNEL.search(str(error))):
        return Float64UnavailableError(f"TensorFlow has no float64 kernel for {op[1]}.")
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
