"""Settings of the whole process, alike for every PyTorch strategy."""

import torch

from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import InputError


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
