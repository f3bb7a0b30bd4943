"""A Keras optimizer's settings and state, in the neutral form."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Nadam, RMSprop

from tf_impl import compat
from tf_impl.compat import compiled, unwrapped
from twinrun.shared.model.optimizer import AVERAGING, CLIPS, OptimizerSettings
from twinrun.shared.model.recipe import OptimizerSpec, schedule_length

OPTIMIZERS = {
    each.__name__.lower(): each
    for each in (Adam, AdamW, Adamax, Nadam, Adadelta, Adagrad, RMSprop, SGD)
}
_SETTINGS = (
    *("beta_1", "beta_2", "rho", "epsilon", "momentum", "nesterov", "amsgrad", "centered"),
    *("initial_accumulator_value", "gradient_accumulation_steps", *CLIPS),
)


def kind_of(optimizer: keras.optimizers.Optimizer) -> str | None:
    """The name of its update formula, if known. `AdamW` has `adam`."""
    kind = next((name for name, known in OPTIMIZERS.items() if isinstance(optimizer, known)), None)
    return "adam" if kind == "adamw" else kind


def settings(optimizer: keras.optimizers.Optimizer, variable: compat.Variable) -> OptimizerSettings:
    optimizer = unwrapped(optimizer)
    decays = optimizer.weight_decay and compat.decays(optimizer, variable)
    options = _options(optimizer)
    options["weight_decay"] = optimizer.weight_decay if decays else 0.0
    kind = kind_of(optimizer) or type(optimizer).__name__.lower()
    rate = float(np.asarray(compat.current_rate(optimizer)))
    return OptimizerSettings(kind=kind, follows="keras", lr=rate, decoupled=True, options=options)


def planned_rates(optimizer: keras.optimizers.Optimizer, steps: int) -> np.ndarray:
    """The learning rate of each step. A schedule is followed to its end, even past `steps`.

    A schedule counts every step, also those in which the optimizer only accumulates.
    """
    optimizer = unwrapped(optimizer)
    schedule = compat.rate_source(optimizer)
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        return np.full(steps + 1, np.asarray(compat.current_rate(optimizer)), np.float64)
    rate_at = compiled(lambda step: tf.cast(schedule(step), tf.float64))
    rates_at = compiled(lambda numbers: tf.map_fn(rate_at, numbers, fn_output_signature=tf.float64))
    steps = max(steps, schedule_length(vars(schedule)))
    return np.asarray(rates_at(tf.range(steps, dtype=optimizer.iterations.dtype)))


def spec_of(
    optimizer: keras.optimizers.Optimizer, trained: dict[str, compat.Variable], rates: np.ndarray
) -> OptimizerSpec | None:
    """What PyTorch needs to repeat the optimizer. None if `torch_impl.optimizers` lacks it."""
    optimizer = unwrapped(optimizer)
    name = next((name for name, known in OPTIMIZERS.items() if type(optimizer) is known), None)
    if not name or not compat.optimizer_can_match(optimizer, list(trained)):
        return None
    last_change = np.flatnonzero(np.diff(rates)).max(initial=-1)
    return OptimizerSpec(
        name=name,
        options=_options(optimizer) | {"weight_decay": optimizer.weight_decay or 0.0},
        rates=rates[: last_change + 2].tolist(),
        undecayed=[n for n, v in trained.items() if not compat.decays(optimizer, v)],
    )


def _options(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    keys = _SETTINGS + (AVERAGING if optimizer.use_ema else ())
    return {key: getattr(optimizer, key) for key in keys if hasattr(optimizer, key)}
