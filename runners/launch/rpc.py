"""How the launcher calls an agent. One in another process gets a line of JSON for each call."""

import json
import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar, TypeVarTuple, cast, get_type_hints

from annotated_types import Predicate

from runners.launch.agent import Agent
from twinrun.shared.distributed.job import Failure
from twinrun.shared.distributed.signals import handle_stop_signals
from twinrun.shared.errors import TwinrunError, WorkerLostError
from twinrun.shared.records import from_json, to_json

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_PREFIX = b"twinrun: "
"""Tells a message from whatever a remote login shell prints."""


@dataclass(frozen=True)
class Request:
    """A call of a public method of `Agent`, whose annotations give the arguments' types."""

    method: Annotated[str, Predicate(lambda name: name in vars(Agent) and name[0] != "_")]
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
        self._read_fd = read_fd
        self._write_fd = write_fd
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


@dataclass(eq=False)
class AgentClient:
    """The launcher's handle on an agent: the one behind `channel`, or else one in this process."""

    name: str | None = None
    slots: int = 1
    channel: Channel | None = None
    addresses: Sequence[str] = ()
    """The IP addresses of the channel: the launcher's end, then the agent's."""
    resources: ExitStack = field(default_factory=ExitStack)
    """What keeps the channel open: a socket, or an SSH process."""
    local_agent: Agent = field(default_factory=Agent)
    broken: bool = False
    _unread_responses: int = 0

    def call(
        self,
        method: Callable[[Agent, *Ts], T],
        *args: *Ts,
        timeout: float | None = None,
        wait: bool = True,
    ) -> T:
        """Without `wait`, a remote call returns None at once. Raises if the agent is lost."""
        if not self.channel:
            return cast(T, getattr(self.local_agent, method.__name__)(*args))
        response = Response()
        try:
            if self.broken:
                raise ChannelError("was lost earlier")
            self.channel.send(Request(method.__name__, list(args)))
            self._unread_responses += 1
            while wait and self._unread_responses:  # A signal may have cut an earlier call short.
                response = self.channel.receive(Response, timeout)
                self._unread_responses -= 1
        except ChannelError as error:
            self.broken = True
            raise WorkerLostError(f"Host {self.name} {error}.") from None
        if response.failure:
            raise response.failure.error(f"Host {self.name}: ")
        return cast(T, from_json(get_type_hints(method)["return"], response.value))

    def close(self, last_message: object = None) -> None:
        with closing(self.local_agent), self.resources, suppress(ChannelError):
            if self.channel:
                self.channel.send(Request("close", [last_message]))


def serve(channel: Channel) -> object:
    """Runs an agent until the launcher closes it. Returns the launcher's last message."""
    with closing(Agent()) as agent:
        handle_stop_signals(lambda *_: agent.request_stop())  # mpirun or srun may signal any rank.
        while True:
            # While a job runs, the launcher's polling is its heartbeat.
            request = channel.receive(Request, agent.job.rpc_timeout if agent.job else None)
            if request.method == "close":
                return request.arguments[0]
            method = getattr(agent, request.method)
            *parameter_types, _ = get_type_hints(method).values()
            try:
                response = Response(method(*map(from_json, parameter_types, request.arguments)))
            except (TwinrunError, OSError) as error:
                response = Response(failure=Failure.of(error))
            channel.send(response)
