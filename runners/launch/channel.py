"""Calling an agent in another process: a line of JSON each way."""

import json
import os
import select
import time
from typing import Any

from runners.launch.agent import Agent
from twinrun.shared import errors
from twinrun.shared.distributed.job import Job

_MARK = b"twinrun: "
"""A remote shell may print what it likes before the agent starts."""
_CALLS = ("info", "vet", "reserve", "start", "work_here", "poll", "ask_to_stop", "stop")


class ChannelError(Exception):
    """The other end is gone, or silent."""


class Channel:
    def __init__(self, reads: int, writes: int) -> None:
        self._reads, self._writes, self._unread = reads, writes, b""

    def send(self, message: Any) -> None:
        left = b"\n" + _MARK + json.dumps(message).encode() + b"\n"
        try:
            while left:
                left = left[os.write(self._writes, left) :]
        except OSError:
            raise ChannelError("has closed its connection") from None

    def receive(self, seconds: float | None) -> Any:
        deadline = None if seconds is None else time.monotonic() + seconds
        while True:
            while b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                if line.startswith(_MARK):
                    return json.loads(line.removeprefix(_MARK))
            left = None if deadline is None else max(0, deadline - time.monotonic())
            waiting = select.poll()
            waiting.register(self._reads, select.POLLIN)
            if not waiting.poll(None if left is None else 1000 * left):
                raise ChannelError(f"has been silent for {seconds:g} s (layout.timeout_seconds)")
            try:
                more = os.read(self._reads, 2**16)
            except OSError:
                more = b""
            if not more:
                raise ChannelError("has closed its connection")
            self._unread += more


def patience(job: Job) -> float:
    """How long either end waits for the other, where a step's timeout would be too short."""
    return job.config.layout.timeout_seconds + 30


def serve(channel: Channel, agent: Agent) -> Any:
    """Answers calls until it is dismissed. Gives the parting message."""
    try:
        while True:
            # While a job runs, the command's polling is its heartbeat.
            name, arguments = channel.receive(patience(agent.job) if agent.job else None)
            if name not in _CALLS:
                return arguments
            try:
                channel.send({"value": getattr(agent, name)(*arguments)})
            except errors.TwinrunError as error:
                channel.send({"error": type(error).__name__, "value": str(error)})
            except OSError as error:
                channel.send({"error": errors.RunError.__name__, "value": str(error)})
    finally:
        agent.close()
