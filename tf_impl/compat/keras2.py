"""Keras 2's side of each difference from Keras 3. `keras3.py` says what each name is for."""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf

from tf_impl.compat import keras2_batch_norm, keras2_files, keras2_optimizers
from tf_impl.compat.common import (
    PORTED_TF_FUNCTIONS,
    inbound_nodes,
    layer_arguments,
    private,
    rate_source,
    slots_at,
    sublayers,
)
from twinrun.shared.model.optimizer import AVERAGE, CLIPS, OptimizerSettings

_module = partial(private, sys.modules)
_tf = tf.compat.v2  # Keras 2 calls TensorFlow through these modules, which are not `tf`'s own.
_ResourceVariable = private(
    _module("tensorflow.python.ops.resource_variable_ops"), "BaseResourceVariable"
)
_NO_EFFECT = "batch_input_shape", "input_length", "query_shape", "key_shape", "value_shape"
_RENAMED = {
    (keras.layers.LeakyReLU, "negative_slope"): "alpha",
    (keras.layers.DepthwiseConv1D, "kernel"): "depthwise_kernel",
    (keras.layers.DepthwiseConv2D, "kernel"): "depthwise_kernel",
    **{
        (keras.layers.MultiHeadAttention, name): f"_{name}"
        for name in ("num_heads", "query_dense", "key_dense", "value_dense", "output_dense")
    },
}


def _next_seed(state: tf.Variable) -> tf.Tensor:
    return tf.identity(state.assign_add([0, 1]))


def _dropout(x: tf.Tensor, rate: float, noise_shape: Any = None, *, seed: Any) -> tf.Tensor:
    return tf.nn.experimental.stateless_dropout(x, rate, _next_seed(seed), noise_shape=noise_shape)


def _normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, *, seed: Any
) -> tf.Tensor:
    dtype = dtype or keras.backend.floatx()
    return tf.random.stateless_normal(shape, _next_seed(seed), mean, stddev, dtype)


def _uniform(
    shape: Any, minval: Any = 0, maxval: Any = None, dtype: Any = None, *, seed: Any
) -> tf.Tensor:
    dtype = dtype or keras.backend.floatx()
    return tf.random.stateless_uniform(shape, _next_seed(seed), minval, maxval, dtype)


MAJOR = 2
Variable: TypeAlias = tf.Variable
Operation = keras.layers.Layer
Node = private(_module("tf_keras.src.engine.node"), "Node")
LossFunctionWrapper = private(_module("tf_keras.src.losses"), "LossFunctionWrapper")
COMPILED_LOSS = "compiled_loss"
RMS_NORMS = ()
backend_random = SimpleNamespace(dropout=_dropout, normal=_normal, uniform=_uniform)
DROPOUT_MODULES = backend_random, tf.nn, _tf.nn
RANDOM_MODULES = backend_random, tf.random, _tf.random
CHANGED_ACTIVATIONS = ("hard_sigmoid",)
WEIGHT_PARAMETERS = "name", "shape", "dtype", "initializer", "regularizer"
PORTED_FUNCTIONS = [
    *PORTED_TF_FUNCTIONS,
    *((_tf.nn, name, name) for name in ("gelu", "silu", "softmax", "dropout")),
    *(
        (_module("tf_keras.src.backend"), name, name)
        for name in (
            "binary_crossentropy",
            "categorical_crossentropy",
            "sparse_categorical_crossentropy",
        )
    ),
]
dtype_policies = _module("tf_keras.src.mixed_precision.policy")
POLICY_GETTER = "get_policy"
ASSIGNERS = [(_ResourceVariable, "assign"), (_ResourceVariable, "_restore_from_tensors")]
load_model = keras2_files.load_model
load_weights = keras2_files.load_weights
folder_training_config = keras2_files.folder_training_config
get_optimizer = keras2_optimizers.get_optimizer
is_optimizer = keras2_optimizers.is_optimizer

_new_node = Node.__init__
_node_numbers = itertools.count(1)


def _numbered_node(node: Any, *args: Any, **kwargs: Any) -> None:
    _new_node(node, *args, **kwargs)
    node.twinrun_number = next(_node_numbers)


Node.__init__ = _numbered_node
keras2_batch_norm.fuse_in_float64()


def notes(model_reference: str) -> list[str]:
    return [f"The Keras model ran under Keras 2 (tf_keras {keras.__version__})."]


