"""Wraps horovodrun and its rendezvous server, so that they listen only on the job's address."""

import functools
import importlib.util
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twinrun.shared.distributed.job import Job


def _listen_only_at(address: str, port: int) -> None:
    """Horovod's server has no setting for its address, and would listen on every interface."""
    from horovod.runner.http import http_server

    def find_port(make_server: Callable[[tuple[str, int]], Any]) -> tuple[Any, int]:
        server = make_server((address, port))
        return server, server.server_address[1]

    http_server.find_port = find_port


def join_rendezvous(job: Job, rank: int) -> None:
    """Sets up Gloo for a worker that horovodrun did not start. Rank 0 runs the server."""
    from horovod.runner import gloo_run
    from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    from horovod.runner.http.http_server import RendezvousServer

    # Horovod numbers the ranks host by host, so each rank counts as a host.
    hosts = [HostInfo(f"rank-{each}", 1) for each in range(len(job.places))]
    slots = get_host_assignments(hosts, len(hosts))
    first = job.places[0]
    if rank == 0:
        _listen_only_at(first.address, first.port)
        (server := RendezvousServer()).start()
        server.init(slots)
    while True:  # Until rank 0 listens.
        with suppress(OSError), socket.create_connection((first.address, first.port)):
            break
        time.sleep(0.05)
    interfaces = [job.places[rank].interface]
    os.environ.update(gloo_run.create_run_env_vars(first.address, interfaces, str(first.port)))
    os.environ.update(gloo_run.create_slot_env_vars(slots[rank]))


def join_at_init(job: Job, rank: int) -> None:
    """Joins the rendezvous when a script calls `hvd.init`. It may use another transport instead."""
    if not importlib.util.find_spec("horovod"):
        return
    from horovod.common.basics import HorovodBasics

    init = HorovodBasics.init
    join = functools.cache(lambda: join_rendezvous(job, rank))

    def joined(*args: Any, **kwargs: Any) -> None:
        join()
        init(*args, **kwargs)

    HorovodBasics.init = joined


def main() -> None:
    from horovod.runner import gloo_run, launch

    _listen_only_at("127.0.0.1", 0)
    # To learn this, horovodrun would spend five seconds importing a framework.
    launch.gloo_built = lambda verbose: True
    # Slurm signals every process, and horovodrun would answer by killing a checkpoint's writer.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gloo_run.register_shutdown_event = threading.Event
    launch.run_commandline()


if __name__ == "__main__":
    main()
