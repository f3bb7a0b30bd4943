"""A Keras model's layers and variables, as the port's graph lists them."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tf_impl import compat
from tf_impl.inspect import catalog
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.inspect.hooks import patch
from twinrun.shared.port import emitters
from twinrun.shared.port.emitters.activations import ACTIVATIONS
from twinrun.shared.port.graph import Kind, Layer, Value, Variable

_PROJECTIONS = ("query", "key", "value", "output")


def plain(value: Any) -> Any:
    """A setting as JSON holds it. A float32 becomes the shortest number that rounds to it."""
    if isinstance(value, np.ndarray | list | tuple):
        return list(map(plain, value)) if getattr(value, "ndim", 1) else plain(value[()])  # type: ignore[call-overload]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, tf.DType):
        return value.name
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def value_type(tensor: Any) -> Value:
    dtype = tf.as_dtype(tensor.dtype)
    kind: Kind = "bool" if dtype.is_bool else "int" if dtype.is_integer else "float"
    shape = tf.TensorShape(tensor.shape)
    return Value(tuple(shape) if shape.rank else (), kind)


class Inventory:
    """Numbers the layers of a built model, and gives each variable and constant a key."""

    def __init__(self, model: keras.Model, monitor: BuildMonitor) -> None:
        self._lines = monitor.lines
        self.live = list(
            {id(x): x for x in (model, *compat.sublayers(model, recursive=True))}.values()
        )
        self._indices = {id(layer): index for index, layer in enumerate(self.live)}
        self.live_variables = {f"weight {at}": each for at, each in enumerate(model.weights)}
        self._keys = {compat.handle_of(each): key for key, each in self.live_variables.items()}
        self.arrays = {key: np.asarray(each.numpy()) for key, each in self.live_variables.items()}
        owners = {id(weight): at for at, layer in enumerate(self.live) for weight in _own(layer)}
        self.variables = {
            key: Variable(
                name=_attribute_name(self.live[owners[id(each)]], each) or compat.role_of(each),
                layer=owners[id(each)],
                value=value_type(each),
            )
            for key, each in self.live_variables.items()
        }
        self._inside_emitted = {
            self.index_of(inner)
            for layer in self.live
            if self.emitter_of(layer)
            for inner in (layer, *compat.sublayers(layer, recursive=True))
        }
        self._names = {
            id(child): name
            for parent in self.live
            if not compat.is_builtin(type(parent))
            for child in compat.sublayers(parent, recursive=False)
            if (name := _attribute_name(parent, child))
        }

    def index_of(self, layer: layers.Layer) -> int:
        return self._indices[id(layer)]

    def source_of(self, layer: layers.Layer) -> str:
        return self._lines.get(id(layer), "")

    def has_emitter(self, layer: int | None) -> bool:
        """Whether the layer, or one that holds it, is ported as a whole."""
        return layer in self._inside_emitted

    def emitter_of(self, layer: layers.Layer) -> str | None:
        """The name of the layer's emitter. None if its operations are to be traced."""
        name = type(layer).__name__
        if not (compat.is_builtin(type(layer)) and name in emitters.LAYERS):
            return None
        return None if emitters.LAYERS[name].traced_if(_settings_of(layer)) else name

    def key_of_handle(self, handle: tf.Tensor) -> str | None:
        return self._keys.get(id(handle))

    def constant(self, values: np.ndarray, name: str = "constant") -> str:
        values = np.asarray(values)
        described = f"{values.dtype} {values.shape}".encode()
        key = f"constant {hashlib.sha256(described + values.tobytes()).hexdigest()[:16]}"
        self.arrays[key] = values
        constant = Variable(name=name, layer=None, value=value_type(values), is_constant=True)
        self.variables.setdefault(key, constant)
        return key

    def described_layers(self) -> list[Layer]:
        return list(map(self._described, self.live))

    def _described(self, layer: layers.Layer) -> Layer:
        builtin = compat.is_builtin(type(layer))
        is_wrapper = isinstance(layer, layers.TimeDistributed)
        described = Layer(
            name=self._names.get(id(layer), layer.name),
            class_name=type(layer).__name__,
            inline=builtin
            and not isinstance(layer, keras.Model)
            and (is_wrapper or not layer.weights),
            functional=builtin and isinstance(layer, keras.Model),
        )
        if not (builtin and self.has_emitter(self.index_of(layer))):
            numbers = {k: v for k, v in vars(layer).items() if type(v) in (int, float)}
            return replace(described, settings=numbers)
        variables = {compat.role_of(each): each for each in _own(layer)}
        settings = _settings_of(layer)
        parts = catalog.cells_of(layer)
        if isinstance(layer, layers.Bidirectional):
            parts = [layer.forward_layer, layer.backward_layer]
        elif isinstance(layer, layers.MultiHeadAttention):
            for name in _PROJECTIONS:
                dense = compat.attribute(layer, f"{name}_dense")
                variables |= {f"{name}/{compat.role_of(each)}": each for each in dense.weights}
        keys = {role: self._keys[compat.handle_of(each)] for role, each in variables.items()}
        if isinstance(layer, layers.Normalization):  # Given values are no variables.
            roles = ("mean", "variance")
            keys = {role: self.constant(np.array(getattr(layer, role)), role) for role in roles}
        return replace(
            described, settings=settings, variables=keys, parts=list(map(self.index_of, parts))
        )


def custom_activation(layer: layers.Layer) -> Callable[..., Any] | None:
    """A layer's last activation, if it has no emitter, as the user's own have none."""
    activation = catalog.fused_activation(layer)
    if activation is None:
        return None
    name = getattr(activation, "__name__", "")
    is_stock = name in ACTIVATIONS and activation is getattr(keras.activations, name, None)
    return None if is_stock and name not in compat.CHANGED_ACTIVATIONS else activation


def _settings_of(layer: layers.Layer) -> dict[str, Any]:
    with ExitStack() as stack:
        if custom_activation(layer):  # It is traced after the layer.
            patch(stack, layer, "activation", keras.activations.linear)
        return dict(plain(compat.layer_config(layer)))


def _own(layer: layers.Layer) -> list[compat.Variable]:
    inner = {id(w) for each in compat.sublayers(layer, recursive=False) for w in each.weights}
    return [each for each in layer.weights if id(each) not in inner]


def _attribute_name(owner: layers.Layer, held: Any) -> str | None:
    """What the user's class calls a sublayer or a weight: `norm`, or `blocks_2` in a list."""
    for name, value in vars(owner).items():
        if not name.startswith("_"):
            if value is held:
                return str(name)
            for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
                if item is held:
                    return f"{name}_{index}"
    return None
