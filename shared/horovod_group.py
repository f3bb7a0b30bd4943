"""What Horovod's two bindings have in common. Each side hands in its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shared.job import Job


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
