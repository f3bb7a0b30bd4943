"""Starts an agent on another host. SSH runs this module there, on its standard streams."""

import os
import shlex
import sys
import tempfile
from contextlib import ExitStack, suppress
from subprocess import PIPE, Popen, TimeoutExpired

from runners.launch.rpc import AgentClient, Channel, ChannelError, serve
from twinrun.shared.config.schema import LayoutConfig
from twinrun.shared.errors import InputError

_SSH_FAILED = 255
_COMMAND_NOT_FOUND = (126, 127)
_FORWARDED_VARIABLES = ("TWINRUN_", "HOROVOD_", "NCCL_", "OMP_NUM_THREADS")


def start_agent(host: str, slots: int, layout: LayoutConfig) -> AgentClient:
    options = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
    options += ["-o", f"ServerAliveInterval={round(layout.timeout_seconds / 3) + 5}"]
    options += ["-p", str(layout.ssh_port)] if layout.ssh_port else []
    options += ["-F", layout.ssh_config] if layout.ssh_config else []
    variables = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_FORWARDED_VARIABLES)]
    agent = shlex.join(["env", *variables, sys.executable, "-P", "-m", "runners.launch.ssh"])
    command = ["ssh", *options, "--", host, agent]
    with ExitStack() as resources:
        stderr = resources.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        try:
            ssh = Popen(command, stdin=PIPE, stdout=PIPE, stderr=stderr, start_new_session=True)
        except FileNotFoundError:
            raise InputError("layout.hosts needs `ssh`. On Debian: openssh-client.") from None
        resources.enter_context(ssh)
        resources.callback(ssh.kill)
        assert ssh.stdin and ssh.stdout
        channel = Channel(ssh.stdout.fileno(), ssh.stdin.fileno())
        try:
            addresses = channel.receive(list[str], layout.timeout_seconds + 60)
        except ChannelError:
            with suppress(TimeoutExpired):
                ssh.wait(5)
            stderr.seek(0)
            last_line = stderr.read().strip().rpartition("\n")[2] or "no answer"
            raise InputError(_ssh_failure(host, ssh.returncode, last_line)) from None
        return AgentClient(host, slots, channel, addresses, resources.pop_all())


def _ssh_failure(host: str, status: int | None, error: str) -> str:
    if status in (None, _SSH_FAILED):
        return (
            f"Host {host} cannot be reached by SSH: {error}\nIt must take a key without a prompt. "
            "Check layout.hosts, layout.ssh_port and layout.ssh_config."
        )
    what = "the interpreter" if status in _COMMAND_NOT_FOUND else "twinrun in"
    return f"Host {host} lacks {what} {sys.executable}: {error}\nInstall it at the same path there."


if __name__ == "__main__":
    launcher = Channel(0, os.dup(1))
    os.dup2(2, 1)  # Keeps stray prints out of the channel.
    with suppress(ChannelError):
        launcher.send(os.environ.get("SSH_CONNECTION", "").split()[::2])  # The two IP addresses.
        serve(launcher)