def prepare(model: keras.Model) -> list[Variable]:
    if is_compiled(model):  # `fit` ignores what was frozen or thawed after `compile`.
        private(model, "_set_trainable_state")(private(model, "_compiled_trainable_state"))
    # Freezing a layer leaves its variables' own flag as it was.
    for variable in model.non_trainable_weights:
        private(variable, "_trainable")
        variable._trainable = False
    # A layer draws from hidden state, which neither a step's seed nor a checkpoint could set.
    states: list[Variable] = []
    for layer in sublayers(model, recursive=True):
        if generator := vars(layer).get("_random_generator"):
            states.append(tf.Variable([len(states), 0], dtype=tf.int64, trainable=False))
            for name in ("dropout", "random_normal", "random_uniform"):
                private(generator, name)
                vars(generator)[name] = partial(_draw, name.removeprefix("random_"), states[-1])
    return states


def _draw(name: str, state: tf.Variable, *args: Any, nonce: Any = None, **kwargs: Any) -> tf.Tensor:
    if "inputs" in kwargs:
        args = (kwargs.pop("inputs"),)
    return getattr(backend_random, name)(*args, **kwargs, seed=state)


def value_of(variable: Variable) -> tf.Variable:
    return variable


def path_of(variable: Variable) -> str:
    return str(variable.name).removesuffix(":0")


def role_of(variable: Variable) -> str:
    return path_of(variable).rpartition("/")[2]


def set_constraint(variable: Variable, constraint: Any) -> None:
    private(variable, "_constraint")
    variable._constraint = constraint


def device_copies(variable: Variable) -> list[tf.Variable]:
    return [variable]


def handle_of(variable: Variable) -> int:
    return id(variable.handle)


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def attribute(layer: keras.layers.Layer, name: str) -> Any:
    renamed = (old for (of, new), old in _RENAMED.items() if new == name and isinstance(layer, of))
    return private(layer, next(renamed, name))


def running_statistics(layer: keras.layers.BatchNormalization) -> dict[str, Any]:
    if layer.fused:
        return {"momentum": layer.momentum, "variance": "unbiased"}
    # The new value's weight passes through float32, even in a float64 model.
    return {"momentum": 1 - float(np.float32(1 - layer.momentum)), "variance": "biased"}


def call_keywords(layer: keras.layers.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(layer).call).parameters)[1:]
    given = zip(names, args, strict=False)
    keywords = {name: value for name, value in given if name == "training" or "mask" in name}
    if isinstance(layer, keras.layers.MultiHeadAttention):  # It reads its inputs' masks itself.
        keywords["input_masks"] = [mask_of(each) for each in (*args, *kwargs.values())]
    return keywords | kwargs


