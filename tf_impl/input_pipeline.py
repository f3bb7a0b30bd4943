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

    inputs: tf.Tensor
    targets: tf.Tensor
    masks: Sequence[tf.Tensor]
    share: tf.Tensor


def from_host(batch: Batch) -> DeviceBatch:
    return DeviceBatch(batch.inputs, batch.targets, tuple(batch.masks), np.array(batch.share))


class DeviceDataset:
    """The training set and the pools of dropout masks on the device, so only indices are copied."""

    def __init__(self, spec: ReplicaSpec, sites: list[DropoutSite]) -> None:
        self._data = spec.data
        self._dtype = spec.config.dtype
        self._sites = sites if spec.config.dropout == "shared" else []
        self._inputs = tf.Variable(spec.data.train.inputs, trainable=False)
        self._targets = tf.Variable(spec.data.train.targets, trainable=False)
        pools = (rng.mask_pool(spec.config.seed, s.name, s.rate, s.size) for s in self._sites)
        self._pools = [tf.Variable(pool, trainable=False) for pool in pools]

    def gather(self, indices: tf.Tensor, share: tf.Tensor) -> DeviceBatch:
        """Does `Dataset.take` and `Batch.masks` in the graph, from `Batch.indices`."""
        rows, *mask_starts = tf.unstack(indices)
        tokens = self._data.kind == "tokens"
        inputs = tf.cast(tf.gather(self._inputs, rows), tf.int64 if tokens else self._dtype)
        if not tokens:
            inputs -= np.asarray(self._data.offset, self._dtype)
            inputs /= np.asarray(self._data.scale, self._dtype)
        targets = tf.gather(self._targets, rows)
        targets = targets if self._data.classes else tf.cast(targets, self._dtype)
        masks = [
            tf.gather(pool, start[:, None] + tf.range(site.size, dtype=tf.int64))
            for pool, start, site in zip(self._pools, mask_starts, self._sites, strict=True)
        ]
        return DeviceBatch(inputs, targets, masks, share)
