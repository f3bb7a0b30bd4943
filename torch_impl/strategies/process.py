"""What every PyTorch strategy's process starts with: its settings, and the rendezvous."""

import socket
from datetime import timedelta

import torch
from torch.distributed import TCPStore

from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import InputError

NEVER = timedelta(days=20)
"""A timeout that never fires. twinrun's watchdog ends a stalled job instead."""


def configure(job: Job, rank: int) -> None:
    place = job.place(rank)
    torch.set_num_threads(place.threads)
    if place.gpus and not torch.cuda.is_available():
        raise InputError(
            f"PyTorch {torch.__version__} cannot use the GPU on {place.host}. Install a build that "
            "suits the driver for python.torch, or set layout.device=cpu."
        )
    # As TensorFlow does, cuDNN tries its algorithms on each new shape.
    torch.backends.cudnn.benchmark = job.task in ("train", "time")


def store(job: Job, rank: int) -> TCPStore:
    """Joins the store through which a job's processes find each other. Rank 0 serves it."""
    first = job.places[0]
    # Left to open its own socket, the store would listen on every interface.
    listener = None if rank else socket.create_server((first.address, first.port)).detach()
    return TCPStore(
        first.address,
        first.port,
        is_master=rank == 0,
        timeout=NEVER,
        wait_for_workers=False,
        master_listen_fd=listener,
    )
