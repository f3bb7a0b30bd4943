"""A process group made of threads, so that MirroredStrategy's replicas can run a worker's code."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class ReplicaThreads:
    """One thread for each replica. Only one runs at a time, and it yields only in `gather`."""

    def __init__(self, size: int, transport: str, devices: Any) -> None:
        self.size = size
        self.transport = transport
        self.devices = devices
        """The strategy's devices, which all replicas share. Their `sum` is the allreduce."""
        self._running = threading.Lock()
        self._values: list[Any] = [None] * size
        self._gathered: list[Any] = []
        self._barrier = threading.Barrier(size, self._publish)

    def run(self, work: Callable[["ThreadGroup"], T]) -> T:
        """Runs `work` on every replica. Rank 0 uses the calling thread, and gives the result."""
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def run_replica(rank: int) -> None:
            with self._running:
                try:
                    results[rank] = work(ThreadGroup(self, rank))
                except BaseException as error:
                    errors.append(error)
                    self._barrier.abort()

        with ThreadPoolExecutor(self.size) as pool:
            pool.map(run_replica, range(1, self.size))
            run_replica(0)
        if errors:
            raise errors[0]
        return results[0]

    def gather(self, rank: int, value: Any) -> list[Any]:
        self._values[rank] = value
        self._running.release()
        try:
            self._barrier.wait()
            return self._gathered
        finally:
            self._running.acquire()

    def _publish(self) -> None:
        self._gathered = list(self._values)


class ThreadGroup:
    """A replica's view of its group."""

    def __init__(self, threads: ReplicaThreads, rank: int) -> None:
        self._threads = threads
        self.rank = rank
        self.size = threads.size
        self.transport = threads.transport
        self.devices = threads.devices

    def gather(self, value: Any) -> list[Any]:
        return self._threads.gather(self.rank, value)

    def once(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 only, and returns its result on every rank."""
        result: T = self.gather(work() if self.rank == 0 else None)[0]
        return result

    def sum(self, value: float) -> float:
        values = self.gather(value)
        return self.once(lambda: float(self.devices.sum(values)))

    def leave(self) -> None:
        pass
