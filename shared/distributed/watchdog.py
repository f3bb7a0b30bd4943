"""Ends a worker that has stalled. faulthandler needs no GIL for that, and logs every stack."""

import faulthandler
import time

LOG_PREFIX = b"Timeout ("
"""How faulthandler's report of a timeout begins."""
_SET_UP_SECONDS = 600
"""Importing, building and compiling get this on top of the timeout."""
_STDERR = 2


class Watchdog:
    """Exits the process with status 1 unless it is fed within the timeout."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._fed_at: float | None = None

    def feed(self) -> None:
        """Restarts the countdown."""
        now = time.monotonic()
        if self._fed_at is None or now - self._fed_at > 1:  # Arming it starts a thread.
            faulthandler.dump_traceback_later(self._seconds + 1, exit=True, file=_STDERR)
            self._fed_at = now

    def allow_set_up(self) -> None:
        faulthandler.dump_traceback_later(self._seconds + _SET_UP_SECONDS, exit=True, file=_STDERR)
        self._fed_at = None

    def rest(self) -> None:
        """Stops the countdown until the next `feed`, as for a checkpoint of any length."""
        faulthandler.cancel_dump_traceback_later()
        self._fed_at = None
