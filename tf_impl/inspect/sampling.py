"""Replaces a Keras model's dropout masks and noise with those that both sides share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from twinrun.shared.model.description import Draws


class DropoutCall(NamedTuple):
    """The arguments of a call of dropout."""

    inputs: tf.Tensor
    rate: float
    mask_shape: tuple[int, ...]
    fixed_seed: bool
    attention: str | None
    """The path of the attention layer whose weights it drops."""


class Sampler(Protocol):
    """Stands in for the random functions. Where it returns None, the framework's result is used."""

    def dropout(self, call: DropoutCall) -> tf.Tensor | None: ...

    def draw(self, kind: Draws, native: tf.Tensor, fixed_seed: bool) -> tf.Tensor | None:
        """Standard normal values, or uniform ones in 0..1, in the shape of `native`."""


class SharedSampler:
    """Hands out the given masks and noise in turn. An empty mask drops nothing."""

    def __init__(self, masks: Sequence[tf.Tensor], *, training: bool) -> None:
        self._remaining = iter(masks)
        self._training = training

    def dropout(self, call: DropoutCall) -> tf.Tensor | None:
        if not self._training:
            return None
        inputs = call.inputs
        if not (mask := next(self._remaining)).shape[-1]:
            return inputs
        keep = tf.cast(tf.reshape(mask, [-1, *call.mask_shape[1:]]), inputs.dtype)
        return inputs * (keep * tf.constant(1 / (1 - call.rate), inputs.dtype))

    def draw(self, kind: Draws, native: tf.Tensor, fixed_seed: bool) -> tf.Tensor | None:
        if not (noise := next(self._remaining)).shape[-1]:
            return None
        shape = native.shape if native.shape.is_fully_defined() else tf.shape(native)
        return tf.cast(tf.reshape(noise, shape), native.dtype)


def shared(masks: Sequence[tf.Tensor], *, training: bool) -> Sampler | None:
    return SharedSampler(masks, training=training) if masks else None
