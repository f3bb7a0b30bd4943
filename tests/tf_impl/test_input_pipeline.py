"""The data kept on the device. TensorFlow's wheel lists its GPU kernels even without a GPU."""

import numpy as np
import pytest

from twinrun.shared.config.schema import Config
from twinrun.shared.data.dataset import Dataset, Split
from twinrun.shared.train.replica import ReplicaSpec


@pytest.mark.usefixtures("keras_process")
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_a_gpu_can_hold_and_gather_the_tokens(dtype):
    import tensorflow as tf
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    from tf_impl.input_pipeline import DeviceDataset

    tokens = (np.arange(12).reshape(4, 3) - 1).astype(dtype)
    split = Split(tokens, np.arange(4, dtype=dtype))
    data = Dataset(split, split, "tokens", 4, 0.0, 1.0, "", [], ["labels"])
    dataset = DeviceDataset(ReplicaSpec(config=Config(), data=data), [])
    gather = tf.function(dataset.gather)
    arguments = np.array([[2, 0]]), np.array(1.0), np.array(1.0)
    graph = gather.get_concrete_function(*arguments).graph
    held = [op.get_attr("dtype") for op in graph.get_operations() if op.type == "ResourceGather"]
    assert len(held) == 2
    for name in ("VarHandleOp", "ResourceGather"):
        on_gpu = {
            tf.as_dtype(each)
            for kernel in get_registered_kernels_for_op(name).kernel
            for constraint in kernel.constraint
            for each in constraint.allowed_values.list.type
            if kernel.device_type in ("GPU", "DEFAULT") and constraint.name == "dtype"
        }
        assert set(held) <= on_gpu
    expected = data.take(split, np.array([2, 0]), "float32").arrays
    for actual, wanted in zip(gather(*arguments).arrays, expected, strict=True):
        np.testing.assert_array_equal(actual.numpy(), wanted, strict=True)
