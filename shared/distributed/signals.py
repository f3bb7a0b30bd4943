"""SIGINT and SIGTERM, which ask a job to save a checkpoint and stop."""

import signal
from collections.abc import Callable
from contextlib import ExitStack

from twinrun.shared.distributed.job import Job


def handle_stop_signals(handler: Callable[[int, object], None]) -> ExitStack:
    """Installs `handler` at once. As a context manager, the result restores the previous ones."""
    restore = ExitStack()
    for number in (signal.SIGINT, signal.SIGTERM):
        restore.callback(signal.signal, number, signal.signal(number, handler))
    return restore


class Signals:
    """Records that a worker got a stop signal. Its training loop tells the other workers."""

    def __init__(self, job: Job, rank: int) -> None:
        self._job = job
        self._rank = rank
        self.received = False

    def listen(self) -> None:
        """Installs the handler, and tells the agent that this worker can now stop cleanly."""
        if self._job.is_process(self._rank):
            handle_stop_signals(self._on_signal)
            self._job.marker("training", self._rank).touch()

    def _on_signal(self, *_: object) -> None:
        self.received = True
