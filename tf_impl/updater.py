"""An optimizer with the variables that it updates, and their state in the neutral form."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import gradients as sparse
from tf_impl.inspect import optimizers as optimizer_state
from tf_impl.inspect.catalog import Weight
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.checkpoints import require_same_optimizer

Read = Callable[[list[keras.Variable]], Sequence[np.ndarray]]


class Updater:
    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        weights: dict[str, Weight],
        follows_plan: bool,
        tag: str = "tf",
    ) -> None:
        """`tag` starts the names of the state that has no neutral form."""
        self._follows_plan, self.weights = follows_plan, weights
        self.trained = {name: v for name, (v, _) in weights.items() if v.trainable}
        self.unconnected: set[str] = set()
        """The tensors that no gradient reaches. `fit` skips them, so they do not decay."""
        self.optimizer = optimizer
        optimizer.build(list(self.trained.values()))
        self.kind = optimizer_state.kind_of(optimizer) or f"Keras's {type(optimizer).__name__}"
        self.slots: dict[str, Weight] = {
            f"{name}/{slot}": (value, weights[name][1])
            for name, variable in self.trained.items()
            for slot, value in optimizer_state.slots(optimizer, variable).items()
        }
        known = (
            optimizer._iterations,
            optimizer._learning_rate,
            *(v for v, _ in self.slots.values()),
        )
        self.own: dict[str, Weight] = {
            f"{tag}/optimizer/{index}": (variable, variable.shape)
            for index, variable in enumerate(optimizer.variables)
            if not any(variable is each for each in known)
        }

    def take_rate(self, planned: tf.Tensor) -> tf.Tensor:
        """The rate of the coming update: the plan's, unless the optimizer is a user's."""
        if not self._follows_plan:
            return tf.cast(self.optimizer.learning_rate, tf.float64)
        self.optimizer.learning_rate = tf.cast(planned, keras.config.floatx())
        return planned

    def listed(self, gradients: StepGradients) -> list[sparse.Gradient]:
        """As `apply` takes them."""
        return [
            sparse.from_rows(gradients.sparse[name], tuple(variable.shape))
            if name in gradients.sparse
            else tf.constant(gradients.dense[name].reshape(variable.shape))
            for name, variable in self.trained.items()
        ]

    def apply(self, gradients: list[sparse.Gradient]) -> None:
        optimizer = self.optimizer
        if optimizer.loss_scale_factor or optimizer is not optimizer_state.unwrapped(optimizer):
            # `fit` scales the loss, and the optimizer divides the gradients again.
            scale = optimizer.scale_loss(tf.ones((), keras.config.floatx()))
            gradients = [sparse.scaled(gradient, scale) for gradient in gradients]
        pairs = zip(gradients, self.trained.items(), strict=True)
        optimizer.apply_gradients([(g, v) for g, (n, v) in pairs if n not in self.unconnected])


def assign(variable: keras.Variable, value: Any) -> None:
    variable.assign(np.reshape(value, variable.shape).astype(variable.dtype, copy=False))


def state_of(updaters: list[Updater], step: int, read: Read) -> TrainingState:
    weights, slots, own = (neutral(_joined(updaters, part), read) for part in _PARTS)
    return TrainingState(step, weights, slots, updaters[0].kind, own)


def assignments(updaters: list[Updater], state: TrainingState) -> list[tuple[keras.Variable, Any]]:
    """What to give each variable, to restore `state`."""
    weights, slots, own = (_joined(updaters, part) for part in _PARTS)
    fits = own.keys() <= state.own.keys()
    require_same_optimizer(state, updaters[0].kind, set(slots) if fits else None)
    saved = state.weights | state.optimizer | state.own
    return [
        *((v, saved[name].reshape(v.shape)) for name, (v, _) in (weights | slots | own).items()),
        *((updater.optimizer._iterations, state.step) for updater in updaters),
    ]


def neutral(variables: dict[str, Weight], read: Read) -> dict[str, np.ndarray]:
    values = read([variable for variable, _ in variables.values()])
    pairs = zip(variables.items(), values, strict=True)
    return {name: np.reshape(value, shape) for (name, (_, shape)), value in pairs}


_PARTS = ("weights", "slots", "own")


def _joined(updaters: list[Updater], part: str) -> dict[str, Weight]:
    return {name: held for each in updaters for name, held in getattr(each, part).items()}
