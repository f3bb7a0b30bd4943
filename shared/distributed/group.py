"""The process group of a job's workers, and the collectives that the shared code uses."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from twinrun.shared.distributed.job import Job
from twinrun.shared.model.description import Tensors


class Group(Protocol):
    """A job's process group, with the rank and size that its transport reports."""

    rank: int
    size: int
    transport: str

    def gather(self, value: Any) -> list[Any]:
        """Allgather: returns every worker's value, by rank."""

    def sum(self, value: float) -> float:
        """Sums `value` over the workers, with the allreduce that carries the gradients."""

    def leave(self) -> None: ...


class SingleWorker:
    """The group of a single worker."""

    rank = 0
    size = 1
    transport = "none"

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def sum(self, value: float) -> float:
        return value

    def leave(self) -> None:
        pass


class HorovodGroup:
    """The base of both frameworks' Horovod groups. `hvd` is `horovod.torch` or the like."""

    def __init__(self, hvd: Any, job: Job) -> None:
        hvd.init()
        self.hvd = hvd
        self.rank: int = hvd.rank()
        self.size: int = hvd.size()
        self.through_host = job.gpus_shared
        """Whether to reduce in host memory, since NCCL refuses two ranks on one GPU."""
        cpu_backend = "mpi" if hvd.mpi_enabled() else "gloo"
        self.transport = f"horovod-{'nccl' if job.on_gpu and not job.gpus_shared else cpu_backend}"

    def gather(self, value: Any) -> list[Any]:
        # The default name is the value's type, so ranks whose types differ would wait for ever.
        return list(self.hvd.allgather_object(value, name="gather"))

    @contextmanager
    def timeline(self, trace: Path) -> Iterator[None]:
        self.hvd.start_timeline(str(trace))
        yield
        self.hvd.stop_timeline()

    def leave(self) -> None:
        self.hvd.shutdown()


def equal_on_all_workers(weights: Tensors, group: Group) -> bool:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(np.ascontiguousarray(weights[name]).data)
    return len(set(group.gather(digest.hexdigest()))) == 1
