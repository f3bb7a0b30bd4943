"""Traces the loss with which a Keras model trains. Keras's own losses stay single calls."""

from contextlib import ExitStack
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.losses import UserLoss, gives_probabilities
from tf_impl.passes import ComputeLossPass, Loss, StockPass
from tf_impl.port.functions import trace
from tf_impl.port.inventory import Inventory
from tf_impl.port.recording import Recorder
from twinrun.shared.data.arrays import mapped, members
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.description import Description
from twinrun.shared.model.losses import config_losses
from twinrun.shared.port.graph import Function
from twinrun.shared.train.replica import ReplicaSpec


def missing_loss(reason: str, inventory: Inventory) -> Function:
    inputs = dict.fromkeys(("output", "target"), tf.TensorSpec(()))
    return trace(lambda recorder, **_: recorder.hole(reason, tf.TensorSpec(())), inputs, inventory)


def traced_loss(
    spec: ReplicaSpec,
    passes: StockPass,
    description: Description,
    specs: Examples,
    outputs: Any,
    inventory: Inventory,
) -> Function:
    """`specs` and `outputs` hold a `TensorSpec` for each tensor of a batch, and of the model's."""
    loss: Loss | None
    if isinstance(passes.loss, UserLoss):
        if classes := passes.loss.one_hot_classes:
            specs = Examples(specs.inputs, tf.TensorSpec((None, classes)), specs.weights)
        loss = passes.loss.as_compiled
    else:
        loss = passes.loss and partial(_config_loss, spec, description)

    def run(recorder: Recorder, output: Any, target: Any, weights: Any = None) -> tf.Tensor:
        with ExitStack() as stack:
            hook = partialmethod(_loss_call, recorder)
            stack.enter_context(mock.patch.object(keras.losses.Loss, "__call__", hook))
            if not isinstance(passes, ComputeLossPass):
                return (
                    loss(target, output, weights)
                    if loss
                    else recorder.record("no_loss", partial(tf.zeros, ()), [])
                )
            # The port's `penalty` has these.
            stack.enter_context(mock.patch.object(type(passes.model), "losses", []))
            inputs = recorder.hole("a compute_loss that reads the model's inputs", specs.inputs)
            own = ComputeLossPass(passes.model, loss)
            return own.whole_loss(Examples(inputs, target, weights), output, training=True)

    inputs = {"output": outputs, "target": specs.targets}
    inputs |= {} if specs.weights is None else {"weights": specs.weights}
    return trace(run, inputs, inventory)


def _loss_call(
    loss: keras.losses.Loss, recorder: Recorder, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tf.Tensor:
    total = partial(tf.zeros, ())
    reduction = {"reduction": loss.reduction}
    if compat.is_builtin(type(loss)) and isinstance(loss, compat.LossFunctionWrapper):
        function, options = compat.wrapped_function(loss)
        if compat.is_builtin(function):
            keywords = {"function": function.__name__} | reduction | options
            return recorder.record("loss", total, [y_pred, y_true, sample_weight], keywords)
    values = loss.call(mapped(lambda each: tf.cast(each, tf.float32), y_true), y_pred)
    return recorder.record("reduce_loss", total, [values, y_pred, sample_weight], reduction)


def _config_loss(
    spec: ReplicaSpec, description: Description, targets: Any, outputs: Any, weights: Any
) -> tf.Tensor:
    """The config's loss, written with Keras's classes."""
    terms = []
    for term in config_losses(spec.config, spec.data, description.outputs):
        output = description.output_named(term.output)
        predicted = members(outputs)[description.outputs.index(output)]
        target = members(targets)[term.target]
        options = {
            "from_logits": not gives_probabilities(output),
            "label_smoothing": term.label_smoothing,
        }
        if term.name == "cross_entropy" and target.dtype.is_integer:
            function = keras.losses.sparse_categorical_crossentropy
            loss = compat.LossFunctionWrapper(function, **options)
        elif term.name == "cross_entropy":
            loss = keras.losses.CategoricalCrossentropy(**options)
        elif term.name == "binary_cross_entropy":
            loss = keras.losses.BinaryCrossentropy(**options)
        elif term.name == "squared_error":
            loss = keras.losses.MeanSquaredError()
        else:
            loss = keras.losses.MeanAbsoluteError()
        given = members(weights) or [None]
        terms.append(loss(target, predicted, given[term.target if len(given) > 1 else 0]))
    return sum(terms[1:], terms[0])
