"""How the launcher calls an agent: in its own process, over SSH, or in another rank's process."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar, TypeVarTuple, cast, get_type_hints

from runners.launch.agent import Agent
from runners.launch.channel import Channel, ChannelError, Request, Response
from twinrun.shared import errors
from twinrun.shared.config.schema import LayoutConfig
from twinrun.shared.records import from_json

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_SSH_FAILED = 255
_COMMAND_NOT_FOUND = (126, 127)
_FORWARDED_VARIABLES = ("TWINRUN_", "HOROVOD_", "NCCL_", "OMP_NUM_THREADS")


class AgentClient:
    """Calls the agent in the launcher's own process."""

    def __init__(self, slots: int = 1, name: str | None = None) -> None:
        self.slots = slots
        self.name = name
        self.broken = False
        self.addresses: list[str] = []
        """The IP addresses of the connection, if any: the launcher's end, then the agent's."""
        self.agent = Agent()

    def call(
        self, method: Callable[[Agent, *Ts], T], *args: *Ts, timeout: float | None = None
    ) -> T:
        return cast(T, getattr(self.agent, method.__name__)(*args))

    def close(self, last_message: object = None) -> None:
        self.agent.close()


class RemoteAgentClient(AgentClient):
    """Calls an agent in another process. A closed or silent channel raises `WorkerLostError`."""

    def __init__(self, channel: Channel, resources: ExitStack, addresses: list[str]) -> None:
        super().__init__()
        self.addresses = addresses
        self._channel = channel
        self._resources = resources
        self._pending = 0

    def call(
        self, method: Callable[[Agent, *Ts], T], *args: *Ts, timeout: float | None = None
    ) -> T:
        self.send(method, *args)
        try:
            while self._pending:  # The responses to earlier calls may still be unread.
                response = self._channel.receive(Response, timeout)
                self._pending -= 1
        except ChannelError as error:
            raise self._lost(error) from None
        if response.failure:
            raise response.failure.error(f"Host {self.name}: ")
        return cast(T, from_json(get_type_hints(method)["return"], response.value))

    def send(self, method: Callable[[Agent, *Ts], object], *args: *Ts) -> None:
        """Calls `method` without waiting for its response."""
        try:
            if self.broken:
                raise ChannelError("was lost earlier")
            self._channel.send(Request(method.__name__, list(args)))
        except ChannelError as error:
            raise self._lost(error) from None
        self._pending += 1

    def close(self, last_message: object = None) -> None:
        with self._resources, suppress(ChannelError):
            self._channel.send(Request("shutdown", [last_message]))

    def _lost(self, error: ChannelError) -> errors.WorkerLostError:
        self.broken = True
        return errors.WorkerLostError(f"Host {self.name} {error}.")


def start_over_ssh(host: str, slots: int, layout: LayoutConfig) -> RemoteAgentClient:
    options = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
    options += ["-o", f"ServerAliveInterval={round(layout.timeout_seconds / 3) + 5}"]
    options += ["-p", str(layout.ssh_port)] if layout.ssh_port else []
    options += ["-F", layout.ssh_config] if layout.ssh_config else []
    variables = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_FORWARDED_VARIABLES)]
    agent = shlex.join(["env", *variables, sys.executable, "-P", "-m", "runners.launch.remote"])
    with ExitStack() as resources:
        stderr = resources.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        try:
            ssh = subprocess.Popen(
                ["ssh", *options, "--", host, agent],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise errors.InputError(
                "layout.hosts needs `ssh`. On Debian: openssh-client."
            ) from None
        resources.enter_context(ssh)
        resources.callback(ssh.kill)
        assert ssh.stdin and ssh.stdout
        channel = Channel(ssh.stdout.fileno(), ssh.stdin.fileno())
        try:
            addresses = channel.receive(list[str], layout.timeout_seconds + 60)
        except ChannelError:
            with suppress(subprocess.TimeoutExpired):
                ssh.wait(5)
            stderr.seek(0)
            last_line = stderr.read().strip().rpartition("\n")[2] or "no answer"
            raise errors.InputError(_ssh_failure(host, ssh.returncode, last_line)) from None
        client = RemoteAgentClient(channel, resources.pop_all(), addresses)
    client.name = host
    client.slots = slots
    return client


def _ssh_failure(host: str, status: int | None, error: str) -> str:
    if status in (None, _SSH_FAILED):
        return (
            f"Host {host} cannot be reached by SSH: {error}\nIt must take a key without a prompt. "
            "Check layout.hosts, layout.ssh_port and layout.ssh_config."
        )
    what = "the interpreter" if status in _COMMAND_NOT_FOUND else "twinrun in"
    return f"Host {host} lacks {what} {sys.executable}: {error}\nInstall it at the same path there."