def call_arguments(layer: keras.layers.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = layer_arguments(layer, args, kwargs)
    if isinstance(layer, keras.layers.MultiHeadAttention):
        given |= {f"{name}_mask": mask_of(given.get(name)) for name in ("query", "value", "key")}
    return given


def layer_config(layer: keras.layers.Layer) -> dict[str, Any]:
    config = {key: value for key, value in layer.get_config().items() if key not in _NO_EFFECT}
    for key in ("activation", "recurrent_activation"):
        if config.get(key) in CHANGED_ACTIVATIONS:
            config[key] = f"keras2_{config[key]}"
    if isinstance(layer, keras.layers.LeakyReLU):
        config["negative_slope"] = config.pop("alpha")
    elif isinstance(layer, keras.layers.BatchNormalization):
        config["unbiased_variance"] = bool(layer.fused)
    elif isinstance(layer, keras.layers.DepthwiseConv2D | keras.layers.SeparableConv2D):
        del config["groups"]  # It is always 1.
    return config


def muon_uses_adam(optimizer: keras.optimizers.Optimizer, variable: Variable) -> bool:
    raise NotImplementedError("Keras 2 has no Muon.")


def static_noise_shape(shape: Any) -> Any:
    """Keras 2 gives tensors. A size that is unknown until the graph runs is the input's own."""
    if shape is None:
        return None
    sizes = tf.get_static_value(tf.convert_to_tensor(shape), partial=True)
    return [None if size is None else int(size) for size in sizes]


def called_by(node: Any) -> Any:
    return node.layer


def call_order(layer: keras.layers.Layer) -> int:
    nodes = inbound_nodes(layer)
    return getattr(nodes[0], "twinrun_number", 0) if nodes else 0


def is_compiled(model: keras.Model) -> bool:
    return bool(private(model, "_is_compiled"))


def compile_empty(model: keras.Model) -> None:
    model.compile()


def compiled_loss(model: keras.Model) -> tuple[Any, Any]:
    loss = model.compiled_loss
    return private(loss, "_user_losses"), private(loss, "_user_loss_weights")


def compute_loss(model: keras.Model) -> Callable[..., Any]:
    return lambda *args, training: model.compute_loss(*args)


def get_loss(identifier: Any) -> Any:
    keras2_files.refuse_stored_code(identifier)
    return keras.losses.get(identifier)


def loss_can_match(loss: keras.losses.Loss) -> bool:
    ignores = getattr(loss, "_fn_kwargs", {}).get("ignore_class") is not None
    return loss.reduction in ("auto", "sum_over_batch_size") and not ignores


class CompileLoss:
    """The loss that `compile` makes, without the running means that it keeps."""

    def __init__(self, loss: Any, weights: Any, output_names: list[str] | None) -> None:
        container = private(_module("tf_keras.src.engine.compile_utils"), "LossesContainer")
        no_mean = SimpleNamespace(update_state=lambda *_, **__: None)
        self.container = container(loss, weights, output_names, total_loss_mean=no_mean)
        self.metrics: list[Any] = []
        self.paths: list[tuple[Any, ...]] = []

    def __call__(self, targets: Any, outputs: Any, weights: Any) -> tf.Tensor:
        if not self.container.built:
            self.container.build(outputs)
            self.paths = list(tf.__internal__.nest.yield_flat_paths(outputs))
            private(self.container, "_per_output_metrics")[:] = [None] * len(self.paths)
        total = self.container(targets, outputs, weights)
        if total is None:
            raise ValueError("No output has both a loss and a target.")
        return total


def loss_terms(loss: CompileLoss) -> list[tuple[tuple[Any, ...], keras.losses.Loss, float]]:
    lists = (private(loss.container, name) for name in ("_losses", "_loss_weights"))
    return [
        (path, each, 1.0 if weight is None else float(weight))
        for path, each, weight in (zip(loss.paths, *lists, strict=False) if loss.paths else ())
        if each is not None
    ]


@contextmanager
def recording_terms(loss: CompileLoss) -> Iterator[list[tf.Tensor]]:
    values: list[tf.Tensor] = []

    def recorded(term: keras.losses.Loss) -> Any:
        def record(*args: Any, **kwargs: Any) -> tf.Tensor:
            values.append(term(*args, **kwargs))
            return values[-1]

        vars(record)["reduction"] = term.reduction
        return record

    terms = private(loss.container, "_losses")
    recording = [each and recorded(each) for each in terms] if loss.paths else terms
    with patch.object(loss.container, "_losses", recording):
        yield values


def unscaled_losses() -> AbstractContextManager[Any]:
    return nullcontext()  # It never runs under a strategy.


def unwrapped(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    return optimizer  # `get_optimizer` has dropped any loss scaling.


def scales_loss(optimizer: keras.optimizers.Optimizer) -> bool:
    return False


def is_built(optimizer: keras.optimizers.Optimizer) -> bool:
    return bool(getattr(optimizer, "_built", False))


def current_rate(optimizer: keras.optimizers.Optimizer) -> tf.Tensor:
    source = rate_source(optimizer)  # With a schedule, `learning_rate` is the last update's.
    return tf.convert_to_tensor(source(optimizer.iterations) if callable(source) else source)


def optimizer_can_match(optimizer: keras.optimizers.Optimizer, trained: list[str]) -> bool:
    # Keras 2 starts its average otherwise. It also clips an embedding's rows one by one and then
    # sums the repeated ones, where PyTorch's classes do both by row or both on the sum.
    clips_rows = any(getattr(optimizer, clip) for clip in CLIPS) and any(
        name.endswith("/embeddings") for name in trained
    )
    return not (optimizer.use_ema or getattr(optimizer, "adaptive_epsilon", False) or clips_rows)


def squares_each_row(settings: OptimizerSettings) -> bool:
    return any(map(settings.options.get, CLIPS))  # After clipping, Keras 2 sums repeated rows.


def clip_globally_as_tensorflow(optimizer: keras.optimizers.Optimizer, limit: float) -> None:
    """Keras 2's `global_clipnorm` is TensorFlow's already."""


def slots(optimizer: keras.optimizers.Optimizer, variable: Variable) -> dict[str, Variable]:
    key = private(optimizer, "_var_key")(variable)
    return slots_at(optimizer, lambda: private(optimizer, "_index_dict")[key])


def start_averages(optimizer: keras.optimizers.Optimizer, variables: list[Variable]) -> None:
    # They were copied from the weights when it was built, and twinrun sets the weights later.
    for variable in variables if optimizer.use_ema else ():
        average = slots(optimizer, variable)[AVERAGE]
        average.assign(tf.where(optimizer.iterations > 0, average, variable))


def derived_state(optimizer: keras.optimizers.Optimizer, step: int) -> None:
    return None
