"""How each of a Keras model's weights starts, and what training does to it besides the update."""

import math
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import initializers

from tf_impl import compat
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.port.functions import trace
from tf_impl.port.inventory import Inventory, plain
from twinrun.shared.port.graph import Spec, Variable

_TRUNCATED_DEVIATION = 0.87962566103423978
"""That of a standard normal distribution that is cut off at 2."""
_WITH_EMITTERS = ("L1", "L2", "L1L2", "MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm")


def described_weights(
    inventory: Inventory, monitor: BuildMonitor, *, from_file: bool
) -> dict[str, Variable]:
    """`inventory.variables`, completed. A file's trained weights keep their initializers."""
    described = {}
    for key, live in inventory.live_variables.items():
        variable = inventory.variables[key]
        assert variable.layer is not None
        owner = inventory.live[variable.layer]
        keeps_values = not owner.trainable if from_file else monitor.was_assigned(live)
        given = monitor.arguments_of(live)
        keeps_values |= not given  # It was not made by `add_weight`.
        trainable = bool(live.trainable and owner.trainable)
        regularizer = getattr(live, "regularizer", None) or given.get("regularizer")
        described[key] = replace(
            variable,
            trainable=trainable,
            initializer=None if keeps_values else _initializer(given.get("initializer"), live),
            regularizer=_function(regularizer, live, inventory) if trainable else None,
            constraint=_function(live.constraint, live, inventory) if trainable else None,
        )
    return described


def _function(given: Any, variable: compat.Variable, inventory: Inventory) -> Spec | None:
    """A regularizer or a constraint."""
    if given is None:
        return None
    given = keras.regularizers.get(given) if isinstance(given, str) else given
    name = getattr(given, "__name__", type(given).__name__)
    if name in _WITH_EMITTERS and compat.is_builtin(type(given)):
        settings = given.get_config().items()
        return Spec(name, {k: plain(np.float32(v) if type(v) is float else v) for k, v in settings})
    inputs = {"weight": tf.TensorSpec(variable.shape, variable.dtype)}
    return Spec(name, function=trace(lambda _, weight: given(weight), inputs, inventory))


def _initializer(given: Any, variable: compat.Variable) -> Spec | None:
    """The distribution, with its scale worked out for this weight. None if it is unknown."""
    shape = tuple(variable.shape)
    is_float = tf.as_dtype(variable.dtype).is_floating
    initializer = initializers.get(given or ("glorot_uniform" if is_float else "zeros"))
    if compat.is_builtin(type(initializer)):
        if isinstance(initializer, initializers.VarianceScaling):
            return _variance_scaling(initializer, shape)
        settings = plain(initializer.get_config())
        name = type(initializer).__name__
        if name in ("RandomUniform", "RandomNormal", "TruncatedNormal", "Orthogonal"):
            return Spec(name, {key: value for key, value in settings.items() if key != "seed"})
    values = np.asarray(initializer(shape, dtype=variable.dtype))
    if values.size > 1 or isinstance(
        initializer, initializers.Zeros | initializers.Ones | initializers.Constant
    ):
        if (values == values.flat[0]).all():
            return Spec("Constant", {"value": plain(values.flat[0])})
        if np.array_equal(values, np.repeat([0, 1, 0, 0], values.size // 4)):
            return Spec("UnitForgetBias")
    return None


def _variance_scaling(initializer: initializers.VarianceScaling, shape: tuple[int, ...]) -> Spec:
    inputs = getattr(initializer, "input_axes", None)
    outputs = getattr(initializer, "output_axes", None)
    if inputs is not None and outputs is not None:
        fans = [math.prod(shape[axis] for axis in axes) for axes in (inputs, outputs)]
    elif len(shape) < 2:
        fans = [math.prod(shape)] * 2
    else:
        fans = [size * math.prod(shape[:-2]) for size in shape[-2:]]
    fan = {"fan_in": fans[0], "fan_out": fans[1], "fan_avg": sum(fans) / 2}[initializer.mode]
    deviation = math.sqrt(initializer.scale / max(1, fan))
    scaling = {"scale": plain(initializer.scale), "mode": initializer.mode}
    if initializer.distribution == "uniform":
        limit = math.sqrt(3) * deviation
        return Spec("RandomUniform", {"minval": -limit, "maxval": limit} | scaling)
    if initializer.distribution == "untruncated_normal":
        return Spec("RandomNormal", {"mean": 0.0, "stddev": deviation} | scaling)
    return Spec(
        "TruncatedNormal", {"mean": 0.0, "stddev": deviation / _TRUNCATED_DEVIATION} | scaling
    )
