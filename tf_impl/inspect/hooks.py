"""Seeing into a Keras model while it is traced, and giving it our dropout masks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog

OnDropout = Callable[[tf.Tensor, float, tuple[int, ...]], tf.Tensor]
"""Given the input, the rate and the mask's shape; gives the output."""
_TF_DROPOUT = tf.nn.dropout
"""Given a number as its seed, this one still draws anew at each step. Keras's does not."""


@dataclass(frozen=True)
class LayerCall:
    path: str
    layer: keras.Layer
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]
    before_activation: tf.Tensor | None
    """None if the layer has an activation that cannot be seen into."""
    training: bool


@contextmanager
def _swapped(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    """Goes past Keras's attribute tracking, which would take a stand-in for new state."""
    own = vars(owner)
    saved = {name: own[name]} if name in own else {}
    own[name] = stand_in
    try:
        yield
    finally:
        del own[name]
        own.update(saved)


class HookedModel:
    """Its work is done at tracing, so a compiled step pays nothing for it."""

    def __init__(
        self, model: keras.Model, on_dropout: OnDropout | None, disable_fused_dropout: bool = False
    ) -> None:
        self._model, self._on_dropout, self._disable_fused_dropout = (
            model,
            on_dropout,
            disable_fused_dropout,
        )
        self.calls: list[LayerCall] = []
        self.fused_dropout: dict[str, float] = {}
        self.fixed_seeds: list[bool] = []
        """For each dropout that was handed on."""
        self._fused_layer: str | None = None

    def __call__(self, inputs: tf.Tensor, *, training: bool) -> tf.Tensor:
        random = compat.backend_random
        with ExitStack() as stack:
            stack.enter_context(_swapped(random, "dropout", self._dropout(random.dropout)))
            stack.enter_context(_swapped(tf.nn, "dropout", self._dropout(tf.nn.dropout)))
            paths = {id(layer): (path, layer) for path, layer in catalog.known_layers(self._model)}
            for path, layer in paths.values():
                if catalog.has_parts(layer) or catalog.operation_of(layer):
                    stack.enter_context(_swapped(layer, "call", self._recording(path, layer)))
            return self._model(inputs, training=training)

    def _recording(self, path: str, layer: keras.Layer) -> Callable[..., Any]:
        call, graph = layer.call, tf.compat.v1.get_default_graph()

        def recorded(*arguments: Any, **keywords: Any) -> Any:
            seen: list[tf.Tensor] = []
            with ExitStack() as stack:
                if isinstance(layer, catalog.FUSES_DROPOUT):
                    stack.enter_context(_swapped(self, "_fused_layer", path))
                elif activation := vars(layer).get("activation"):

                    def watched(value: tf.Tensor) -> tf.Tensor:
                        seen.append(value)
                        return activation(value)

                    stack.enter_context(_swapped(layer, "activation", watched))
                outputs = call(*arguments, **keywords)
            given = tf.nest.flatten(
                [arguments, [v for k, v in keywords.items() if "mask" not in k]]
            )
            output = tf.nest.flatten(outputs)[0]
            hidden = isinstance(layer, keras.layers.TimeDistributed)
            if getattr(output, "graph", None) is graph:  # Not inside a loop or a branch.
                inputs = [value for value in given if tf.is_tensor(value)]
                before = None if hidden else seen[-1] if seen else output
                training = bool(keywords.get("training"))
                self.calls.append(
                    LayerCall(path, layer, inputs, tf.nest.flatten(outputs), before, training)
                )
            return outputs

        return recorded

    def _dropout(self, native: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        def dropout(x: tf.Tensor, rate: float, noise_shape: Any = None, **rest: Any) -> tf.Tensor:
            if not rate:
                return x
            if self._fused_layer:
                self.fused_dropout.setdefault(self._fused_layer, float(rate))
                return x if self._disable_fused_dropout else native(x, rate, noise_shape, **rest)
            if not self._on_dropout:
                return native(x, rate, noise_shape, **rest)
            wanted = [None] * x.shape.rank if noise_shape is None else noise_shape
            shape = tuple(size or full for size, full in zip(wanted, x.shape, strict=True))
            self.fixed_seeds.append(isinstance(rest.get("seed"), int) and native is not _TF_DROPOUT)
            return self._on_dropout(x, float(rate), shape)

        return dropout


def masked_dropout(masks: Sequence[tf.Tensor]) -> OnDropout | None:
    """Dropout that applies the given keep masks in turn. An empty mask drops nothing."""
    remaining = iter(masks)

    def drop(inputs: tf.Tensor, rate: float, shape: tuple[int, ...]) -> tf.Tensor:
        if not (mask := next(remaining)).shape[-1]:
            return inputs
        keep = tf.cast(tf.reshape(mask, [-1, *shape[1:]]), inputs.dtype)
        return inputs * (keep * tf.constant(1 / (1 - rate), inputs.dtype))

    return drop if masks else None
