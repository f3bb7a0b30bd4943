"""The `TCPStore` through which a job's processes find each other. Rank 0 serves it."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore

from twinrun.shared.distributed.job import Job

NEVER = timedelta(days=20)
"""A timeout that never fires. twinrun's watchdog ends a stalled job instead."""


def store(job: Job, rank: int) -> TCPStore:
    address, port = job.places[0].address, job.places[0].port
    # Left to open its own socket, the store would listen on every interface.
    listener = None if rank else socket.create_server((address, port)).detach()
    return TCPStore(
        address,
        port,
        is_master=rank == 0,
        timeout=NEVER,
        wait_for_workers=False,
        master_listen_fd=listener,
    )
