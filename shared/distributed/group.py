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
    """The workers of a job, as the transport itself counts them."""

    rank: int
    size: int
    transport: str

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank, on every worker."""

    def sum(self, value: float) -> float:
        """By the allreduce that carries gradients."""

    def leave(self) -> None: ...


class SingleWorker:
    """The group of a single worker."""

    rank, size, transport = 0, 1, "none"

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def sum(self, value: float) -> float:
        return value

    def leave(self) -> None:
        pass


class HorovodGroup:
    def __init__(self, hvd: Any, job: Job) -> None:
        hvd.init()
        self.hvd = hvd
        self.rank: int = hvd.rank()
        self.size: int = hvd.size()
        self.through_host = job.gpus_shared
        """NCCL refuses two ranks on one card."""
        on_host = "mpi" if hvd.mpi_enabled() else "gloo"
        self.transport = f"horovod-{'nccl' if job.on_gpu and not job.gpus_shared else on_host}"

    def gather(self, value: Any) -> list[Any]:
        # Unnamed, it is named for the value's type, and ranks whose types differ wait for ever.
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
