"""Every private name of Keras and TensorFlow that twinrun uses. A missing one raises."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

from twinrun.shared.errors import RunError

# Keras 3 keeps AutoGraph out of layers, so it would rewrite only twinrun's code, and slowly.
compiled = partial(tf.function, autograph=False)

# An optimizer, a slot's neutral name, the list that holds it, and the setting that turns it on.
_SLOTS = [
    (keras.optimizers.Adam, "momentum", "_momentums", None),
    (keras.optimizers.Adam, "velocity", "_velocities", None),
    (keras.optimizers.Adam, "max_velocity", "_velocity_hats", "amsgrad"),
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
    (keras.Optimizer, "average", "_model_variables_moving_average", "use_ema"),
    (
        keras.Optimizer,
        "gradient_accumulator",
        "_accumulated_gradients",
        "gradient_accumulation_steps",
    ),
]


def _get(owner: Any, name: str) -> Any:
    try:
        return sys.modules[name] if owner is sys.modules else getattr(owner, name)
    except (AttributeError, KeyError) as error:
        raise RunError(
            f"twinrun needs the private name `{name}`, which Keras {keras.__version__} with "
            f"TensorFlow {tf.__version__} does not have. Install earlier versions of both."
        ) from error


backend_random = _get(_get(sys.modules, "keras.src.backend"), "random")  # Layers call its dropout.
dtype_policies = _get(sys.modules, "keras.src.dtype_policies")  # Layers call its `get`.
LossFunctionWrapper = _get(_get(sys.modules, "keras.src.losses.losses"), "LossFunctionWrapper")
CompileLoss = _get(_get(sys.modules, "keras.src.trainers.compile_utils"), "CompileLoss")
COMPILED_LOSS = "_compile_loss"
Node = _get(_get(sys.modules, "keras.src.ops.node"), "Node")  # One call in a functional model.
compute_loss = partial(_get, name="_compute_loss")  # Passes `training` if the override takes it.
mask_of = _get(_get(sys.modules, "keras.src.backend.common.masking"), "get_keras_mask")
inbound_nodes = partial(_get, name="_inbound_nodes")  # A layer's calls in functional models.
step_counter = partial(_get, name="_iterations")  # `iterations` leaves out accumulation steps.
rate_source = partial(_get, name="_learning_rate")  # A variable, a schedule or a function.


def sublayers(layer: keras.Layer, *, recursive: bool) -> list[keras.Layer]:
    return list(_get(layer, "_flatten_layers")(include_self=False, recursive=recursive))


def device_copies(variable: keras.Variable) -> list[tf.Variable]:
    mirrored = isinstance(variable.value, tf.distribute.DistributedValues)
    return list(_get(variable.value, "values")) if mirrored else [variable.value]


def handle_of(variable: keras.Variable | tf.Variable) -> int:
    """The id of the handle by which a graph captures the variable, or its first mirrored copy."""
    value = variable.value if isinstance(variable, keras.Variable) else variable
    mirrored = isinstance(value, tf.distribute.DistributedValues)
    return id((_get(value, "values")[0] if mirrored else value).handle)


def read_only_inputs(op: tf.Operation) -> list[int] | None:
    """Which variables a call of a function or a branch only reads. None for any other op."""
    name = "_read_only_resource_inputs"
    return list(op.get_attr(name)) if name in op.node_def.attr else None


def compiled_loss(model: keras.Model) -> tuple[Any, Any]:
    """The `loss` and `loss_weights` that `compile` was given."""
    loss = _get(model, COMPILED_LOSS)
    return (_get(loss, "_user_loss"), _get(loss, "_user_loss_weights")) if loss else (None, None)


def loss_terms(loss: keras.Loss) -> list[tuple[tuple[Any, ...], keras.Loss, float]]:
    """Each term of a `CompileLoss` that has been called: its output's path, loss and weight."""
    terms = _get(loss, "_flat_losses") or ()
    return [
        (path, each, 1.0 if weight is None else float(weight)) for path, each, weight, _ in terms
    ]


@contextmanager
def recording_terms(loss: keras.Loss) -> Iterator[list[tf.Tensor]]:
    """Collects the value of each term that a `CompileLoss` computes, before its weight."""
    compute = _get(loss, "_call_loss")
    values: list[tf.Tensor] = []

    def record(*arguments: Any) -> tf.Tensor:
        values.append(compute(*arguments))
        return values[-1]

    with patch.object(loss, "_call_loss", record):
        yield values


def wrapped_function(loss: keras.Loss) -> tuple[Any, dict[str, Any]]:
    """The function inside a `LossFunctionWrapper`, and its keyword arguments."""
    return _get(loss, "fn"), dict(_get(loss, "_fn_kwargs"))


def cast_with_logits(outputs: tf.Tensor, dtype: str) -> tf.Tensor:
    """Casts a tensor and the logits that a softmax or sigmoid leaves on it for the loss."""
    _get(keras.activations.sigmoid(tf.zeros(())), "_keras_logits")  # Raises if it was renamed.
    cast = tf.cast(outputs, dtype)
    if hasattr(outputs, "_keras_logits"):
        cast._keras_logits = tf.cast(outputs._keras_logits, dtype)
    return cast


def slots(optimizer: keras.Optimizer, variable: keras.Variable) -> dict[str, keras.Variable]:
    """The optimizer's state for a variable, as far as it has neutral names."""
    return {
        slot: _get(optimizer, attribute)[_get(optimizer, "_get_variable_index")(variable)]
        for kind, slot, attribute, setting in _SLOTS
        if isinstance(optimizer, kind) and (setting is None or getattr(optimizer, setting))
    }


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return bool(_get(optimizer, "_use_weight_decay")(variable))


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Carries over the effect of `exclude_from_weight_decay`, which `get_config` leaves out."""
    target.exclude_from_weight_decay()  # The attributes exist only after this call.
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        vars(target)[name] = vars(source).get(name, _get(target, name))


def disable_gradient_allreduce(optimizer: keras.Optimizer) -> None:
    """Stops the optimizer from summing gradients over a strategy's replicas."""
    _get(optimizer, "_all_reduce_sum_gradients")
    optimizer._all_reduce_sum_gradients = lambda pairs: pairs
