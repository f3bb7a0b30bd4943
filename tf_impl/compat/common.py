"""The private names that are alike in Keras 3 and Keras 2."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from twinrun.shared.errors import RunError

# Keras 3 keeps AutoGraph out of layers, so it would rewrite only twinrun's code, and slowly.
compiled = partial(tf.function, autograph=False)

# An optimizer, a slot's neutral name, the list that holds it, and the setting that turns it on.
_ADAMS = keras.optimizers.Adam, keras.optimizers.AdamW
SLOTS = [
    (_ADAMS, "momentum", "_momentums", None),
    (_ADAMS, "velocity", "_velocities", None),
    (_ADAMS, "max_velocity", "_velocity_hats", "amsgrad"),
    (keras.optimizers.RMSprop, "momentum", "_momentums", "momentum"),
    (keras.optimizers.RMSprop, "velocity", "_velocities", None),
    (keras.optimizers.RMSprop, "average_gradient", "_average_gradients", "centered"),
    (keras.optimizers.Adadelta, "accumulated_grad", "_accumulated_grads", None),
    (keras.optimizers.Adadelta, "accumulated_delta", "_accumulated_delta_vars", None),
    (keras.optimizers.SGD, "momentum", "momentums", "momentum"),
    (keras.optimizers.Adamax, "momentum", "_m", None),
    (keras.optimizers.Adamax, "norm", "_u", None),
    (keras.optimizers.Nadam, "momentum", "_momentums", None),
    (keras.optimizers.Nadam, "velocity", "_velocities", None),
    (keras.optimizers.Adagrad, "accumulator", "_accumulators", None),
    (keras.optimizers.Optimizer, "average", "_model_variables_moving_average", "use_ema"),
    (
        keras.optimizers.Optimizer,
        "gradient_accumulator",
        "_accumulated_gradients",
        "gradient_accumulation_steps",
    ),
]


def private(owner: Any, name: str) -> Any:
    try:
        return sys.modules[name] if owner is sys.modules else getattr(owner, name)
    except (AttributeError, KeyError) as error:
        raise RunError(
            f"twinrun needs the private name `{name}`, which Keras {keras.__version__} with "
            f"TensorFlow {tf.__version__} does not have. Install earlier versions of both."
        ) from error


inbound_nodes = partial(private, name="_inbound_nodes")  # A layer's calls in functional models.
step_counter = partial(private, name="_iterations")  # `iterations` leaves out accumulation steps.
rate_source = partial(private, name="_learning_rate")  # A variable, a schedule or a function.


def is_builtin(thing: Any) -> bool:
    """Whether a class or function is Keras's own."""
    return str(thing.__module__).startswith(f"{keras.__name__}.")


def sublayers(layer: keras.layers.Layer, *, recursive: bool) -> list[keras.layers.Layer]:
    return list(private(layer, "_flatten_layers")(include_self=False, recursive=recursive))


def read_only_inputs(op: tf.Operation) -> list[int] | None:
    """Which variables a call of a function or a branch only reads. None for any other op."""
    name = "_read_only_resource_inputs"
    return list(op.get_attr(name)) if name in op.node_def.attr else None


def wrapped_function(loss: keras.losses.Loss) -> tuple[Any, dict[str, Any]]:
    """The function inside a `LossFunctionWrapper`, and its keyword arguments."""
    return private(loss, "fn"), dict(private(loss, "_fn_kwargs"))


def cast_with_logits(outputs: tf.Tensor, dtype: str) -> tf.Tensor:
    """Casts a tensor and the logits that a softmax or sigmoid leaves on it for the loss."""
    private(keras.activations.sigmoid(tf.zeros(())), "_keras_logits")  # Raises if it was renamed.
    cast = tf.cast(outputs, dtype)
    if hasattr(outputs, "_keras_logits"):
        cast._keras_logits = tf.cast(outputs._keras_logits, dtype)
    return cast


def slots_at(optimizer: keras.optimizers.Optimizer, index: Callable[[], int]) -> dict[str, Any]:
    """The optimizer's state for the variable at `index()`, as far as it has neutral names."""
    return {
        slot: private(optimizer, attribute)[index()]
        for kind, slot, attribute, setting in SLOTS
        if isinstance(optimizer, kind) and (setting is None or getattr(optimizer, setting, None))
    }


def decays(optimizer: keras.optimizers.Optimizer, variable: Any) -> bool:
    return bool(private(optimizer, "_use_weight_decay")(variable))


def copy_decay_exclusions(source: Any, target: Any) -> None:
    """Carries over the effect of `exclude_from_weight_decay`, which `get_config` leaves out."""
    target.exclude_from_weight_decay()  # The attributes exist only after this call.
    private(target, "_exclude_from_weight_decay")
    for name in [name for name in vars(target) if name.startswith("_exclude_from_weight_decay")]:
        vars(target)[name] = vars(source).get(name, vars(target)[name])
