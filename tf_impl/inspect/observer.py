"""The `Observer` of a live Keras model."""

import itertools
from collections import Counter
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog, optimizers
from tf_impl.inspect.describe import TracedModel, trace
from tf_impl.inspect.hooks import HookedModel, masked_dropout
from tf_impl.objective import Loss, regularization
from tf_impl.updater import Updater, assign, to_neutral
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.parity.observer import HasAlternatives, Observation
from twinrun.shared.parity.trace import Update
from twinrun.shared.train.plan import Batch


class KerasObserver(HasAlternatives):
    """Reads and probes a built model, its optimizer and its loss, whichever loop trains them.

    Like any pass in training mode, `observe` and `with_all_dropout` move the batch-norm statistics
    (`set_weights` puts them back) and advance the seeds of layers that draw their own noise.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer,
        loss: Loss,
        sample: np.ndarray | TracedModel,
        follows_plan: bool = False,
    ) -> None:
        """`sample` is a batch of inputs, or its trace. Call this in the model's strategy scope."""
        self._model = model
        self._loss = loss
        self._strategy = tf.distribute.get_strategy()
        self._traced = sample if isinstance(sample, TracedModel) else trace(model, sample, {})
        self.description = self._traced.description
        self.device_index = 0
        """Under `MirroredStrategy`, the device whose copy of each variable is read."""
        if not optimizer.built:  # `fit` would do the same in its first step.
            optimizer.build(model.trainable_variables)
        self.updater = Updater(optimizer, self._traced.weights, follows_plan)
        self._alternative_states: dict[tuple[bool, bool], list[np.ndarray]] = {}
        self._compile()

    def read(self, variables: list[keras.Variable]) -> list[np.ndarray]:
        return [compat.device_copies(each)[self.device_index].numpy() for each in variables]

    def weights(self) -> Tensors:
        return to_neutral(self.updater.weights, self.read)

    def set_weights(self, weights: Tensors) -> None:
        assign((variable, weights[name]) for name, (variable, _) in self.updater.weights.items())

    def optimizer_state(self) -> Tensors:
        return to_neutral(self.updater.slots, self.read)

    def optimizer_settings(self) -> dict[str, OptimizerSettings]:
        optimizer = self.updater.optimizer
        return {name: optimizers.settings(optimizer, v) for name, v in self.updater.trained.items()}

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(self._predict(inputs))

    def observe(self, batch: Batch, *, gradients: bool) -> Observation:
        arrays = batch.inputs, batch.targets, batch.masks
        activations, outputs, loss, found = self._observe(*arrays, gradients)
        flat = {name: value.numpy().ravel() for name, value in activations.items()}
        dense = self.updater.neutral_gradients(found).dense if found else {}
        return Observation(flat, outputs.numpy(), float(loss), dense)

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for path, sublayer in catalog.named_layers(self._model):
            if self._traced.layer_names.get(path) == (layer, layer):
                sublayer.epsilon = epsilon
        self._compile()

    def loss_of(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        if self._traced.masked:
            return np.nan
        shaped = tf.reshape(outputs, [-1, *self.description.output_shape])
        return float(self._loss(tf.constant(targets), shaped))

    def with_all_dropout(self, inputs: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        return np.asarray(self._with_all_dropout(inputs, masks))

    def alternatives(self, gradients: StepGradients, rate: float) -> Iterator[Update]:
        """Makes each update on the real variables and optimizer, then puts their values back."""
        updater = self.updater
        trained = list(updater.trained.values())
        state = updater.optimizer.variables
        constrained = [(each, each.constraint) for each in trained if each.constraint]
        choices = ([False, True] if each else [False] for each in (gradients.sparse, constrained))
        _, *variants = itertools.product(*choices)  # The first is Keras's real update.
        for dense, unconstrained in variants:
            real_values = self.read([*trained, *state])
            if (dense, unconstrained) in self._alternative_states:
                assign(zip(state, self._alternative_states[dense, unconstrained], strict=True))
            for variable, constraint in constrained:
                variable.constraint = None if unconstrained else constraint
            updater.set_rate_if_planned(tf.constant(rate, tf.float64))
            given = updater.native_gradients(StepGradients(gradients.dense) if dense else gradients)
            self._strategy.run(updater.apply, (given,))
            self._alternative_states[dense, unconstrained] = self.read(state)
            alternative = Update(self.weights(), self.optimizer_state(), dense, unconstrained)
            for variable, constraint in constrained:
                variable.constraint = constraint
            assign(zip([*trained, *state], real_values, strict=True))
            yield alternative

    def _compile(self) -> None:
        self._observe = compat.compiled(self._recorded_pass)
        self._predict = compat.compiled(lambda inputs: self._model(inputs, training=False))
        self._with_all_dropout = compat.compiled(
            lambda x, masks: HookedModel(self._model, masked_dropout(masks))(x, training=True)
        )

    def _recorded_pass(
        self, inputs: tf.Tensor, targets: tf.Tensor, masks: list[tf.Tensor], gradients: bool
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        hooked = HookedModel(self._model, masked_dropout(masks), disable_fused_dropout=True)
        with tf.GradientTape() as tape:
            outputs = hooked(inputs, training=True)
            loss = self._loss(targets, outputs)
            total = loss + regularization(self._model)
        activations = {}
        call_counts = Counter[str]()
        for call in (call for call in hooked.calls if call.path in self._traced.layer_names):
            first, last = self._traced.layer_names[call.path]
            call_counts[call.path] += 1
            suffix = f" {call_counts[call.path]}" if call_counts[call.path] > 1 else ""
            activations[f"{first}/input{suffix}"] = call.inputs[0]
            if call.before_activation is not None:
                activations[f"{last}/output{suffix}"] = call.before_activation
        return activations, outputs, loss, self.updater.gradients(tape, total) if gradients else []
