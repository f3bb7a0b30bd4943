"""TensorFlow's process-wide settings, which all strategies share."""

import tensorflow as tf

from tf_impl.cusolver import load_cusolver
from twinrun.shared.distributed.job import Job
from twinrun.shared.errors import InputError


def configure(job: Job, rank: int, replicas: int = 1) -> None:
    place = job.place(rank)
    tf.config.threading.set_intra_op_parallelism_threads(place.threads * replicas)
    tf.config.threading.set_inter_op_parallelism_threads(min(place.threads, 2) * replicas)
    tf.debugging.set_log_device_placement(job.config.layout.log_placement)
    # A check runs each graph a few times, and optimizing it takes longer than those do.
    once = job.task in ("record", "replay", "describe")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": once})
    if not place.gpus:
        return
    load_cusolver()
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) != len(place.gpus):
        raise InputError(
            f"TensorFlow cannot use the GPU on {place.host}; {job.log(rank)} says why. "
            "Install tensorflow[and-cuda] for python.tf, or set layout.device=cpu."
        )
    for gpu in gpus if len(gpus) == replicas else ():  # A split GPU has memory limits instead.
        tf.config.experimental.set_memory_growth(gpu, True)
