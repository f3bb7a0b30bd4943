"""A Keras optimizer and its schedule, as the port's graph holds them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.port.functions import trace
from tf_impl.port.inventory import Inventory, plain
from twinrun.shared.port.graph import Spec

_SCHEDULE = keras.optimizers.schedules.LearningRateSchedule


def optimizer_spec(optimizer: keras.optimizers.Optimizer) -> Spec:
    name = type(optimizer).__name__
    if not compat.is_builtin(type(optimizer)) or not compat.optimizer_can_match(optimizer, []):
        return Spec(f"{type(optimizer).__module__}.{name}")
    with compat.without_rate(optimizer):
        settings = plain(optimizer.get_config())
    rate = compat.rate_source(optimizer)
    settings["learning_rate"] = 1.0 if callable(rate) else plain(np.float32(rate))
    return Spec(name, settings)


def schedule_spec(optimizer: keras.optimizers.Optimizer, inventory: Inventory) -> Spec | None:
    schedule = compat.rate_source(optimizer)
    if not callable(schedule):
        return None
    name = type(schedule).__name__
    if not isinstance(schedule, _SCHEDULE):
        return Spec("a function as the learning rate")
    if compat.is_builtin(type(schedule)):
        return Spec(name, plain(schedule.get_config()))
    inputs = {"step": tf.TensorSpec((), tf.int64)}
    return Spec(name, function=trace(lambda _, step: schedule(step), inputs, inventory))


def group_of(optimizer: keras.optimizers.Optimizer, variable: compat.Variable) -> dict[str, Any]:
    """The settings that the optimizer has for this variable alone."""
    group: dict[str, Any] = {}
    is_muon = type(optimizer).__name__ == "Muon"
    if is_muon and len(variable.shape) == 2 and compat.muon_uses_adam(optimizer, variable):
        group["use_adam"] = True
    if (optimizer.weight_decay or is_muon) and not compat.decays(optimizer, variable):
        group["weight_decay"] = 0.0
        group |= {"adam_weight_decay": 0.0} if is_muon else {}
    return group
