"""Ends a worker that has stalled. Python's own watchdog needs no GIL, and logs every stack."""

import faulthandler
import time

MARK = "Timeout ("
"""How its entry in the log begins."""
_SET_UP_SECONDS = 600
"""Importing, building and compiling get this on top of the timeout."""
_STDERR = 2


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._fed_at: float | None = None

    def feed(self) -> None:
        """What follows must end within the timeout."""
        now = time.monotonic()
        if self._fed_at is None or now - self._fed_at > 1:  # Arming it starts a thread.
            faulthandler.dump_traceback_later(self._seconds + 1, exit=True, file=_STDERR)
            self._fed_at = now

    def allow_set_up(self) -> None:
        faulthandler.dump_traceback_later(self._seconds + _SET_UP_SECONDS, exit=True, file=_STDERR)
        self._fed_at = None

    def rest(self) -> None:
        """What follows may take any time: a checkpoint, or waiting for another's evaluation."""
        faulthandler.cancel_dump_traceback_later()
        self._fed_at = None
