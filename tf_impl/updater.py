"""An optimizer with the variables that it updates, and their state in the neutral form."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect.catalog import Weights
from tf_impl.inspect.optimizers import kind_of
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import SparseRows, StepGradients
from twinrun.shared.model.optimizer import AVERAGE
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.checkpoints import require_same_optimizer

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Read = Callable[[list[compat.Variable]], Sequence[np.ndarray]]
"""Fetches the values of variables, from a local device or a parameter server."""


class Updater:
    """Computes and applies gradients for some weights. Its optimizer must be built.

    With `follows_plan`, twinrun sets each step's learning rate. `prefix` starts the checkpoint
    names of the optimizer's variables that have no neutral name.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        weights: Weights,
        follows_plan: bool,
        prefix: str = "tf",
    ) -> None:
        self.optimizer = optimizer
        self.weights = weights
        self._follows_plan = follows_plan
        self.trained = {name: v for name, (v, _) in weights.items() if v.trainable}
        self.densified: set[str] = set()
        """The weights whose sparse gradients are made dense before the optimizer gets them."""
        self._unconnected: set[str] = set()
        self._native_kind = f"Keras's {type(optimizer).__name__}"
        self.kind = kind_of(optimizer) or self._native_kind
        self.slots: Weights = {
            f"{name}/{slot}": (value, weights[name][1])
            for name, variable in self.trained.items()
            for slot, value in compat.slots(optimizer, variable).items()
        }
        known = [compat.step_counter(optimizer), compat.rate_source(optimizer)]
        known += [variable for variable, _ in self.slots.values()]
        self._numbered = {f"{prefix}/optimizer/{i}": v for i, v in enumerate(optimizer.variables)}
        self.native: Weights = {
            name: (variable, tuple(variable.shape))
            for name, variable in self._numbered.items()
            if not any(variable is each for each in known)
        }

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor) -> list[Gradient]:
        """Gives zeros for a weight that the loss does not reach. Like `fit`, `apply` skips it."""
        sources = {name: compat.value_of(variable) for name, variable in self.trained.items()}
        found = tape.gradient(loss, sources)
        self._unconnected.update(name for name in found if found[name] is None)
        for name in self.densified - self._unconnected:
            found[name] = tf.convert_to_tensor(found[name])
        return [tf.zeros_like(v) if found[n] is None else found[n] for n, v in sources.items()]

    def neutral_gradients(self, gradients: list[Gradient]) -> StepGradients:
        result = StepGradients({})
        for name, gradient in zip(self.trained, gradients, strict=True):
            _, shape = self.weights[name]
            result.dense[name] = view_of(gradient).reshape(shape)
            if isinstance(gradient, tf.IndexedSlices):
                indices = gradient.indices.numpy().astype(np.int64)
                result.sparse[name] = SparseRows(indices, gradient.values.numpy())
        return result

    def native_gradients(self, gradients: StepGradients) -> list[Gradient]:
        def convert(name: str, shape: tuple[int, ...]) -> Gradient:
            if not (rows := gradients.sparse.get(name)):
                return tf.constant(gradients.dense[name].reshape(shape))
            values = tf.constant(rows.values.reshape(-1, *shape[1:]))
            return tf.IndexedSlices(values, tf.constant(rows.indices), tf.constant(shape, tf.int64))

        return [convert(name, tuple(variable.shape)) for name, variable in self.trained.items()]

    def set_rate_if_planned(self, planned: tf.Tensor) -> tf.Tensor:
        """Sets the planned learning rate, if it is followed. Returns the next update's rate."""
        if not self._follows_plan:
            return tf.cast(compat.current_rate(self.optimizer), tf.float64)
        self.optimizer.learning_rate = tf.cast(planned, keras.backend.floatx())
        return planned

    def apply(self, gradients: list[Gradient]) -> None:
        optimizer = self.optimizer
        if compat.scales_loss(optimizer):
            # `fit` scales the loss, and the optimizer divides the gradients again.
            scale = optimizer.scale_loss(tf.ones((), keras.backend.floatx()))
            gradients = [tf.math.scalar_mul(tf.cast(scale, g.dtype), g) for g in gradients]
        compat.start_averages(optimizer, list(self.trained.values()))
        pairs = zip(gradients, self.trained.items(), strict=True)
        optimizer.apply_gradients([(g, v) for g, (n, v) in pairs if n not in self._unconnected])

    def finalize(self) -> None:
        """With `use_ema`, replaces the weights with their averages, as `fit` does at its end."""
        optimizer = compat.unwrapped(self.optimizer)
        # The averages are zero until the first step.
        if optimizer.use_ema and int(compat.step_counter(optimizer).numpy()):
            for variable in self.trained.values():
                variable.assign(compat.slots(optimizer, variable)[AVERAGE])

    def completed(self, state: TrainingState) -> TrainingState:
        """Adds to a checkpoint's state what this optimizer needs and can work out from it."""
        # An older checkpoint holds some slots, or all, under their variables' numbers.
        saved = {id(v): state.native[n] for n, v in self._numbered.items() if n in state.native}
        slots = {name: saved[id(v)] for name, (v, _) in self.slots.items() if id(v) in saved}
        kind = self.kind if state.optimizer_kind == self._native_kind else state.optimizer_kind
        value = compat.derived_state(self.optimizer, state.step)
        derived = {} if value is None else dict.fromkeys(self.native, value)
        return replace(
            state,
            optimizer=slots | state.optimizer,
            optimizer_kind=kind,
            native=derived | state.native,
        )


def view_of(value: Gradient | tf.Variable) -> np.ndarray:
    """A read-only array on the tensor's own memory. TensorFlow copies before it writes to that."""
    return np.asarray(tf.convert_to_tensor(value))


def assign(pairs: Iterable[tuple[compat.Variable, Any]]) -> None:
    for variable, value in pairs:
        dtype = tf.as_dtype(variable.dtype).as_numpy_dtype
        variable.assign(np.reshape(value, tuple(variable.shape)).astype(dtype, copy=False))


def to_neutral(variables: Weights, read: Read) -> Tensors:
    values = read([variable for variable, _ in variables.values()])
    pairs = zip(variables.items(), values, strict=True)
    return {name: np.reshape(value, shape) for (name, (_, shape)), value in pairs}


def state_of(updaters: list[Updater], step: int, read: Read) -> TrainingState:
    weights, slots, native = (to_neutral(part, read) for part in _variables(updaters))
    return TrainingState(step, weights, slots, updaters[0].kind, native)


def assignments(updaters: list[Updater], state: TrainingState) -> list[tuple[compat.Variable, Any]]:
    """Pairs each variable with the value that restores `state`."""
    for updater in updaters:
        state = updater.completed(state)
    weights, slots, native = _variables(updaters)
    complete = native.keys() <= state.native.keys()
    require_same_optimizer(state, updaters[0].kind, set(slots) if complete else None)
    saved = state.weights | state.optimizer | state.native
    pairs = [(variable, saved[name]) for name, (variable, _) in (weights | slots | native).items()]
    return pairs + [(compat.step_counter(updater.optimizer), state.step) for updater in updaters]


def _variables(updaters: list[Updater]) -> list[Weights]:
    """The weights, the slots and the native state, each merged over the updaters."""
    parts = zip(*((each.weights, each.slots, each.native) for each in updaters), strict=True)
    return [{name: weight for shard in part for name, weight in shard.items()} for part in parts]
