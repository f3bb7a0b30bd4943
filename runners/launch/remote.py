"""Serves an agent to the launcher. SSH runs this module on each remote host."""

import os
from contextlib import closing, suppress
from typing import Any, get_type_hints

from runners.launch.agent import Agent
from runners.launch.channel import Channel, ChannelError, Request, Response
from twinrun.shared.distributed.job import Failure
from twinrun.shared.distributed.signals import handle_stop_signals
from twinrun.shared.errors import RunError, TwinrunError
from twinrun.shared.records import from_json

_CALLS = (
    "host_info",
    "fingerprint",
    "reserve_port",
    "start",
    "run_in_process",
    "poll",
    "request_stop",
    "stop",
)


def serve(channel: Channel) -> Any:
    """Answers requests until the launcher shuts down, and returns its last message."""
    with closing(Agent()) as agent:
        handle_stop_signals(lambda *_: agent.request_stop())  # mpirun or srun may signal any rank.
        while True:
            # While a job runs, the launcher's polling is its heartbeat.
            request = channel.receive(Request, agent.job.rpc_timeout if agent.job else None)
            if request.method not in _CALLS:
                return request.arguments[0]
            method = getattr(agent, request.method)
            *parameter_types, _ = get_type_hints(method).values()
            try:
                response = Response(method(*map(from_json, parameter_types, request.arguments)))
            except TwinrunError as error:
                response = Response(failure=Failure.of(error))
            except OSError as error:
                response = Response(failure=Failure.of(RunError(str(error))))
            channel.send(response)


if __name__ == "__main__":
    channel = Channel(0, os.dup(1))
    os.dup2(2, 1)  # Keeps stray prints out of the channel.
    with suppress(ChannelError):
        channel.send(os.environ.get("SSH_CONNECTION", "").split()[::2])
        serve(channel)
