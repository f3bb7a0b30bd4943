"""The command's line to each agent: its own, one behind SSH, or a launcher's other rank."""

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from typing import Any

from runners.launch.agent import Agent
from runners.launch.channel import Channel, ChannelError
from runners.launch.host_info import HostInfo
from twinrun.shared import errors
from twinrun.shared.config.schema import LayoutConfig

_SSH_FAILED, _NOT_FOUND = 255, (126, 127)
_PASSED_ON = ("TWINRUN_", "HOROVOD_", "NCCL_", "OMP_NUM_THREADS")


class Link:
    """To the command's own agent."""

    def __init__(self, slots: int = 1, name: str | None = None) -> None:
        self.slots, self.name, self.broken = slots, name, False
        self.addresses: list[str] = []
        """Of the connection: the command's end, then the agent's."""
        self.agent = Agent()

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        return getattr(self.agent, method)(*arguments)

    def host_info(self) -> HostInfo:
        info: HostInfo = self.call("info")
        info["host"] = self.name = self.name or info["host"]
        return info

    def close(self, parting: Any = None) -> None:
        self.agent.close()


class RemoteLink(Link):
    def __init__(self, channel: Channel, owns: ExitStack, slots: int, name: str | None) -> None:
        super().__init__(slots, name)
        self._channel, self._owns, self._unanswered = channel, owns, 0

    def call(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        self.tell(method, *arguments)
        try:
            while self._unanswered:  # A signal may have cut an earlier call short.
                answer = self._channel.receive(seconds)
                self._unanswered -= 1
        except ChannelError as error:
            raise self._lost(error) from None
        if "error" in answer:
            raise getattr(errors, answer["error"])(f"Host {self.name}: {answer['value']}")
        return answer["value"]

    def tell(self, method: str, *arguments: Any) -> None:
        try:
            if self.broken:
                raise ChannelError("was lost earlier")
            self._channel.send([method, arguments])
        except ChannelError as error:
            raise self._lost(error) from None
        self._unanswered += 1

    def close(self, parting: Any = None) -> None:
        with suppress(ChannelError):
            self._channel.send(["dismiss", parting])
        self._owns.close()

    def _lost(self, error: ChannelError) -> errors.WorkerLostError:
        self.broken = True
        return errors.WorkerLostError(f"Host {self.name} {error}.")


def over_ssh(host: str, slots: int, layout: LayoutConfig) -> RemoteLink:
    options = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
    options += ["-o", f"ServerAliveInterval={round(layout.timeout_seconds / 3) + 5}"]
    options += ["-p", str(layout.ssh_port)] if layout.ssh_port else []
    options += ["-F", layout.ssh_config] if layout.ssh_config else []
    variables = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_PASSED_ON)]
    agent = shlex.join(["env", *variables, sys.executable, "-P", "-m", "runners.launch.remote"])
    with ExitStack() as owns:
        said = owns.enter_context(tempfile.TemporaryFile())
        try:
            ssh = subprocess.Popen(
                ["ssh", *options, "--", host, agent],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=said,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise errors.InputError(
                "layout.hosts needs `ssh`. On Debian: openssh-client."
            ) from None
        owns.enter_context(ssh)
        owns.callback(ssh.kill)
        assert ssh.stdin and ssh.stdout
        channel = Channel(ssh.stdout.fileno(), ssh.stdin.fileno())
        try:
            addresses = channel.receive(layout.timeout_seconds + 60)
        except ChannelError:
            with suppress(subprocess.TimeoutExpired):
                ssh.wait(5)
            said.seek(0)
            last = (said.read().decode(errors="replace").strip().splitlines() or ["no answer"])[-1]
            raise errors.InputError(_diagnosis(host, ssh.returncode, last)) from None
        link = RemoteLink(channel, owns.pop_all(), slots, host)
    link.addresses = addresses
    return link


def _diagnosis(host: str, status: int | None, said: str) -> str:
    if status in (None, _SSH_FAILED):
        return (
            f"Host {host} cannot be reached by SSH: {said}\nIt must take a key without a prompt. "
            "Check layout.hosts, layout.ssh_port and layout.ssh_config."
        )
    lacks = "the interpreter" if status in _NOT_FOUND else "twinrun in"
    return f"Host {host} lacks {lacks} {sys.executable}: {said}\nInstall it at the same path there."
