"""A worker's side of a request to stop."""

import signal

from twinrun.shared.distributed.job import Job


class Signals:
    """Notes the request, which the loop then passes on to the other workers."""

    def __init__(self, job: Job, rank: int) -> None:
        self._job, self._rank = job, rank
        self.received = False

    def listen(self) -> None:
        if self._job.is_process(self._rank):
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note)
            self._job.marker("training", self._rank).touch()

    def _note(self, *_: object) -> None:
        self.received = True
