"""Gradients that may be `IndexedSlices`, which `fit` hands to the optimizer as they are."""

from typing import TypeAlias

import numpy as np
import tensorflow as tf

from twinrun.shared.model.gradients import SparseRows

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def added(one: Gradient, other: Gradient) -> Gradient:
    if not isinstance(one, tf.IndexedSlices):
        return one + other
    values = tf.concat([one.values, other.values], 0)
    return tf.IndexedSlices(values, tf.concat([one.indices, other.indices], 0), one.dense_shape)


def scaled(gradient: Gradient, factor: tf.Tensor) -> Gradient:
    return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def to_rows(gradient: tf.IndexedSlices) -> SparseRows:
    return SparseRows(gradient.indices.numpy().astype(np.int64), gradient.values.numpy())


def from_rows(rows: SparseRows, shape: tuple[int, ...]) -> tf.IndexedSlices:
    values = tf.constant(rows.values.reshape(-1, *shape[1:]))
    return tf.IndexedSlices(values, tf.constant(rows.indices), tf.constant(shape, tf.int64))
