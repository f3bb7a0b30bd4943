"""Gets a batch into a compiled step: `send` runs before the call, and `receive` inside it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from twinrun.shared.model.description import DropoutSite
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec


class DeviceBatch(NamedTuple):
    """The tensors of one backward pass; the fields are those of `Batch`."""

    inputs: tf.Tensor
    targets: tf.Tensor
    masks: Sequence[tf.Tensor]
    share: tf.Tensor


class HostFeed:
    def send(self, batch: Batch) -> Any:
        return DeviceBatch(batch.inputs, batch.targets, tuple(batch.masks), np.array(batch.share))

    def receive(self, sent: Any) -> DeviceBatch:
        return DeviceBatch(*sent)


class DeviceFeed:
    """Holds the training set and the masks' pools, so that only row numbers travel."""

    def __init__(self, spec: ReplicaSpec, sites: list[DropoutSite]) -> None:
        config, self._data = spec.config, spec.data
        self._dtype, self._sites = config.dtype, sites if config.dropout == "shared" else []
        pools = (rng.mask_pool(config.seed, s.name, s.rate, s.size) for s in self._sites)
        self._inputs, self._targets, *self._pools = (
            tf.Variable(array, trainable=False)
            for array in (self._data.train.inputs, self._data.train.targets, *pools)
        )

    def send(self, batch: Batch) -> Any:
        return batch.indices, np.array(batch.share)

    def receive(self, sent: Any) -> DeviceBatch:
        (rows, *starts), data = tf.unstack(sent[0]), self._data
        inputs, targets = tf.gather(self._inputs, rows), tf.gather(self._targets, rows)
        if data.kind == "tokens":
            inputs = tf.cast(inputs, tf.int64)
        else:
            offset, scale = (np.asarray(each, self._dtype) for each in (data.offset, data.scale))
            inputs = (tf.cast(inputs, self._dtype) - offset) / scale
        masks = [
            tf.gather(pool, first[:, None] + tf.range(site.size, dtype=tf.int64))
            for pool, first, site in zip(self._pools, starts, self._sites, strict=True)
        ]
        return DeviceBatch(
            inputs, targets if data.classes else tf.cast(targets, self._dtype), masks, sent[1]
        )
