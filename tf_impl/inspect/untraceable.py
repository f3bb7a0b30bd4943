"""Lets a trace go on past a layer whose Python code needs the values of its tensors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.hooks import patch

NEEDS_VALUES = AttributeError, NotImplementedError, TypeError, ValueError
"""What code raises that reads a traced tensor's values, or takes a free length for a number."""
_FREE_LENGTH = 13


def specs_from_running(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The `TensorSpec`s of what the call gives when it is run eagerly on tensors of ones."""
    tensors = filter(tf.is_tensor, tf.nest.flatten((args, kwargs)))
    has_free_batch = any(each.shape.rank and each.shape[0] is None for each in tensors)

    def filled(value: Any) -> Any:
        if not tf.is_tensor(value):
            return value
        return tf.ones([size or _FREE_LENGTH for size in value.shape], value.dtype)

    def spec(value: tf.Tensor) -> tf.TensorSpec:
        is_free = has_free_batch and value.shape[:1] == [_FREE_LENGTH]
        return tf.TensorSpec([None, *value.shape[1:]] if is_free else value.shape, value.dtype)

    with tf.init_scope():
        args, kwargs = tf.nest.map_structure(filled, (args, kwargs))
        outputs = tf.nest.map_structure(tf.convert_to_tensor, call(*args, **kwargs))
        return tf.nest.map_structure(spec, outputs)


@contextmanager
def zeros_for_untraceable(model: keras.Model) -> Iterator[None]:
    """Such a layer gives zeros. A trace then still shows the shapes and ends of the outputs."""

    def or_zeros(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except NEEDS_VALUES:
            specs = specs_from_running(call, args, kwargs)
            return tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)

    with ExitStack() as stack:
        for layer in {id(x): x for x in (model, *compat.sublayers(model, recursive=True))}.values():
            if not compat.is_builtin(type(layer)) or isinstance(layer, keras.layers.Lambda):
                patch(stack, layer, "call", partial(or_zeros, layer.call))
        yield
