"""Keras 3's side of each difference from Keras 2, with its private names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from tf_impl.compat.common import (
    PORTED_TF_FUNCTIONS,
    inbound_nodes,
    layer_arguments,
    private,
    slots_at,
)
from twinrun.shared.model.keras_version import written_by_keras_2
from twinrun.shared.model.optimizer import OptimizerSettings, nadam_momenta

_module = partial(private, sys.modules)
_KERAS_2_ONLY = ("jit_compile", "is_legacy_optimizer")

MAJOR = 3
Variable: TypeAlias = keras.Variable
Operation = keras.Operation  # The base of all that a functional model can hold.
Node = private(_module("keras.src.ops.node"), "Node")  # One call in a functional model.
LossFunctionWrapper = private(_module("keras.src.losses.losses"), "LossFunctionWrapper")
CompileLoss = private(_module("keras.src.trainers.compile_utils"), "CompileLoss")
COMPILED_LOSS = "_compile_loss"
RMS_NORMS = (keras.layers.RMSNormalization,)
backend_random = private(_module("keras.src.backend"), "random")  # Layers call its dropout.
DROPOUT_MODULES = backend_random, tf.nn
RANDOM_MODULES = backend_random, tf.random
dtype_policies = _module("keras.src.dtype_policies")
POLICY_GETTER = "get"  # The function of `dtype_policies` that layers call.
ASSIGNERS = [(keras.Variable, "assign")]  # The methods through which a weight is loaded.
compute_loss = partial(private, name="_compute_loss")  # Passes `training` if the override takes it.
mask_of = private(_module("keras.src.backend.common.masking"), "get_keras_mask")
WEIGHT_PARAMETERS = "shape", "initializer"  # Those that `add_weight` takes by position.
CHANGED_ACTIVATIONS: tuple[str, ...] = ()  # Those whose formula is not that of Keras 3.
_backend_ops = private(_module("keras.src.backend"), "ops")
PORTED_FUNCTIONS = [
    *PORTED_TF_FUNCTIONS,
    *((backend_random, name, name) for name in ("dropout", "normal", "uniform", "randint")),
    *(
        (_backend_ops.numpy, name, name)
        for name in (
            *("take", "take_along_axis", "tril", "triu", "roll", "std", "var"),
            *("argmax", "argmin", "floor_divide", "nan_to_num"),
        )
    ),
    *(
        (_backend_ops.nn, name, name)
        for name in (
            *("binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"),
            *("softmax", "hard_sigmoid", "hard_silu", "one_hot", "dot_product_attention"),
        )
    ),
]


def notes(model_reference: str) -> list[str]:
    """Which Keras runs, wherever that is not plain."""
    if not written_by_keras_2(Path(model_reference)):
        return []
    return [
        f"Keras {keras.__version__} ran this file, which Keras 2 wrote. "
        "model.keras=2 runs it under Keras 2."
    ]


def load_model(path: str, edit: Callable[[Any], Any]) -> keras.Model:
    """A saved model, built again from its edited config. Runs no stored code."""
    saved = keras.saving.load_model(path, compile=False, safe_mode=True)
    config = edit(keras.saving.serialize_keras_object(saved))
    model = keras.saving.deserialize_keras_object(config, safe_mode=True)
    model.set_weights(saved.get_weights())
    return model


def load_weights(model: keras.Model, path: str) -> None:
    model.load_weights(path)


def folder_training_config(path: str) -> dict[str, Any]:
    raise NotImplementedError("Keras 3 loads no SavedModel folder.")


def prepare(model: keras.Model) -> list[Variable]:
    """Readies a built model for twinrun's step. Returns its seed generators' states."""
    return [each for each in model.variables if each.name == "seed_generator_state"]


def value_of(variable: Variable) -> tf.Variable:
    return variable.value


def path_of(variable: Variable) -> str:
    return str(variable.path)


def role_of(variable: Variable) -> str:
    return str(variable.name)


def set_constraint(variable: Variable, constraint: Any) -> None:
    variable.constraint = constraint


def device_copies(variable: Variable) -> list[tf.Variable]:
    mirrored = isinstance(variable.value, tf.distribute.DistributedValues)
    return list(private(variable.value, "values")) if mirrored else [variable.value]


def handle_of(variable: Variable | tf.Variable) -> int:
    """The id of the handle by which a graph captures the variable, or its first mirrored copy."""
    value = variable.value if isinstance(variable, keras.Variable) else variable
    mirrored = isinstance(value, tf.distribute.DistributedValues)
    return id((private(value, "values")[0] if mirrored else value).handle)


def attribute(layer: keras.Layer, name: str) -> Any:
    """A layer's attribute, by its name in Keras 3."""
    return getattr(layer, name)


