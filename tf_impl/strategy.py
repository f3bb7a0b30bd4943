"""`framework=tf`: a compiled step, with the gradients summed by Horovod.

Horovod's `DistributedOptimizer` is no use here: under Keras 3 it silently reduces nothing.
"""

from contextlib import nullcontext

import tensorflow as tf

from shared.horovod_group import HorovodGroup
from shared.interfaces import Alone, Group, Program, Setup, take_steps
from shared.job import Job
from tf_impl import process
from tf_impl.replica import KerasReplica
from tf_impl.stepping import Stepper


class TensorFlowGroup(HorovodGroup):
    def allreduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.device("/CPU:0") if self.through_host else nullcontext():
            return list(self.hvd.grouped_allreduce(tensors, op=self.hvd.Sum))

    def sum(self, value: float) -> float:
        return float(self.allreduce([tf.constant(value)])[0])


def join(job: Job, rank: int) -> Group:
    process.configure(job, rank)
    if job.config.layout.workers == 1:
        return Alone()
    import horovod.tensorflow as hvd

    return TensorFlowGroup(hvd, job)


def build(setup: Setup, group: Group) -> KerasReplica:
    return KerasReplica(setup)


def fit(replica: KerasReplica, group: Group, program: Program) -> None:
    take_steps(program, Stepper(replica, getattr(group, "allreduce", None)).step)
