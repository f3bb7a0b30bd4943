"""Forward hooks for a Keras model: records its layers' calls and replaces its dropout."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog

OnDropout = Callable[[tf.Tensor, float, tuple[int, ...], bool], tf.Tensor]
"""Replaces dropout. Takes the input, the rate, the mask's shape and whether the seed is fixed."""
_TF_DROPOUT = tf.nn.dropout


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer, with its tensors in the traced graph."""

    path: str
    layer: keras.Layer
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]
    before_activation: tf.Tensor | None
    """None for `TimeDistributed`, whose inner activation is not hooked."""
    training: bool


def _patch(stack: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    """Patches until `stack` closes. Bypasses Keras's tracking, which would take it for state."""
    attributes = vars(owner)
    stack.callback(attributes.update, {name: attributes[name]} if name in attributes else {})
    stack.callback(attributes.pop, name)  # Callbacks run in reverse, so this one is first.
    attributes[name] = replacement


@dataclass
class HookedModel:
    """Calls a model with hooks in place. They run at tracing, and cost a compiled step nothing."""

    model: keras.Model
    on_dropout: OnDropout | None
    disable_fused_dropout: bool = False
    calls: list[LayerCall] = field(default_factory=list)
    fused_dropout: dict[str, float] = field(default_factory=dict)
    """The dropout rate inside each recurrent or attention layer, by path."""
    _fused_layer: str | None = None

    def __call__(self, inputs: tf.Tensor, *, training: bool) -> tf.Tensor:
        with ExitStack() as stack:
            for module in compat.backend_random, tf.nn:
                _patch(stack, module, "dropout", partial(self._dropout, module.dropout))
            unique = {id(layer): (path, layer) for path, layer in catalog.named_layers(self.model)}
            for path, layer in unique.values():
                if catalog.has_neutral_form(layer) or catalog.operation_of(layer):
                    _patch(stack, layer, "call", self._hook(path, layer))
            return self.model(inputs, training=training)

    def _hook(self, path: str, layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call
        graph = tf.compat.v1.get_default_graph()

        def hooked_call(*args: Any, **kwargs: Any) -> Any:
            activation_inputs: list[tf.Tensor] = []
            with ExitStack() as stack:
                if isinstance(layer, keras.layers.RNN | keras.layers.MultiHeadAttention):
                    _patch(stack, self, "_fused_layer", path)
                elif activation := vars(layer).get("activation"):

                    def hooked_activation(value: tf.Tensor) -> tf.Tensor:
                        activation_inputs.append(value)
                        return activation(value)

                    _patch(stack, layer, "activation", hooked_activation)
                result = call(*args, **kwargs)
            outputs = tf.nest.flatten(result)
            if getattr(outputs[0], "graph", None) is graph:  # Not inside a loop or a branch.
                given = tf.nest.flatten([args, [v for k, v in kwargs.items() if "mask" not in k]])
                inputs = [value for value in given if tf.is_tensor(value)]
                before = activation_inputs[-1] if activation_inputs else outputs[0]
                before = None if isinstance(layer, keras.layers.TimeDistributed) else before
                training = bool(kwargs.get("training"))
                self.calls.append(LayerCall(path, layer, inputs, outputs, before, training))
            return result

        return hooked_call

    def _dropout(
        self, native: Any, x: tf.Tensor, rate: float, noise_shape: Any = None, **kwargs: Any
    ) -> tf.Tensor:
        if not rate:
            return x
        if self._fused_layer:
            self.fused_dropout.setdefault(self._fused_layer, float(rate))
            return x if self.disable_fused_dropout else native(x, rate, noise_shape, **kwargs)
        if not self.on_dropout:
            return native(x, rate, noise_shape, **kwargs)
        wanted = [None] * x.shape.rank if noise_shape is None else noise_shape
        shape = tuple(size or full for size, full in zip(wanted, x.shape, strict=True))
        # With an integer seed, Keras's dropout repeats its mask each step; TensorFlow's does not.
        fixed_seed = isinstance(kwargs.get("seed"), int) and native is not _TF_DROPOUT
        return self.on_dropout(x, float(rate), shape, fixed_seed)


def masked_dropout(masks: Sequence[tf.Tensor]) -> OnDropout | None:
    """Dropout that applies the given keep masks in turn. An empty mask drops nothing."""
    remaining = iter(masks)

    def drop(inputs: tf.Tensor, rate: float, shape: tuple[int, ...], _: bool) -> tf.Tensor:
        if not (mask := next(remaining)).shape[-1]:
            return inputs
        keep = tf.cast(tf.reshape(mask, [-1, *shape[1:]]), inputs.dtype)
        return inputs * (keep * tf.constant(1 / (1 - rate), inputs.dtype))

    return drop if masks else None
