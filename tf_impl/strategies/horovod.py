"""`framework=tf`: a compiled step, with the gradients summed by Horovod.

Horovod's `DistributedOptimizer` is no use here: under Keras 3 it silently reduces nothing.
"""

from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from tf_impl.replica import KerasReplica
from tf_impl.step import TrainStep
from tf_impl.strategies import process
from twinrun.shared.distributed.group import Group, HorovodGroup, SingleWorker
from twinrun.shared.distributed.job import Job
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.step import StepLoop, take_steps


class TensorFlowGroup(HorovodGroup):
    """A Horovod group whose allreduce takes TensorFlow tensors."""

    def allreduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Horovod matches tensors by name, and a worker with a shorter batch has another graph."""
        dense = [each for each in tensors if not isinstance(each, tf.IndexedSlices)]
        with tf.device("/CPU:0") if self.through_host else nullcontext():
            sums = iter(self.hvd.grouped_allreduce(dense, op=self.hvd.Sum, name="summed"))
            return [
                self._gathered(each) if isinstance(each, tf.IndexedSlices) else next(sums)
                for each in tensors
            ]

    def _gathered(self, rows: tf.IndexedSlices) -> tf.IndexedSlices:
        # Positions are a constant. TensorFlow would gather it once, as it optimizes a graph, and
        # wait for ever if the other workers have no new graph to optimize.
        not_constant = tf.where(tf.timestamp() > 0, rows.indices, tf.zeros_like(rows.indices))
        values = self.hvd.allgather(rows.values, name="values")
        indices = self.hvd.allgather(not_constant, name="indices")
        return tf.IndexedSlices(values, indices, rows.dense_shape)

    def gather(self, value: Any) -> list[Any]:
        # Left to TensorFlow, the bytes would go through NCCL, which refuses two ranks on one GPU.
        with tf.device("/CPU:0"):
            return super().gather(value)

    def sum(self, value: float) -> float:
        return float(self.allreduce([tf.constant(value)])[0])


def join(job: Job, rank: int) -> Group:
    process.configure(job, rank)
    if job.config.layout.workers == 1:
        return SingleWorker()
    import horovod.tensorflow as hvd

    return TensorFlowGroup(hvd, job)


def build(spec: ReplicaSpec, group: Group) -> KerasReplica:
    return KerasReplica(spec)


def fit(replica: KerasReplica, group: Group, loop: StepLoop) -> None:
    allreduce = group.allreduce if isinstance(group, TensorFlowGroup) else None
    take_steps(loop, TrainStep(replica, allreduce).step)
