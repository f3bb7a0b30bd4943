"""Keeps Keras 2's fused BatchNorm in float64, for which TensorFlow has no kernel.

The fused layer keeps an unbiased running variance, and the plain one a biased one. Left alone,
Keras 2 would take the plain one in float64, and a check would be of another training than the
user's.
"""

from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

from tf_impl.compat.common import private


def fuse_in_float64() -> None:
    layer_class = keras.layers.BatchNormalization
    require_fusable = private(layer_class, "_raise_if_fused_cannot_be_used")
    module = tf.compat.v2.compat.v1.nn
    native = module.fused_batch_norm

    def as_in_float32(layer: keras.layers.BatchNormalization) -> None:
        wide = layer.compute_dtype == "float64"
        policy = keras.mixed_precision.Policy("float32") if wide else layer.dtype_policy
        with patch.dict(vars(layer), _dtype_policy=policy):
            require_fusable(layer)

    def fused(x: tf.Tensor, *args: Any, **kwargs: Any) -> Any:
        return (_fused_batch_norm if x.dtype == tf.float64 else native)(x, *args, **kwargs)

    layer_class._raise_if_fused_cannot_be_used = as_in_float32
    module.fused_batch_norm = fused


def _fused_batch_norm(
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    *,
    mean: tf.Tensor,
    variance: tf.Tensor,
    epsilon: float,
    is_training: bool,
    data_format: str,
    exponential_avg_factor: float | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The output, and the new running mean and variance."""
    channels = data_format.index("C")
    shape = [-1 if axis == channels else 1 for axis in range(x.shape.rank)]
    moments = mean, variance
    if is_training:
        moments = tf.nn.moments(x, [axis for axis, size in enumerate(shape) if size == 1])
        count = tf.cast(tf.size(x) // tf.shape(x)[channels], x.dtype)
        unbiased = moments[1] * count / tf.maximum(count - 1, 1)
        factor = 1.0 if exponential_avg_factor is None else exponential_avg_factor
        mean = (1 - factor) * mean + factor * moments[0]
        variance = (1 - factor) * variance + factor * unbiased
    arguments = (tf.reshape(each, shape) for each in (*moments, offset, scale))
    return tf.nn.batch_normalization(x, *arguments, epsilon), mean, variance
