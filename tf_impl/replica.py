"""One worker's Keras model, loss and optimizer, in the neutral form."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl import gradients as sparse
from tf_impl import profiling
from tf_impl.building import build_model
from tf_impl.feeding import HostFeed
from tf_impl.graphs import compiled
from tf_impl.inspect import catalog
from tf_impl.inspect import optimizers as optimizer_state
from tf_impl.inspect.alternatives import Alternatives
from tf_impl.inspect.construction import Construction
from tf_impl.inspect.describe import trace
from tf_impl.objective import DeviceBatch, Objective
from tf_impl.recipe import RecipeBuilder
from tf_impl.updater import Updater, assign, assignments, neutral, state_of
from twinrun.shared.files import replacing
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.factories import first_use
from twinrun.shared.model.gradients import StepGradients, squares_each_row
from twinrun.shared.model.info import ModelInfo, collecting_warnings
from twinrun.shared.model.state import TrainingState
from twinrun.shared.parity.bridge import Bridge
from twinrun.shared.parity.observer import Alternative, Observation
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import EvalMetrics, ReplicaSpec
from twinrun.shared.train.step import Intercept


class KerasReplica:
    def __init__(self, spec: ReplicaSpec) -> None:
        self.spec = spec
        self.copy = 0
        """Which copy of a mirrored variable is read."""
        self._construction, self._warnings = Construction(spec.config), list[str]()
        inputs, _ = spec.probe()
        hint = f"It was given {inputs.dtype} of shape {inputs.shape}; data.shape changes that."
        with self._construction.watched():
            self.model = build_model(spec)
            with first_use("The Keras model's first call", spec.config.precision, hint):
                if not all(layer.built for _, layer in catalog.known_layers(self.model)):
                    self.model(inputs, training=False)
        self.data_on_device = spec.data_on_device
        self._own_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        if spec.on_gpu:
            tf.config.experimental.enable_tensor_float_32_execution(spec.config.tf32)
        with collecting_warnings(self._warnings):
            with first_use("The Keras model's first call", spec.config.precision, hint):
                traced = trace(self.model, inputs, spec.config.model.pairs)
            self._recipe_builder = RecipeBuilder(spec, self.model)
            loss = self._recipe_builder.loss(traced.description, masked=traced.masked)
        self._traced, self.description, self._ends = traced, traced.description, traced.ends
        self.recipe = self._recipe_builder.recipe
        self.updater = Updater(
            self._recipe_builder.optimizer, traced.weights, self.recipe.follows_plan
        )
        self._alternatives = Alternatives(self.updater, self._read)
        self._rates = np.empty(0)
        self.objective = Objective(spec, self.model, self.description, loss, self.updater)
        self.statistics = [v for n, (v, _) in traced.weights.items() if n.endswith(STATISTICS)]
        self.seeds = [v for v in self.model.variables if v.name == "seed_generator_state"]
        known = {id(v) for v in (*self.seeds, *(v for v, _ in traced.weights.values()))}
        self._unnamed = {
            f"tf/model/{index}": (variable, variable.shape)
            for index, variable in enumerate(self.model.non_trainable_variables)
            if id(variable) not in known and variable.dtype != "string"
        }
        self._compile()

    @property
    def observer(self) -> Any:
        return Bridge(self)

    def info(self, *, with_spec: bool = False) -> ModelInfo:
        weights, optimizer = self.updater.weights.items(), self.updater.optimizer
        half = [name for name, (v, _) in weights if self._construction.was_half(v)]
        recipe = self.recipe
        if with_spec and recipe.sources["optimizer"] == "model":
            rates = self.planned_rates(self.spec.plan.full_steps)[0]
            optimizer_spec = optimizer_state.spec_of(optimizer, self.updater.trained, rates)
            recipe = replace(recipe, optimizer_spec=optimizer_spec)
        return ModelInfo(
            description=self.description,
            recipe=recipe,
            untrained=self.description.frozen + self._traced.unreached,
            squares_each_row=any(
                name.endswith("/embeddings") and squares_each_row(settings)
                for name, settings in self.optimizer_settings(1).items()
            ),
            loaded=[name for name, (v, _) in weights if self._construction.was_loaded(v)],
            low_precision=sorted(self._construction.low_precision),
            half_layers=sorted({n.rpartition("/")[0] for n in half}),
            averages_weights=optimizer_state.unwrapped(optimizer).use_ema,
            tf32=dict.fromkeys(("matrix products", "convolutions"), self._own_tf32),
            warnings=self._warnings,
        )

    def new_updater(self, weights: dict[str, catalog.Weight], tag: str) -> Updater:
        """For a parameter server's share of the weights."""
        return Updater(
            self._recipe_builder.another_optimizer(), weights, self.recipe.follows_plan, tag
        )

    def weights(self) -> Tensors:
        return neutral(self.updater.weights, self._read)

    def set_weights(self, weights: Tensors) -> None:
        for name, (variable, _) in self.updater.weights.items():
            assign(variable, weights[name])

    def state(self, step: int) -> TrainingState:
        state = state_of([self.updater], step, self._read)
        return replace(state, own=state.own | neutral(self._unnamed, self._read))

    def restore(self, state: TrainingState) -> None:
        for variable, value in assignments([self.updater], state):
            assign(variable, value)
        self.set_unnamed(state.own)

    def set_unnamed(self, own: Tensors) -> list[str]:
        for name in self._unnamed.keys() & own.keys():
            assign(self._unnamed[name][0], own[name])
        return [variable.path for name, (variable, _) in self._unnamed.items() if name not in own]

    def optimizer_state(self) -> Tensors:
        return neutral(self.updater.slots, self._read)

    def optimizer_settings(self, step: int) -> dict[str, dict[str, Any]]:
        optimizer, trained = self.updater.optimizer, self.updater.trained
        planned = {"lr": self.spec.plan.rate(step)} if self.recipe.follows_plan else {}
        return {n: optimizer_state.settings(optimizer, v) | planned for n, v in trained.items()}

    def planned_rates(self, steps: int) -> np.ndarray:
        if self.recipe.follows_plan:
            return self.spec.plan.rates(steps)[None]
        if len(self._rates) < steps:
            self._rates = optimizer_state.planned_rates(self.updater.optimizer, steps)
        return self._rates[None]

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(self._predict(inputs))

    def evaluate(self, inputs: np.ndarray, targets: np.ndarray) -> EvalMetrics:
        return EvalMetrics(*map(float, self._evaluate(inputs, targets)))

    def observe(self, batch: Batch, *, gradients: bool) -> Observation:
        values, output, loss, found = self._observe(HostFeed().send(batch), gradients)
        flat = {name: value.numpy().ravel() for name, value in values.items()}
        return Observation(
            flat, output.numpy(), float(loss), self.named(found).dense if found else {}
        )

    def set_epsilon(self, layer: str, epsilon: float) -> None:
        for path, own in catalog.known_layers(self.model):
            if self._ends.get(path) == (layer, layer):
                own.epsilon = epsilon
        self._compile()

    def loss_of(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        if self._traced.masked:
            return np.nan
        return float(self.objective.loss_of(tf.constant(outputs), tf.constant(targets)))

    def with_all_dropout(self, inputs: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
        return np.asarray(self._with_all_dropout(inputs, masks))

    def hooked(self, gradients: Tensors) -> Tensors:
        return {}

    def alternatives(self, gradients: StepGradients, rate: float) -> Iterator[Alternative]:
        return self._alternatives.of(gradients, rate)

    def export(self, folder: Path) -> None:
        savers = {"model.keras": self.model.save, "model.weights.h5": self.model.save_weights}
        for name, save in savers.items():
            with replacing(folder / name) as scratch:
                save(scratch)

    def profiled(self, trace: Path) -> AbstractContextManager[None]:
        return profiling.profiled(trace)

    def peak_device_bytes(self) -> int | None:
        if not self.spec.on_gpu:
            return None
        return int(tf.config.experimental.get_memory_info(f"GPU:{self.copy}")["peak"])

    def named(self, gradients: list[sparse.Gradient]) -> StepGradients:
        pairs = dict(zip(self.updater.trained, gradients, strict=True))
        shapes = {name: shape for name, (_, shape) in self.updater.weights.items()}
        return StepGradients(
            {n: tf.convert_to_tensor(g).numpy().reshape(shapes[n]) for n, g in pairs.items()},
            {n: sparse.to_rows(g) for n, g in pairs.items() if isinstance(g, tf.IndexedSlices)},
        )

    def intercepted(
        self, gradients: list[sparse.Gradient], intercept: Intercept
    ) -> list[sparse.Gradient]:
        return self.updater.listed(intercept(self.named(gradients)))

    def _read(self, variables: list[keras.Variable]) -> list[np.ndarray]:
        copies = (getattr(variable.value, "values", [variable.value]) for variable in variables)
        return [each[self.copy].numpy() for each in copies]

    def _compile(self) -> None:
        self._observe = compiled(self._watched_pass)
        self._predict = compiled(lambda inputs: self.model(inputs, training=False))
        self._evaluate = compiled(self.objective.evaluation)
        self._with_all_dropout = compiled(self.objective.with_all_dropout)

    def _watched_pass(
        self, fed: DeviceBatch, gradients: bool
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        watch = self.objective.watch(fed.masks)
        found = self.objective.watched_pass(watch, fed, gradients)
        values, times = {}, Counter[str]()
        for call in (call for call in watch.calls if call.path in self._ends):
            first, last = self._ends[call.path]
            times[call.path] += 1
            again = f" {times[call.path]}" if times[call.path] > 1 else ""
            values[f"{first}/input{again}"] = call.inputs[0]
            if call.before_activation is not None:
                values[f"{last}/output{again}"] = call.before_activation
        return values, *found
