"""Records what a piece of Keras code does while TensorFlow traces it."""

import bisect
import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.hooks import patch, repeats
from tf_impl.inspect.untraceable import NEEDS_VALUES, specs_from_running
from tf_impl.port.inventory import Inventory, custom_activation
from twinrun.shared.model.factories import users_line
from twinrun.shared.port.graph import Scope


@dataclass(frozen=True, eq=False)
class Call:
    """A call that is ported as a whole, and not by the operations inside it."""

    operation: str
    inputs: list[Any]
    keywords: dict[str, Any]
    outputs: list[tf.Tensor]
    layer: int | None
    source: str


class Recorder:
    """The calls of one trace, and the scope of each operation in its graph."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.graph = tf.compat.v1.get_default_graph()
        self.made_by: dict[Any, Call] = {}
        """By the `ref` of each of a call's outputs."""
        self.added_losses: list[tf.Tensor] = []
        self.arguments: dict[int, dict[str, Any]] = {}
        """By its number, what each call of a traced layer was given."""
        self.inside_calls: set[int] = set()
        """The positions of the operations that those calls made."""
        self._is_paused = False
        self._calls = 0
        self._starts = [0]
        self._scopes: list[Scope] = [()]

    def scope_at(self, position: int) -> Scope:
        """That of the graph's operation at this position."""
        return self._scopes[bisect.bisect_right(self._starts, position) - 1]

    @contextmanager
    def active(self, layers: list[keras.layers.Layer]) -> Iterator[None]:
        add_loss = keras.layers.Layer.add_loss

        def recording_add_loss(layer: Any, loss: Any, *args: Any, **kwargs: Any) -> None:
            if tf.compat.v1.get_default_graph() is self.graph:
                self.added_losses += tf.nest.flatten(loss)
            add_loss(layer, loss, *args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(
                mock.patch.object(keras.layers.Layer, "add_loss", recording_add_loss)
            )
            for module, name, operation in compat.PORTED_FUNCTIONS:
                patch(stack, module, name, partial(self._function, operation, vars(module)[name]))
            for layer in layers:
                patch(stack, layer, "call", partial(self._layer, layer, layer.call))
            yield

    def record(
        self,
        operation: str,
        compute: Callable[[], Any],
        inputs: list[Any],
        keywords: dict[str, Any] | None = None,
        layer: int | None = None,
        source: str = "",
    ) -> Any:
        """Returns what `compute` does, as the outputs of one call."""
        if not self._is_recording:
            return compute()
        self._is_paused = True
        start = self.graph.num_operations()
        try:
            result = tf.nest.map_structure(_distinct, compute())
        finally:
            self._is_paused = False
        self.inside_calls.update(range(start, self.graph.num_operations()))
        outputs = list(filter(tf.is_tensor, tf.nest.flatten(result)))
        call = Call(operation, inputs, keywords or {}, outputs, layer, source or users_line())
        self.made_by |= {each.ref(): call for each in outputs}
        return result

    def hole(self, reason: str, like: Any, inputs: Any = (), source: str = "") -> Any:
        """Tensors of the `TensorSpec`s in `like`, for something that cannot be ported."""

        def placeholder(spec: tf.TensorSpec) -> tf.Tensor:
            return tf.compat.v1.placeholder(spec.dtype, spec.shape)

        tensors = list(filter(tf.is_tensor, tf.nest.flatten(inputs)))
        compute = partial(tf.nest.map_structure, placeholder, like)
        return self.record("hole", compute, tensors, {"reason": reason}, source=source)

    @property
    def _is_recording(self) -> bool:
        return not self._is_paused and tf.compat.v1.get_default_graph() is self.graph

    def _function(self, operation: str, function: Any, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        # Each framework draws its own numbers.
        given = {k: v for k, v in bound.arguments.items() if k not in ("name", "seed")}
        if repeats(function, bound.arguments.get("seed")):
            given["fixed_seed"] = bound.arguments["seed"]
        first = given.pop(next(iter(given)))
        return self.record(operation, partial(function, *args, **kwargs), [first], given)

    def _layer(self, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_recording:
            return call(*args, **kwargs)
        inventory = self._inventory
        index = inventory.index_of(layer)
        source = inventory.source_of(layer)
        if operation := inventory.emitter_of(layer):
            given = compat.call_arguments(layer, args, kwargs)
            first = given.pop(next(iter(given)))
            activation = custom_activation(layer)
            with ExitStack() as stack:
                if activation:
                    patch(stack, layer, "activation", keras.activations.linear)
                compute = partial(call, *args, **kwargs)
                outputs = self.record(operation, compute, [first], given, index, source)
            return activation(outputs) if activation else outputs
        with self._inside(index), ExitStack() as stack:
            if isinstance(layer, keras.layers.RNN) and tf.nest.flatten(args)[0].shape[1]:
                patch(stack, layer, "unroll", True)  # Its cell is then called like any layer.
            self.arguments[self._calls] = compat.call_arguments(layer, args, kwargs)
            if type(layer) is keras.layers.TimeDistributed:
                call = partial(self._over_time, layer.layer)
            try:
                outputs = call(*args, **kwargs)
            except NEEDS_VALUES as error:
                frames = traceback.extract_tb(error.__traceback__)[::-1]
                source = users_line((frame.filename, frame.lineno) for frame in frames) or source
                like = specs_from_running(call, args, kwargs)
                return self.hole(_why_not_traced(error), like, [args, kwargs], source)
            # A layer that passes its input on, as in evaluation, is still called.
            passed_on = any(outputs is each for each in tf.nest.flatten(args))
            return self.record("same", lambda: outputs, [outputs]) if passed_on else outputs

    def _over_time(
        self, layer: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None
    ) -> Any:
        """`TimeDistributed` as one call on all steps, where Keras 3 makes a call for each."""
        inner = [layer, *compat.sublayers(layer, recursive=True)]
        if any(isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in inner):
            shape = inputs.shape[:2] + layer.compute_output_shape((None, *inputs.shape[2:]))[1:]
            reason = "BatchNormalization with separate statistics for each time step"
            return self.hole(reason, tf.TensorSpec(shape, inputs.dtype), inputs)
        if type(layer) is keras.layers.Dense:
            return layer.call(inputs)

        def folded(x: tf.Tensor) -> tf.Tensor:
            def compute() -> tf.Tensor:
                flat = tf.reshape(x, tf.concat([[-1], tf.shape(x)[2:]], 0))
                return tf.ensure_shape(flat, (None, *x.shape[2:]))

            return self.record("fold_time", compute, [x])

        parameters = inspect.signature(type(layer).call).parameters
        given = {"training": training, "mask": None if mask is None else folded(mask)}
        outputs = layer.call(folded(inputs), **{k: v for k, v in given.items() if k in parameters})

        def unfolded() -> tf.Tensor:
            whole = tf.reshape(outputs, tf.concat([tf.shape(inputs)[:2], tf.shape(outputs)[1:]], 0))
            return tf.ensure_shape(whole, inputs.shape[:2] + outputs.shape[1:])

        return self.record("unfold_time", unfolded, [outputs, tf.shape(inputs)[1]])

    @contextmanager
    def _inside(self, layer: int) -> Iterator[None]:
        outside = self._scopes[-1]
        self._calls += 1
        self._starts.append(self.graph.num_operations())
        self._scopes.append((*outside, (layer, self._calls)))
        try:
            yield
        finally:
            self._starts.append(self.graph.num_operations())
            self._scopes.append(outside)


def _distinct(value: Any) -> Any:
    """A call may return its input, or a tensor that another call made."""
    if not tf.is_tensor(value):
        return value
    copy = tf.identity(value)
    vars(copy).update({k: v for k, v in vars(value).items() if k in compat.LOSS_ATTRIBUTES})
    return copy


def _why_not_traced(error: Exception) -> str:
    if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
        return "Python control flow that depends on a tensor's values"
    words = str(getattr(error, "message", error)).strip().partition("\n")[0][:120]
    return f"Python code that needs a tensor's values or the batch size ({words})"
