"""The model and optimizer that a Keras script trains, whichever loop it has."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog, optimizers
from tf_impl.recipe import changed_optimizer
from tf_impl.updater import assign
from twinrun.shared.data.arrays import mapped, members
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.advice import is_horovod_wrapper
from twinrun.shared.model.description import Tensors
from twinrun.shared.script.log import PARTS
from twinrun.shared.script.monitor import Monitor
from twinrun.shared.script.updates import UpdateProbe

_AUGMENTATIONS = ("Random", "Rand", "AugMix", "Solarization")
"""How the names of Keras's random preprocessing layers begin."""
_RANDOM_IN_TRAINING = ("Dropout", "GaussianNoise")
_REVIEW_EVERY = 16
_Schedule = keras.optimizers.schedules.LearningRateSchedule


class Training:
    """Made just before a built model's first training step."""

    def __init__(self, monitor: Monitor, model: keras.Model) -> None:
        present = tf.distribute.get_strategy()
        if tf.distribute.has_strategy() or model.distribute_strategy is not present:
            monitor.give_up("it trains under a tf.distribute strategy")
        self.monitor = monitor
        self.model = model
        self.optimizer: Any = None
        self.structure = Examples(None, None)
        """How the script nests a batch's arrays."""
        self.variables = list(model.trainable_variables)
        self.augmentation = _leading_augmentation(model)
        self.probe = UpdateProbe(
            monitor,
            lambda: [each.numpy() for each in self.variables],
            lambda values: assign(zip(self.variables, values, strict=True)),
        )
        self._initial = [(each, each.numpy()) for each in model.weights]
        layers = [model, *compat.sublayers(model, recursive=True)]
        self._trainable = [(layer, layer.trainable) for layer in layers]
        if any("SyncBatchNorm" in type(layer).__name__ for layer in layers):
            monitor.give_up("its BatchNorm is synchronized over the workers")
        self._positions = {compat.handle_of(each): at for at, each in enumerate(self.variables)}
        self._given: dict[int, np.ndarray] = {}
        self._given_rows: dict[int, np.ndarray] = {}
        self._applied = 0
        self._settings: dict[str, Any] = {}

    @property
    def steps_per_update(self) -> int:
        return getattr(compat.unwrapped(self.optimizer), "gradient_accumulation_steps", None) or 1

    @property
    def layers_with_modes(self) -> list[str]:
        """The layers that compute otherwise in training."""
        return [
            path
            for path, layer in catalog.named_layers(self.model)
            if (type(layer).__name__.endswith(_RANDOM_IN_TRAINING) and getattr(layer, "rate", True))
            or (isinstance(layer, keras.layers.BatchNormalization) and layer.trainable)
            or getattr(layer, "dropout", 0) not in (0, None)
        ]

    def position(self, variable: Any) -> int | None:
        is_variable = isinstance(variable, compat.Variable | tf.Variable)
        return self._positions.get(compat.handle_of(variable)) if is_variable else None

    def is_sparse(self, variable: Any) -> bool:
        """Whether the optimizer gets this variable's gradient as `IndexedSlices`."""
        return self.position(variable) in self._given_rows

    def use(self, optimizer: Any) -> None:
        if self.optimizer is None:
            self.optimizer = optimizer
            self._settings = _settings_of(optimizer)
            self.monitor.log.horovod_optimizer = is_horovod_wrapper(type(optimizer))
        elif optimizer is not self.optimizer:
            self.monitor.trains_again("its optimizer")

    def arrays(self, batch: Examples, *, training: bool) -> Tensors:
        """A batch by the names in the log. A model's augmentation counts as its pipeline's."""
        inputs = batch.inputs
        for layer in self.augmentation:
            inputs = layer(inputs, training=training)
        arrays = {
            f"{part} {index}": np.asarray(each)
            for part, nested in zip(PARTS, (inputs, *batch[1:]), strict=True)
            for index, each in enumerate(members(nested))
        }
        if any(each.dtype.kind not in "buif" or not each.ndim for each in arrays.values()):
            self.monitor.give_up("its batches hold text, or tensors that are ragged or nested")
        if training:
            self.structure = Examples(*(mapped(lambda _: 0, part) for part in batch))
        return arrays

    def add_gradients(self, variables: list[Any], gradients: list[Any]) -> None:
        for position, gradient in self._by_position(variables, gradients):
            self.probe.add_gradient(position, _dense(gradient))

    def add_given(self, variables: list[Any], gradients: list[Any]) -> None:
        for position, gradient in self._by_position(variables, gradients):
            self._given[position] = self._given.get(position, 0) + _dense(gradient)
            if isinstance(gradient, tf.IndexedSlices):
                self._given_rows[position] = gradient.values.numpy()

    def rate(self) -> float:
        """A schedule's rates are worked out at the end, all at once."""
        optimizer = compat.unwrapped(self.optimizer)
        if isinstance(getattr(optimizer, compat.RATE_ATTRIBUTE, None), _Schedule):
            return np.nan
        rate = optimizer.learning_rate
        return np.nan if isinstance(rate, _Schedule) else float(np.asarray(rate))

    @property
    def ends_update(self) -> bool:
        """Whether the optimizer's next call is the last of those that it accumulates."""
        return self._applied + 1 == self.steps_per_update

    def count_step(self, count: int = 1) -> None:
        """In a dry run, keeps the counter true that the script's own code may read."""
        optimizer = compat.unwrapped(self.optimizer)
        (compat.step_counter(optimizer) if compat.MAJOR == 3 else optimizer.iterations).assign_add(
            count
        )

    def applied(self, rate: float, scale: float = 1.0, count: int = 1) -> None:
        """Reports calls of the optimizer."""
        updates, self._applied = divmod(self._applied + count, self.steps_per_update)
        if updates and not self.monitor.is_dry:
            variables = enumerate(self.variables)
            given = [self._given.pop(at, np.zeros(tuple(each.shape))) for at, each in variables]
            # TensorFlow clips a sparse gradient by the norm of its rows, before they are summed.
            clipped = [self._given_rows.get(at, each) for at, each in enumerate(given)]
            self.probe.updated(given, scale, norms_of=clipped)
        elif updates and self.monitor.log.updates % _REVIEW_EVERY < updates:
            self.review()
        if updates:
            self.monitor.updated([rate], updates)

    def review(self) -> None:
        """Notices what the script has changed since its first step."""
        self.probe.check_weights()
        if any(layer.trainable != was for layer, was in self._trainable):
            self.monitor.changed("which layers it trains")
        now = _settings_of(self.optimizer) if self.optimizer else {}
        for name in (name for name in now if now[name] != self._settings.get(name)):
            self.monitor.changed(f"its optimizer's {name}")

    def rates(self) -> np.ndarray:
        observed = self.monitor.rates
        plain = self._plain_optimizer()
        if not isinstance(compat.rate_source(plain), _Schedule):
            return observed
        if len(np.unique(observed)) > 1:  # Keras 2's `decay` beside a callback.
            self.monitor.changed("a rate that also decays by itself")
        every = self.steps_per_update
        planned = optimizers.planned_rates(plain, observed.size * every)[every - 1 :: every]
        return planned[None, : observed.size if self.monitor.log.is_whole else None]

    def new_optimizer(self, changes: dict[str, Any]) -> keras.optimizers.Optimizer:
        """One like the script's, without Horovod, state or accumulation."""
        plain = self._plain_optimizer()
        if self.steps_per_update > 1:
            changes = changes | {"gradient_accumulation_steps": None}
        with compat.without_rate(plain):
            return changed_optimizer(plain, changes)

    def rewound(self) -> keras.Model:
        """The model as it was before its first step, with its augmentation left to the data."""
        for layer, was in self._trainable:
            layer.trainable = was
        assign(self._initial)
        for layer in self.augmentation:
            vars(layer)["call"] = lambda inputs, *args, **kwargs: inputs
        return self.model

    def _plain_optimizer(self) -> keras.optimizers.Optimizer:
        optimizer = compat.unwrapped(self.optimizer)
        if is_horovod_wrapper(type(optimizer)):
            wrapped: Any = type(optimizer).__mro__[1]
            optimizer = wrapped.from_config(optimizer.get_config())
        return compat.get_optimizer(optimizer, self.model)

    def _by_position(self, variables: list[Any], gradients: list[Any]) -> Iterator[tuple[int, Any]]:
        for variable, gradient in zip(variables, gradients, strict=True):
            if gradient is not None and (position := self.position(variable)) is not None:
                yield position, gradient


def _dense(gradient: Any) -> np.ndarray:
    return np.asarray(tf.convert_to_tensor(gradient))


def _settings_of(optimizer: Any) -> dict[str, Any]:
    with compat.without_rate(inner := compat.unwrapped(optimizer)):
        config = inner.get_config()
    numbers = (name for name in config if isinstance(config[name], float | np.floating))
    return {name: np.float32(config[name]) for name in numbers if name != "learning_rate"}


def _leading_augmentation(model: keras.Model) -> list[keras.layers.Layer]:
    """The preprocessing layers that the model begins with, up to the last random one."""
    leading: list[keras.layers.Layer] = []
    for _, layer in catalog.named_layers(model):
        if catalog.is_augmentation(layer):
            leading.append(layer)
        elif not isinstance(layer, keras.Model | keras.layers.InputLayer):
            break
    while leading and not type(leading[-1]).__name__.startswith(_AUGMENTATIONS):
        leading.pop()
    return leading