def call_arguments(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a layer's `call` goes by."""
    given = layer_arguments(layer, args, kwargs)
    if isinstance(layer, keras.layers.MultiHeadAttention):  # It ignores a query_mask that is given.
        given["query_mask"] = mask_of(given["query"])
    return given


def layer_config(layer: keras.Layer) -> dict[str, Any]:
    """A layer's settings, by their names in Keras 3."""
    return dict(layer.get_config())


def running_statistics(layer: keras.layers.BatchNormalization) -> dict[str, Any]:
    """The settings by which it updates its running mean and variance."""
    return {"momentum": layer.momentum, "variance": "biased"}


def call_keywords(layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a layer's `call`, with `training` and every mask among them."""
    return kwargs


def static_noise_shape(shape: Any) -> Any:
    return shape


def called_by(node: Any) -> Any:
    return node.operation


def call_order(layer: keras.Layer) -> int:
    """A functional model reorders parallel layers. Their outputs' numbers keep the code's order."""
    nodes = inbound_nodes(layer)
    number = nodes[0].outputs[0].name.rpartition("_")[2] if nodes else ""
    return int(number) if number.isdigit() else 0


def is_compiled(model: keras.Model) -> bool:
    return bool(model.compiled)


def compile_empty(model: keras.Model) -> None:
    model.compile(optimizer=None, jit_compile=False)


def compiled_loss(model: keras.Model) -> tuple[Any, Any]:
    """The `loss` and `loss_weights` that `compile` was given."""
    if not (loss := private(model, COMPILED_LOSS)):
        return None, None
    return private(loss, "_user_loss"), private(loss, "_user_loss_weights")


def get_loss(identifier: Any) -> Any:
    return keras.losses.get(identifier)


def loss_can_match(loss: keras.Loss) -> bool:
    """Whether a built-in loss reduces as twinrun's PyTorch losses do."""
    return loss.reduction in ("sum_over_batch_size", "mean")


def loss_terms(loss: keras.Loss) -> list[tuple[tuple[Any, ...], keras.Loss, float]]:
    """Each term of a `CompileLoss` that has been called: its output's path, loss and weight."""
    terms = private(loss, "_flat_losses") or ()
    return [
        (path, each, 1.0 if weight is None else float(weight)) for path, each, weight, _ in terms
    ]


@contextmanager
def recording_terms(loss: keras.Loss) -> Iterator[list[tf.Tensor]]:
    """Collects the value of each term that a `CompileLoss` computes, before its weight."""
    compute = private(loss, "_call_loss")
    values: list[tf.Tensor] = []

    def record(*arguments: Any) -> tf.Tensor:
        values.append(compute(*arguments))
        return values[-1]

    with patch.object(loss, "_call_loss", record):
        yield values


def unscaled_losses() -> AbstractContextManager[Any]:
    """Keeps losses from being divided by a strategy's number of replicas. Shares do that here."""
    return patch.object(
        _module("keras.src.losses.loss"), "scale_loss_for_distribution", lambda x: x
    )


def get_optimizer(given: Any, model: keras.Model) -> Any:
    """The optimizer for a name, a file's config or an optimizer."""
    if isinstance(given, dict):  # From a file, which Keras 2 may have written.
        config = {k: v for k, v in given["config"].items() if k not in _KERAS_2_ONLY}
        if config.pop("decay", 0):
            raise ValueError("Keras 3 has nothing like Keras 2's `decay`; try model.keras=2")
        if "lr" in config:
            config["learning_rate"] = config.pop("lr")
        name = given["class_name"].removeprefix("Custom>")
        given = given | {"class_name": name, "config": config}
    return keras.optimizers.get(given)


def is_optimizer(given: Any) -> bool:
    return isinstance(given, keras.Optimizer)


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The inner optimizer of a `LossScaleOptimizer`; any other optimizer itself."""
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scales else optimizer


def scales_loss(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.loss_scale_factor) or optimizer is not unwrapped(optimizer)


def is_built(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.built)


def current_rate(optimizer: keras.Optimizer) -> tf.Tensor:
    """The learning rate of the next update."""
    return tf.convert_to_tensor(optimizer.learning_rate)


def optimizer_can_match(optimizer: keras.Optimizer, trained: list[str]) -> bool:
    """Whether the class of that name in `torch_impl.optimizers` updates these tensors alike."""
    return True


def squares_each_row(settings: OptimizerSettings) -> bool:
    return settings.squares_each_row


def clip_globally_as_tensorflow(optimizer: keras.Optimizer, limit: float) -> None:
    """Keras 3's `global_clipnorm` makes a sparse gradient dense, and TensorFlow's clip does not."""
    private(optimizer, "_clip_gradients")
    optimizer._clip_gradients = lambda gradients: tf.clip_by_global_norm(gradients, limit)[0]


def muon_uses_adam(optimizer: keras.Optimizer, variable: Variable) -> bool:
    return bool(private(optimizer, "_should_use_adamw")(variable))


def slots(optimizer: keras.Optimizer, variable: Variable) -> dict[str, Variable]:
    """The optimizer's state for a variable, as far as it has neutral names."""
    return slots_at(optimizer, lambda: private(optimizer, "_get_variable_index")(variable))


def start_averages(optimizer: keras.Optimizer, variables: list[Variable]) -> None:
    """Before an update, readies the weights' averages. Keras 3's first update does that itself."""


def derived_state(optimizer: keras.Optimizer, step: int) -> np.ndarray | None:
    """Nadam's one variable that is no slot: the product of its momenta so far."""
    if type(optimizer) is not keras.optimizers.Nadam:
        return None
    updates = step // (optimizer.gradient_accumulation_steps or 1)
    return np.array(nadam_momenta(optimizer.beta_1, updates).prod())


def disable_gradient_allreduce(optimizer: keras.Optimizer) -> None:
    """Stops the optimizer from summing gradients over a strategy's replicas."""
    private(optimizer, "_all_reduce_sum_gradients")
    optimizer._all_reduce_sum_gradients = lambda pairs: pairs
