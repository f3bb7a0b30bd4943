"""One worker's Keras model, loss and optimizer, built from the config."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tf_impl import compat, profiling
from tf_impl.build import build_model, load_weights
from tf_impl.compat import compiled
from tf_impl.inspect import catalog, optimizers
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.inspect.observer import KerasObserver
from tf_impl.objective import Objective
from tf_impl.recipe import RecipeBuilder
from tf_impl.tracing import choose_pass, first_call, with_fingerprint
from tf_impl.updater import assign, assignments, state_of, to_neutral
from twinrun.shared.config.schema import is_built_in
from twinrun.shared.files import replacing
from twinrun.shared.model.description import STATISTICS, Tensors
from twinrun.shared.model.info import ModelInfo, collecting_warnings
from twinrun.shared.model.state import TrainingState
from twinrun.shared.train.divisor import Divisor
from twinrun.shared.train.plan import HostBatch
from twinrun.shared.train.replica import EvalMetrics, Execution, ReplicaSpec


class KerasReplica:
    """The `Replica` that all TensorFlow strategies train."""

    profiled = staticmethod(profiling.profiled)

    def __init__(
        self,
        spec: ReplicaSpec,
        build: Callable[[ReplicaSpec], keras.Model] = build_model,
        recipe_builder: Callable[..., RecipeBuilder] = RecipeBuilder,
        monitor: BuildMonitor | None = None,
    ) -> None:
        self.spec = spec
        self._monitor = monitor or BuildMonitor(spec.config)
        self._warnings: list[str] = []
        self._divisor_notes: list[str] = []
        with self._monitor.active():
            self.model = build(spec)
            passes = first_call(spec, self.model)
            load_weights(spec, self.model)
        self.seeds = compat.prepare(self.model)
        self.data_on_device = spec.data_on_device
        self._user_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        if spec.on_gpu:
            tf.config.experimental.enable_tensor_float_32_execution(spec.config.tf32)
        with collecting_warnings(self._warnings):
            self.recipe_builder = recipe_builder(spec, self.model)
            passes, traced = choose_pass(spec, passes, self.recipe_builder, self._monitor.lines)
        if not is_built_in(str(spec.config.model.tf)):
            traced = with_fingerprint(self.model, traced)
        self._traced = traced
        self.description = traced.description
        self.recipe = self.recipe_builder.recipe
        self._untrained = self.description.frozen + traced.behind_stop_gradient
        variables = [variable for variable, _ in traced.weights.values()]
        optimizer = self.recipe_builder.optimizer
        # Checkpoints number the optimizer's variables, so this order must stay.
        optimizer.build([variable for variable in variables if variable.trainable])
        self.observer = KerasObserver(passes, optimizer, traced, self.recipe.follows_plan)
        self.updater = self.observer.updater
        self.objective = Objective(spec, passes, self.description, self.updater)
        self._evaluate = compiled(self.objective.evaluate)
        self._rates = np.empty(0)
        self.execution = _execution_of(spec, self.model)
        self.statistics = [v for n, (v, _) in traced.weights.items() if n.endswith(STATISTICS)]
        known = {id(variable) for variable in (*self.seeds, *variables)}
        # State that is in no neutral layer, such as a `Normalization` layer's mean.
        self._unnamed: catalog.Weights = {
            f"tf/model/{index}": (variable, tuple(variable.shape))
            for index, variable in enumerate(self.model.non_trainable_variables)
            if id(variable) not in known and variable.dtype != "string"
        }

    def info(self, *, with_spec: bool = False) -> ModelInfo:
        weights = self.updater.weights.items()
        half = [name for name, (v, _) in weights if self._monitor.was_half(v)]
        recipe = self.recipe
        if with_spec and recipe.sources["optimizer"] == "model":
            rates = self.planned_rates(self.spec.plan.full_steps)[0]
            optimizer_spec = optimizers.spec_of(self.updater.optimizer, self.updater.trained, rates)
            recipe = replace(recipe, optimizer_spec=optimizer_spec)
        return ModelInfo(
            description=self.description,
            recipe=recipe,
            untrained=self._untrained,
            squares_each_row=any(
                name.endswith("/embeddings") and compat.squares_each_row(settings)
                for name, settings in self.observer.optimizer_settings().items()
            ),
            loaded=[name for name, (v, _) in weights if self._monitor.was_loaded(v)],
            low_precision=sorted(self._monitor.low_precision),
            half_layers=sorted({name.rpartition("/")[0] for name in half}),
            averages_weights=compat.unwrapped(self.updater.optimizer).use_ema,
            tf32=dict.fromkeys(("matrix products", "convolutions"), self._user_tf32),
            warnings=self._warnings,
            operations=self._traced.operations,
            dropout_switched_off=self._traced.dropout_switched_off,
            run_notes=self._divisor_notes + compat.notes(str(self.spec.config.model.tf)),
        )

    @cached_property
    def divisor(self) -> Divisor | None:
        """Found at first use, since it takes the run's initial weights: zeros would hide it."""
        divisor, self._divisor_notes = self.spec.find_divisor(self, self.recipe)
        return divisor

    def weights(self) -> Tensors:
        return self.observer.weights()

    def set_weights(self, weights: Tensors) -> None:
        self.observer.set_weights(weights)

    def state(self, step: int) -> TrainingState:
        state = state_of([self.updater], step, self.observer.read)
        return replace(state, native=state.native | to_neutral(self._unnamed, self.observer.read))

    def restore(self, state: TrainingState) -> None:
        assign(assignments([self.updater], state))
        self.set_unnamed(state.native)

    def set_unnamed(self, native: Tensors) -> list[str]:
        assign((v, native[name]) for name, (v, _) in self._unnamed.items() if name in native)
        return [compat.path_of(v) for name, (v, _) in self._unnamed.items() if name not in native]

    def planned_rates(self, steps: int) -> np.ndarray:
        if self.recipe.follows_plan:
            return self.spec.plan.rates(steps)[None]
        if len(self._rates) < steps:
            self._rates = optimizers.planned_rates(self.updater.optimizer, steps)
        return self._rates[None]

    def evaluate(self, batch: HostBatch) -> EvalMetrics:
        return EvalMetrics(*map(float, self._evaluate(*batch)))

    def finalize(self) -> None:
        self.updater.finalize()

    def export(self, folder: Path) -> None:
        savers = {"model.keras": self.model.save, "model.weights.h5": self.model.save_weights}
        for name, save in savers.items():
            with replacing(folder / name) as scratch:
                save(scratch)

    def peak_device_bytes(self) -> int | None:
        device = f"GPU:{self.observer.device_index}"
        return tf.config.experimental.get_memory_info(device)["peak"] if self.spec.on_gpu else None


def _execution_of(spec: ReplicaSpec, model: keras.Model) -> Execution:
    """Call this after the first pass: an LSTM or GRU only then knows that it runs on cuDNN."""
    config = spec.config
    if not (config.compile or config.capture):
        return Execution("tf.function")
    if not (config.compile or spec.on_gpu):
        return Execution("tf.function", "The step is not under XLA: it does not run on a GPU.")
    for layer in (model, *compat.sublayers(model, recursive=True)):
        if not getattr(layer, "supports_jit", True):
            note = f"The step is not under XLA, which the layer {layer.name} does not support."
            return Execution("tf.function", note)
    return Execution("xla")
