"""The connection between the launcher and a remote agent: one line of JSON a message."""

import json
import os
import select
import time
from dataclasses import dataclass
from typing import Any, TypeVar

from twinrun.shared.distributed.job import Failure
from twinrun.shared.records import from_json, to_json

T = TypeVar("T")
_PREFIX = b"twinrun: "
"""Tells a message from whatever a remote login shell prints."""


@dataclass(frozen=True)
class Request:
    """A call of one of `Agent`'s methods."""

    method: str
    arguments: list[Any]


@dataclass(frozen=True)
class Response:
    """A call's return value, or the error that it raised."""

    value: Any = None
    failure: Failure | None = None


class ChannelError(Exception):
    """The other end has closed the connection or timed out."""


class Channel:
    """Sends and receives records over a pair of file descriptors."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._buffer = b""
        self._poller = select.poll()
        self._poller.register(read_fd, select.POLLIN)

    def send(self, message: object) -> None:
        unsent = b"\n" + _PREFIX + json.dumps(to_json(message)).encode() + b"\n"
        try:
            while unsent:
                unsent = unsent[os.write(self._write_fd, unsent) :]
        except OSError:
            raise ChannelError("has closed its connection") from None

    def receive(self, kind: type[T], timeout: float | None) -> T:
        start = time.monotonic()
        while True:
            while b"\n" in self._buffer:
                line, _, self._buffer = self._buffer.partition(b"\n")
                if line.startswith(_PREFIX):
                    return from_json(kind, json.loads(line.removeprefix(_PREFIX)))
            wait_ms = timeout and 1000 * max(0, start + timeout - time.monotonic())
            if not self._poller.poll(wait_ms):
                raise ChannelError(f"has been silent for {timeout:g} s (layout.timeout_seconds)")
            try:
                chunk = os.read(self._read_fd, 2**16)
            except OSError:
                chunk = b""
            if not chunk:
                raise ChannelError("has closed its connection")
            self._buffer += chunk
