"""Gets a batch into a compiled step: from the host, or from data kept on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from twinrun.shared.model.description import DropoutSite
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec


class DeviceBatch(NamedTuple):
    """The tensors of one backward pass. The fields are those of `Batch`."""

    arrays: Sequence[tf.Tensor]
    """The inputs, targets and weights, as `Examples.arrays` lists them."""
    masks: Sequence[tf.Tensor]
    share: tf.Tensor
    loss_share: tf.Tensor


def shares(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    return np.array(batch.share), np.array(batch.loss_share)


def from_host(batch: Batch) -> DeviceBatch:
    examples, masks = batch.arrays
    return DeviceBatch(tuple(examples.arrays), tuple(masks), *shares(batch))


def _on_device(array: np.ndarray) -> tf.Variable:
    # TensorFlow has no int32 variables on a GPU, and would keep this one on the host.
    widened = array.astype(np.int64) if array.dtype == np.int32 else array
    return tf.Variable(widened, trainable=False)


class DeviceDataset:
    """The training set and the pools of dropout masks on the device, so only indices are copied."""

    def __init__(self, spec: ReplicaSpec, sites: list[DropoutSite]) -> None:
        self._data = spec.data
        self._dtype = spec.config.dtype
        self._sites = sites if spec.config.dropout == "shared" else []
        self._arrays = [_on_device(each) for each in spec.data.train.arrays]
        pools = (rng.mask_pool(spec.config.seed, site) for site in self._sites)
        self._pools = [_on_device(pool) for pool in pools]

    def gather(self, indices: tf.Tensor, *shares: tf.Tensor) -> DeviceBatch:
        """Makes `Batch.arrays` in the graph, from `Batch.indices`."""
        rows, *mask_starts = tf.unstack(indices)
        dtypes = self._data.dtypes(self._data.train, self._dtype).arrays
        pairs = zip(self._arrays, dtypes, strict=True)
        arrays = [tf.cast(tf.gather(array, rows), dtype) for array, dtype in pairs]
        if self._data.is_scaled:
            arrays[0] -= np.asarray(self._data.offset, self._dtype)
            arrays[0] /= np.asarray(self._data.scale, self._dtype)
        masks = [
            tf.gather(pool, start[:, None] + tf.range(site.size, dtype=tf.int64))
            for pool, start, site in zip(self._pools, mask_starts, self._sites, strict=True)
        ]
        return DeviceBatch(arrays, masks, *shares)
