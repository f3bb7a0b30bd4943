"""The `Observer` of a live Keras model."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog, optimizers, sampling
from tf_impl.inspect.describe import TracedModel, output_tensors, trace
from tf_impl.inspect.hooks import Hooks
from tf_impl.losses import UserLoss
from tf_impl.passes import Loss, StockPass, TrainStepPass
from tf_impl.updater import Updater, assign, to_neutral, view_of
from twinrun.shared.data.arrays import mapped, members, packed_like
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.description import Tensors
from twinrun.shared.model.gradients import StepGradients
from twinrun.shared.model.optimizer import OptimizerSettings
from twinrun.shared.parity.observer import HasAlternatives, Observation, Prediction
from twinrun.shared.parity.trace import Update
from twinrun.shared.train.plan import HostBatch


class KerasObserver(HasAlternatives):
    """Reads and probes a built model, its optimizer and its loss, whichever loop trains them.

    Like any pass in training mode, `observe` and `with_all_dropout` move the batch-norm statistics
    (`set_weights` puts them back) and advance the seeds of layers that draw their own noise.
    """

    @classmethod
    def attach(
        cls,
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        loss: Loss,
        sample: Examples,
    ) -> Self:
        """Observes a model that Keras's own step trains. `sample` is a small batch."""
        passes = StockPass(model, loss)
        return cls(passes, optimizer, trace(passes, sample))

    def __init__(
        self,
        passes: StockPass,
        optimizer: keras.optimizers.Optimizer,
        traced: TracedModel,
        follows_plan: bool = False,
    ) -> None:
        """Call this in the model's strategy scope."""
        self._model = model = passes.model
        self._passes = passes
        self._strategy = tf.distribute.get_strategy()
        self._traced = traced
        self.description = self._traced.description
        self.device_index = 0
        """Under `MirroredStrategy`, the device whose copy of each variable is read."""
        if not compat.is_built(optimizer):  # `fit` would do the same in its first step.
            optimizer.build(model.trainable_variables)
        self.updater = Updater(optimizer, self._traced.weights, follows_plan)
        self._alternative_states: dict[tuple[bool, bool], list[np.ndarray]] = {}
        self._compile()

    def read(self, variables: list[compat.Variable]) -> list[np.ndarray]:
        return [view_of(compat.device_copies(each)[self.device_index]) for each in variables]

    def weights(self) -> Tensors:
        return to_neutral(self.updater.weights, self.read)

    def set_weights(self, weights: Tensors) -> None:
        assign((variable, weights[name]) for name, (variable, _) in self.updater.weights.items())

    def optimizer_state(self) -> Tensors:
        return to_neutral(self.updater.slots, self.read)

    def optimizer_settings(self) -> dict[str, OptimizerSettings]:
        optimizer = self.updater.optimizer
        return {name: optimizers.settings(optimizer, v) for name, v in self.updater.trained.items()}

    def predict(self, batch: HostBatch) -> Prediction:
        outputs, loss = self._predict(*batch)
        return Prediction(_rows(outputs, batch), float(loss))

    def observe(self, batch: HostBatch, *, gradients: bool) -> Observation:
        activations, outputs, (loss, penalty, terms), found = self._observe(*batch, gradients)
        return Observation(
            values={name: view_of(value).ravel() for name, value in activations.items()},
            outputs=_rows(outputs, batch),
            loss=float(loss),
            penalty=float(penalty),
            terms=[(float(weight), float(value)) for weight, value in terms],
            gradients=self.updater.neutral_gradients(found).dense if found else {},
        )

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for path, sublayer in catalog.named_layers(self._model):
            if self._traced.layer_names.get(path) == (layer, layer):
                sublayer.epsilon = epsilon
        self._compile()

    def loss_of(self, outputs: Tensors, batch: HostBatch) -> float:
        described = self.description.outputs
        every_output = len(members(self._traced.output_structure)) == len(described)
        if self._traced.masked or isinstance(self._passes, TrainStepPass) or not every_output:
            return np.nan
        examples = Examples(*(mapped(tf.constant, part) for part in batch.examples))
        if type(self._passes) is not StockPass:  # It may read what the model's call leaves behind.
            self._passes.outputs(examples.inputs, training=False)
        shaped = (tf.reshape(outputs[each.name], [-1, *each.shape]) for each in described)
        nested = packed_like(self._traced.output_structure, shaped)
        return float(self._passes.loss_of(examples, nested, training=True))

    def with_all_dropout(self, batch: HostBatch) -> Tensors:
        return _rows(self._with_all_dropout(*batch), batch)

    def constrained(self, weights: Tensors) -> Tensors:
        """What the constraints make of these weights, for the trained tensors that have one."""
        found = {}
        for name, variable in self.updater.trained.items():
            if variable.constraint:
                value = variable.constraint(tf.constant(weights[name].reshape(variable.shape)))
                found[name] = np.asarray(value).reshape(weights[name].shape)
        return found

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
                compat.set_constraint(variable, None if unconstrained else constraint)
            updater.set_rate_if_planned(tf.constant(rate, tf.float64))
            given = updater.native_gradients(StepGradients(gradients.dense) if dense else gradients)
            self._strategy.run(updater.apply, (given,))
            self._alternative_states[dense, unconstrained] = self.read(state)
            alternative = Update(self.weights(), self.optimizer_state(), dense, unconstrained)
            for variable, constraint in constrained:
                compat.set_constraint(variable, constraint)
            assign(zip([*trained, *state], real_values, strict=True))
            yield alternative

    def _compile(self) -> None:
        self._observe = compat.compiled(self._recorded_pass)
        self._predict = compat.compiled(partial(self._plain_pass, training=False))
        self._with_all_dropout = compat.compiled(lambda *a: self._plain_pass(*a, training=True)[0])

    def _plain_pass(
        self, examples: Examples, masks: list[tf.Tensor], *, training: bool
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        with Hooks(self._model, sampling.shared(masks, training=training)).active():
            found = self._passes.run(examples, training=training)
        return output_tensors(found.outputs, self.description), found.total

    def _recorded_pass(self, examples: Examples, masks: list[tf.Tensor], gradients: bool) -> Any:
        """Returns the activations, the outputs, the loss with its parts, and any gradients."""
        hooks = Hooks(
            self._model, sampling.shared(masks, training=True), disable_fused_dropout=True
        )
        loss = self._passes.loss
        recording: Any = loss.recording() if isinstance(loss, UserLoss) else nullcontext([])
        with hooks.active(), recording as terms:
            found = self._passes.run(examples, training=True)
        activations = {}
        call_counts = Counter[str]()
        for call in (call for call in hooks.calls if call.path in self._traced.layer_names):
            first, last = self._traced.layer_names[call.path]
            call_counts[call.path] += 1
            suffix = f" {call_counts[call.path]}" if call_counts[call.path] > 1 else ""
            activations[f"{first}/input{suffix}"] = call.inputs[0]
            if call.before_activation is not None:
                activations[f"{last}/output{suffix}"] = call.before_activation
        return (
            activations,
            output_tensors(found.outputs, self.description),
            (found.loss, found.penalty, terms),
            self.updater.gradients(found.tape, found.total) if gradients else [],
        )


def _rows(outputs: dict[str, tf.Tensor], batch: HostBatch) -> Tensors:
    samples = len(batch.examples.arrays[0])
    return {name: value.numpy().reshape(samples, -1) for name, value in outputs.items()}
