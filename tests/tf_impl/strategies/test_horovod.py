"""Where Horovod's operations run. A second logical CPU stands in for the GPU."""

from pathlib import Path
from unittest.mock import patch

import pytest

from twinrun.shared.config.schema import Config
from twinrun.shared.distributed.job import Job, Place

pytestmark = pytest.mark.launcher  # It needs Horovod, as `make test-quick` does not.


@pytest.mark.usefixtures("keras_process")
def test_workers_that_share_a_gpu_run_no_collective_on_it():
    import horovod.tensorflow as hvd
    import tensorflow as tf
    from horovod.tensorflow import functions

    from tf_impl.strategies.horovod import TensorFlowGroup

    places = [Place(gpus=["0"])]
    job = Job(task="train", config=Config(), folder=Path(), places=places, gpus_shared=True)
    group = TensorFlowGroup(hvd, job)
    devices = []

    def allgather(*args, **kwargs):
        gathered = hvd.allgather(*args, **kwargs)
        devices.append(gathered.device)
        return gathered

    @tf.function
    def step():
        with tf.device("/CPU:1"):
            rows = tf.IndexedSlices(tf.ones((1, 2)), tf.constant([3]), tf.constant([5, 2]))
            return group.allreduce([tf.ones(2), rows])

    try:
        with tf.device("/CPU:1"), patch.object(functions, "allgather", allgather):
            assert group.gather({"loss": 1.5}) == [{"loss": 1.5}]
        operations = step.get_concrete_function().graph.get_operations()
    finally:
        group.leave()
    devices += [op.device for op in operations if op.type.startswith("Horovod")]
    # An object's size and bytes; the dense sum; the rows' values and indices.
    assert [device[-5:] for device in devices] == ["CPU:0"] * 5
