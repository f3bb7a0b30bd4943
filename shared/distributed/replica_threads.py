"""Mirrored replicas live in one process. Each gets a thread, so that it can run a worker's code."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class ReplicaThreads:
    """Only one thread runs at a time, and it gives way only while it waits in `gather`."""

    def __init__(self, size: int, transport: str, common: Any) -> None:
        self.size, self.transport, self.common = size, transport, common
        self._turn = threading.Lock()
        self._values: list[Any] = [None] * size
        self._gathered: list[Any] = []
        self._barrier = threading.Barrier(size, self._hand_out)

    def run(self, work: Callable[["ThreadGroup"], T]) -> T:
        """Gives what rank 0's work gives. That runs in the calling thread, which gets signals."""
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def take_part(rank: int) -> None:
            with self._turn:
                try:
                    results[rank] = work(ThreadGroup(self, rank))
                except BaseException as error:
                    errors.append(error)
                    self._barrier.abort()

        others = [threading.Thread(target=take_part, args=[r]) for r in range(1, self.size)]
        for thread in others:
            thread.start()
        take_part(0)
        for thread in others:
            thread.join()
        if errors:
            raise errors[0]
        return results[0]

    def gather(self, rank: int, value: Any) -> list[Any]:
        self._values[rank] = value
        self._turn.release()
        try:
            self._barrier.wait()
            return self._gathered
        finally:
            self._turn.acquire()

    def _hand_out(self) -> None:
        self._gathered = list(self._values)


class ThreadGroup:
    """A replica's view of its group."""

    def __init__(self, turns: ReplicaThreads, rank: int) -> None:
        self._turns, self.common = turns, turns.common
        self.rank, self.size, self.transport = rank, turns.size, turns.transport

    def gather(self, value: Any) -> list[Any]:
        return self._turns.gather(self.rank, value)

    def once(self, work: Callable[[], T]) -> T:
        """Rank 0 does it, for all."""
        result: T = self.gather(work() if self.rank == 0 else None)[0]
        return result

    def sum(self, value: float) -> float:
        values = self.gather(value)
        return self.once(lambda: float(self.common.sum(values)))

    def leave(self) -> None:
        pass
