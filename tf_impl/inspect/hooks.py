"""Forward hooks for a Keras model: records its layers' calls and replaces its random draws."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog
from tf_impl.inspect.sampling import DropoutCall, Sampler
from twinrun.shared.model.description import Draws

_TF_RANDOM = tf.nn.dropout, tf.random.normal, tf.random.uniform


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer, with its tensors in the traced graph."""

    path: str
    layer: keras.layers.Layer
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]
    before_activation: tf.Tensor | None
    """None for `TimeDistributed`, whose inner activation is not hooked."""
    training: bool
    masked: bool
    """It was given a mask, or asked for a causal one."""


def patch(stack: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    """Patches until `stack` closes. Bypasses Keras's tracking, which would take it for state."""
    attributes = vars(owner)
    stack.callback(attributes.update, {name: attributes[name]} if name in attributes else {})
    stack.callback(attributes.pop, name)  # Callbacks run in reverse, so this one is first.
    attributes[name] = replacement


@dataclass
class Hooks:
    """The hooks of one pass. They run at tracing, and cost a compiled step nothing."""

    model: keras.Model
    sampler: Sampler | None
    disable_fused_dropout: bool = False
    calls: list[LayerCall] = field(default_factory=list)
    fused_dropout: dict[str, float] = field(default_factory=dict)
    """The dropout rate inside each recurrent layer, by path."""
    _running: tuple[str, keras.layers.Layer] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in compat.DROPOUT_MODULES:
                patch(stack, module, "dropout", partial(self._dropout, module.dropout))
            for module in compat.RANDOM_MODULES:
                patch(stack, module, "normal", partial(self._draw, "normal", module.normal))
                patch(stack, module, "uniform", partial(self._draw, "uniform", module.uniform))
                if randint := vars(module).get("randint"):
                    patch(stack, module, "randint", partial(self._draw, "uniform", randint))
            unique = {id(layer): (path, layer) for path, layer in catalog.named_layers(self.model)}
            in_rnns = {
                id(cell)
                for _, layer in unique.values()
                for cell in catalog.cells_of(layer)
                if catalog.has_neutral_form(layer)
            }
            for path, layer in unique.values():
                if catalog.is_recognized(layer) and id(layer) not in in_rnns:
                    patch(stack, layer, "call", self._hook(path, layer))
            yield

    def _hook(self, path: str, layer: keras.layers.Layer) -> Callable[..., Any]:
        call = layer.call
        graph = tf.compat.v1.get_default_graph()

        def hooked_call(*args: Any, **kwargs: Any) -> Any:
            activation_inputs: list[tf.Tensor] = []
            with ExitStack() as stack:
                patch(stack, self, "_running", (path, layer))
                if activation := catalog.fused_activation(layer):

                    def hooked_activation(value: tf.Tensor) -> tf.Tensor:
                        activation_inputs.append(value)
                        return activation(value)

                    patch(stack, layer, "activation", hooked_activation)
                result = call(*args, **kwargs)
            outputs = tf.nest.flatten(result)
            if getattr(outputs[0], "graph", None) is graph:  # Not inside a loop or a branch.
                given = tf.nest.flatten([args, [v for k, v in kwargs.items() if "mask" not in k]])
                keywords = compat.call_keywords(layer, args, kwargs)
                masks = tf.nest.flatten([v for k, v in keywords.items() if "mask" in k])
                before = activation_inputs[-1] if activation_inputs else outputs[0]
                recorded = LayerCall(
                    path,
                    layer,
                    inputs=[_in_graph(value) for value in given if tf.is_tensor(value)],
                    outputs=outputs,
                    before_activation=None
                    if isinstance(layer, keras.layers.TimeDistributed)
                    else before,
                    training=bool(keywords.get("training")),
                    masked=any(mask is not None and mask is not False for mask in masks),
                )
                self.calls.append(recorded)
            return result

        return hooked_call

    def _dropout(
        self, native: Any, x: tf.Tensor, rate: float, noise_shape: Any = None, **kwargs: Any
    ) -> tf.Tensor:
        if not rate:
            return x
        path, layer = self._running or (None, None)
        if path and isinstance(layer, keras.layers.RNN):
            self.fused_dropout.setdefault(path, float(rate))
            return x if self.disable_fused_dropout else native(x, rate, noise_shape, **kwargs)
        wanted = (
            [None] * x.shape.rank if noise_shape is None else compat.static_noise_shape(noise_shape)
        )
        call = DropoutCall(
            x,
            float(rate),
            tuple(size or full for size, full in zip(wanted, x.shape, strict=True)),
            repeats(native, kwargs.get("seed")),
            attention=path if isinstance(layer, keras.layers.MultiHeadAttention) else None,
        )
        shared = self.sampler.dropout(call) if self.sampler else None
        return native(x, rate, noise_shape, **kwargs) if shared is None else shared

    def _draw(self, kind: Draws, native: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        drawn = native(*args, **kwargs)
        # A port would augment in its input pipeline, with other draws.
        augments = self._running and catalog.is_augmentation(self._running[1])
        if not self.sampler or augments:
            return drawn
        given = inspect.signature(native).bind(*args, **kwargs).arguments
        like = drawn if drawn.dtype.is_floating else tf.cast(drawn, tf.float64)
        if (noise := self.sampler.draw(kind, like, repeats(native, given.get("seed")))) is None:
            return drawn

        def argument(name: str, default: float) -> tf.Tensor:
            value = default if given.get(name) is None else given[name]
            return tf.cast(tf.convert_to_tensor(value, dtype_hint=like.dtype), like.dtype)

        if kind == "normal":
            return argument("mean", 0) + argument("stddev", 1) * noise
        bounds = given.get("minval", 0), 1 if given.get("maxval") is None else given["maxval"]
        if all(isinstance(each, int | float) for each in bounds) and bounds == (0, 1):
            value = noise  # As it is, so that the graph shows what it is compared with.
        else:
            value = argument("minval", 0) + (argument("maxval", 1) - argument("minval", 0)) * noise
        return value if drawn.dtype.is_floating else tf.cast(tf.floor(value), drawn.dtype)


def _in_graph(tensor: tf.Tensor) -> tf.Tensor:
    """A model may give a layer a constant or a variable that it holds."""
    return tensor if tf.is_symbolic_tensor(tensor) else tf.identity(tensor)


def repeats(function: Any, seed: Any) -> bool:
    """With an integer seed, Keras's functions repeat their draws each step; TensorFlow's do not."""
    return isinstance(seed, int) and function not in _TF_RANDOM
