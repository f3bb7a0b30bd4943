"""A Keras optimizer's settings and state, in the neutral form."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl.graphs import compiled
from twinrun.shared.model.gradients import CLIPS
from twinrun.shared.model.recipe import OptimizerSpec, horizon

OPTIMIZERS = {
    "adamw": keras.optimizers.AdamW,
    "adam": keras.optimizers.Adam,
    "adadelta": keras.optimizers.Adadelta,
    "rmsprop": keras.optimizers.RMSprop,
    "sgd": keras.optimizers.SGD,
}
_SLOTS = {
    "_momentums": "momentum",
    "momentums": "momentum",
    "_velocities": "velocity",
    "_velocity_hats": "max_velocity",
    "_average_gradients": "average_gradient",
    "_accumulated_grads": "accumulated_grad",
    "_accumulated_delta_vars": "accumulated_delta",
}
_SETTINGS = (
    *("beta_1", "beta_2", "rho", "epsilon", "momentum", "nesterov", "amsgrad", "centered"),
    *CLIPS,
)


def unwrapped(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """The one that does the updating."""
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scales else optimizer


def kind_of(optimizer: keras.optimizers.Optimizer) -> str | None:
    kinds = (name for name, known in OPTIMIZERS.items() if isinstance(optimizer, known))
    return next((name.replace("adamw", "adam") for name in kinds), None)


def slots(optimizer: keras.optimizers.Optimizer, variable: keras.Variable) -> dict[str, Any]:
    if not kind_of(optimizer):
        return {}
    index = optimizer._get_variable_index(variable)
    held = [name for name in _SLOTS if getattr(optimizer, name, None)]
    return {_SLOTS[name]: getattr(optimizer, name)[index] for name in held}


def settings(optimizer: keras.optimizers.Optimizer, variable: keras.Variable) -> dict[str, Any]:
    optimizer = unwrapped(optimizer)
    decays = optimizer.weight_decay and optimizer._use_weight_decay(variable)
    return _options(optimizer) | {
        "gradient_accumulation_steps": optimizer.gradient_accumulation_steps,
        "kind": kind_of(optimizer) or type(optimizer).__name__.lower(),
        "style": "keras",
        "lr": float(keras.ops.convert_to_numpy(optimizer.learning_rate)),
        "weight_decay": optimizer.weight_decay if decays else 0.0,
        "decoupled": True,
    }


def planned_rates(optimizer: keras.optimizers.Optimizer, steps: int) -> np.ndarray:
    optimizer = unwrapped(optimizer)
    schedule = optimizer._learning_rate
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return np.full(steps + 1, keras.ops.convert_to_numpy(optimizer.learning_rate), np.float64)
    each = compiled(lambda step: tf.cast(schedule(step), tf.float64))
    every = compiled(lambda all_steps: tf.map_fn(each, all_steps, fn_output_signature=tf.float64))
    steps = max(steps, horizon(vars(schedule)))
    return np.asarray(every(tf.range(steps, dtype=optimizer.iterations.dtype)))


def spec_of(
    optimizer: keras.optimizers.Optimizer, trained: dict[str, keras.Variable], rates: np.ndarray
) -> OptimizerSpec | None:
    """None for an optimizer that `torch_impl.optimizers` lacks."""
    optimizer = unwrapped(optimizer)
    name = next((name for name, known in OPTIMIZERS.items() if type(optimizer) is known), None)
    if not name or optimizer.gradient_accumulation_steps:
        return None
    last_change = np.flatnonzero(np.diff(rates)).max(initial=-1)
    return OptimizerSpec(
        name=name,
        options=_options(optimizer) | {"weight_decay": optimizer.weight_decay or 0.0},
        rates=rates[: last_change + 2].tolist(),
        undecayed=[n for n, v in trained.items() if not optimizer._use_weight_decay(v)],
    )


def _options(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    return {name: getattr(optimizer, name) for name in _SETTINGS if hasattr(optimizer, name)}
