"""A `port` job on the Keras side: the model's graph, with its values in a file beside it."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.build import build_model, load_weights
from tf_impl.input_spec import declared_inputs
from tf_impl.inspect import optimizers
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.inspect.untraceable import zeros_for_untraceable
from tf_impl.losses import UserLoss
from tf_impl.passes import StockPass, overrides
from tf_impl.port.functions import trace
from tf_impl.port.inventory import Inventory
from tf_impl.port.losses import missing_loss, traced_loss
from tf_impl.port.optimizers import group_of, optimizer_spec, schedule_spec
from tf_impl.port.recording import Recorder
from tf_impl.port.weights import described_weights
from tf_impl.recipe import RecipeBuilder
from tf_impl.tracing import choose_pass, first_call
from twinrun.shared.data.arrays import mapped, members, named, packed_like
from twinrun.shared.data.dataset import Examples
from twinrun.shared.errors import InputError
from twinrun.shared.model.factories import first_use, inputs_hint, is_saved_model
from twinrun.shared.port.graph import ARRAYS, KERAS_WEIGHTS, Function, Graph
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.run_folder import save_tensors


def export(spec: ReplicaSpec, folder: Path) -> Graph:
    monitor = BuildMonitor(spec.config)
    with monitor.active():
        model = build_model(spec)
        stock = first_call(spec, model)
        load_weights(spec, model)
    compat.prepare(model)
    if not overrides(model, "call"):
        raise InputError(
            f"{type(model).__name__} has no call, so there is no forward pass to port. "
            "Give it one, or port the models inside it one by one."
        )
    builder = RecipeBuilder(spec, model)
    inventory = Inventory(model, monitor)
    specs = _batch_specs(spec, stock)
    with zeros_for_untraceable(model):
        passes, traced = choose_pass(spec, stock, builder, monitor.lines)
    masks_loss = isinstance(passes.loss, UserLoss)
    trace_model = partial(_trace_model, spec, model, inventory, masks_loss=masks_loss)
    training, evaluation = (trace_model(specs.inputs, training=mode) for mode in (True, False))
    of_any_length = []
    free = _with_free_steps(specs.inputs)
    if not getattr(model, "inputs", None) and free != specs.inputs:
        with suppress(InputError):  # Then it runs only on the data's length.
            of_any_length = [trace_model(free, training=mode) for mode in (True, False)]
    if overrides(model, "train_step") and spec.config.model.recipe == "own":
        loss = missing_loss(f"the train_step of {type(model).__name__}", inventory)
    else:
        outputs = mapped(lambda at: tf.TensorSpec(training.values[at].shape), training.outputs)
        loss = traced_loss(spec, passes, traced.description, specs, outputs, inventory)
    optimizer = compat.unwrapped(builder.optimizer)
    optimizer.build(model.trainable_variables)
    schedule = schedule_spec(optimizer, inventory)
    from_file = is_saved_model(str(spec.config.model.tf)) or bool(spec.config.model.weights)
    weights = {
        key: replace(
            each, group=group_of(optimizer, inventory.live_variables[key]) if each.trainable else {}
        )
        for key, each in described_weights(inventory, monitor, from_file=from_file).items()
    }
    layers = inventory.described_layers()
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(folder / ARRAYS, inventory.arrays)
    model.save_weights(folder / KERAS_WEIGHTS)
    settings = [optimizers.settings(optimizer, each) for each in model.trainable_weights[:1]]
    return Graph(
        layers=layers,
        variables=inventory.variables | weights,
        training=training,
        evaluation=evaluation,
        of_any_length=of_any_length,
        loss=loss,
        optimizer=optimizer_spec(optimizer),
        schedule=schedule,
        squares_each_row=any(map(compat.squares_each_row, settings)),
        input_names=[each.name for each in getattr(model, "inputs", None) or ()],
        channels_first=any(
            vars(x).get("data_format") == "channels_first"
            for x in inventory.live
            if hasattr(x, "kernel_size")
        ),
        one_hot_classes=getattr(passes.loss, "one_hot_classes", None),
    )


def _batch_specs(spec: ReplicaSpec, stock: StockPass) -> Examples:
    """The data's shapes with the batch size free, and any length that the model leaves free."""
    probe = spec.probe()
    inputs = stock.model_inputs(mapped(tf.constant, probe.inputs))
    declared = declared_inputs(stock.model)
    has_inputs = bool(getattr(stock.model, "inputs", None))  # Otherwise the dtypes are unknown.
    by_name = {each.name: each for each in members(declared)} | named(declared)
    if len(members(inputs)) == len(members(declared)) == 1:
        by_name = dict(zip(named(inputs), members(declared), strict=True))

    def of_input(name: str, given: tf.Tensor) -> tf.TensorSpec:
        like = by_name.get(name)
        fits = like is not None and given.shape[1:].is_compatible_with(like.shape[1:])
        shape = like.shape[1:] if fits else given.shape[1:]  # type: ignore[union-attr]
        return tf.TensorSpec(
            (None, *shape), like.dtype if like is not None and has_inputs else given.dtype
        )

    def of_array(array: Any) -> tf.TensorSpec:
        return tf.TensorSpec((None, *array.shape[1:]), array.dtype)

    specs = packed_like(inputs, (of_input(*item) for item in named(inputs).items()))
    return Examples(specs, mapped(of_array, probe.targets), mapped(of_array, probe.weights))


def _trace_model(
    spec: ReplicaSpec,
    model: keras.Model,
    inventory: Inventory,
    inputs: Any,
    *,
    training: bool,
    masks_loss: bool,
) -> Function:
    def run(recorder: Recorder, inputs: Any) -> Any:
        def with_mask(output: tf.Tensor) -> tf.Tensor:
            if not masks_loss or (mask := compat.mask_of(output)) is None:
                return output
            return recorder.record("with_mask", lambda: output, [output, mask])

        hint = inputs_hint(spec.probe().inputs, spec.config.data)
        with first_use("The Keras model's first call", "float32", hint):
            return mapped(with_mask, model(inputs, training=training))

    return trace(run, {"inputs": inputs}, inventory, inventory.live)


def _with_free_steps(inputs: Any) -> Any:
    """The specs with the length of each sequence, of vectors or of tokens, left free."""

    def freed(spec: tf.TensorSpec) -> tf.TensorSpec:
        is_sequence = spec.shape.rank == (2 if spec.dtype.is_integer else 3)
        return tf.TensorSpec((None, None, *spec.shape[2:]), spec.dtype) if is_sequence else spec

    return mapped(freed, inputs)
