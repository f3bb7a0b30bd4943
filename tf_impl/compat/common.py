"""The private names that are alike in Keras 3 and Keras 2."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from twinrun.shared.errors import RunError

# Keras 3 keeps AutoGraph out of layers, so it would rewrite only twinrun's code, and slowly.
compiled = partial(tf.function, autograph=False)

# An optimizer, a slot's neutral name, the list that holds it, and the setting that turns it on.
_ADAMS = keras.optimizers.Adam, keras.optimizers.AdamW
SLOTS = [
    (_ADAMS, "momentum", "_momentums", None),
    (_ADAMS, "velocity", "_velocities", None),
    (_ADAMS, "max_velocity", "_velocity_hats", "amsgrad"),
    (keras.optimizers.RMSprop, "momentum", "_momentums", "momentum"),
    (keras.optimizers.RMSprop, "velocity", "_velocities", None),
    (keras.optimizers.RMSprop, "average_gradient", "_average_gradients", "centered"),
    (keras.optimizers.Adadelta, "accumulated_grad", "_accumulated_grads", None),
    (keras.optimizers.Adadelta, "accumulated_delta", "_accumulated_delta_vars", None),
    (keras.optimizers.SGD, "momentum", "momentums", "momentum"),
    (keras.optimizers.Adamax, "momentum", "_m", None),
    (keras.optimizers.Adamax, "norm", "_u", None),
    (keras.optimizers.Nadam, "momentum", "_momentums", None),
    (keras.optimizers.Nadam, "velocity", "_velocities", None),
    (keras.optimizers.Adagrad, "accumulator", "_accumulators", None),
    (keras.optimizers.Optimizer, "average", "_model_variables_moving_average", "use_ema"),
    (
        keras.optimizers.Optimizer,
        "gradient_accumulator",
        "_accumulated_gradients",
        "gradient_accumulation_steps",
    ),
]


def private(owner: Any, name: str) -> Any:
    try:
        return sys.modules[name] if owner is sys.modules else getattr(owner, name)
    except (AttributeError, KeyError) as error:
        raise RunError(
            f"twinrun needs the private name `{name}`, which Keras {keras.__version__} with "
            f"TensorFlow {tf.__version__} does not have. Install earlier versions of both."
        ) from error


inbound_nodes = partial(private, name="_inbound_nodes")  # A layer's calls in functional models.
step_counter = partial(private, name="_iterations")  # `iterations` leaves out accumulation steps.
rate_source = partial(private, name="_learning_rate")  # A variable, a schedule or a function.


def is_builtin(thing: Any) -> bool:
    """Whether a class or function is Keras's own."""
    return str(thing.__module__).startswith(f"{keras.__name__}.")


def sublayers(layer: keras.layers.Layer, *, recursive: bool) -> list[keras.layers.Layer]:
    return list(private(layer, "_flatten_layers")(include_self=False, recursive=recursive))


def read_only_inputs(op: tf.Operation) -> list[int] | None:
    """Which variables a call of a function or a branch only reads. None for any other op."""
    name = "_read_only_resource_inputs"
    return list(op.get_attr(name)) if name in op.node_def.attr else None


def wrapped_function(loss: keras.losses.Loss) -> tuple[Any, dict[str, Any]]:
    """The function inside a `LossFunctionWrapper`, and its keyword arguments."""
    return private(loss, "fn"), dict(private(loss, "_fn_kwargs"))


def cast_with_logits(outputs: tf.Tensor, dtype: str) -> tf.Tensor:
    """Casts a tensor and the logits that a softmax or sigmoid leaves on it for the loss."""
    private(keras.activations.sigmoid(tf.zeros(())), "_keras_logits")  # Raises if it was renamed.
    cast = tf.cast(outputs, dtype)
    if hasattr(outputs, "_keras_logits"):
        cast._keras_logits = tf.cast(outputs._keras_logits, dtype)
    return cast


def slots_at(optimizer: keras.optimizers.Optimizer, index: Callable[[], int]) -> dict[str, Any]:
    """The optimizer's state for the variable at `index()`, as far as it has neutral names."""
    return {
        slot: private(optimizer, attribute)[index()]
        for kind, slot, attribute, setting in SLOTS
        if isinstance(optimizer, kind) and (setting is None or getattr(optimizer, setting, None))
    }


def decays(optimizer: keras.optimizers.Optimizer, variable: Any) -> bool:
    return bool(private(optimizer, "_use_weight_decay")(variable))


def copy_decay_exclusions(source: Any, target: Any) -> None:
    """Carries over the effect of `exclude_from_weight_decay`, which `get_config` leaves out."""
    target.exclude_from_weight_decay()  # The attributes exist only after this call.
    private(target, "_exclude_from_weight_decay")
    for name in [name for name in vars(target) if name.startswith("_exclude_from_weight_decay")]:
        vars(target)[name] = vars(source).get(name, vars(target)[name])


def tensorflow_internal(path: str) -> Any:
    """A module under `tensorflow.python` that `import tensorflow` loads, such as `ops.io_ops`."""
    return private(sys.modules, f"tensorflow.python.{path}")


def native_file_io() -> Any:
    """The C++ functions behind `tf.io.gfile`."""
    return tensorflow_internal("lib.io._pywrap_file_io")


def is_exporting() -> bool:
    """Whether a function is being traced to go into a SavedModel."""
    return bool(private(tensorflow_internal("saved_model.save_context"), "in_save_context")())


# What takes a path to C++ past `tf.io.gfile`: a module under `tensorflow.python`, a function or a
# method in it, the parameter, and what is done at that path.
PATH_TAKERS = [
    ("ops.gen_io_ops", "save_v2", "prefix", "write"),
    ("ops.gen_io_ops", "restore_v2", "prefix", "read_checkpoint"),
    ("ops.gen_io_ops", "write_file", "filename", "write"),
    ("ops.gen_io_ops", "read_file", "filename", "read"),
    ("ops.gen_io_ops", "merge_v2_checkpoints", "checkpoint_prefixes", "write"),
    ("ops.gen_io_ops", "merge_v2_checkpoints", "destination_prefix", "write"),
    ("ops.gen_logging_ops", "print_v2", "output_stream", "print"),
    ("ops.gen_summary_ops", "create_summary_file_writer", "logdir", "write"),
    ("ops.gen_lookup_ops", "initialize_table_from_text_file_v2", "filename", "read"),
    ("ops.gen_dataset_ops", "cache_dataset", "filename", "cache"),
    ("ops.gen_dataset_ops", "cache_dataset_v2", "filename", "cache"),
    ("ops.gen_dataset_ops", "tf_record_dataset", "filenames", "read"),
    ("ops.gen_dataset_ops", "text_line_dataset", "filenames", "read"),
    ("ops.gen_dataset_ops", "fixed_length_record_dataset_v2", "filenames", "read"),
    ("ops.gen_experimental_dataset_ops", "csv_dataset_v2", "filenames", "read"),
    ("ops.gen_experimental_dataset_ops", "dataset_to_tf_record", "filename", "write"),
    ("ops.gen_experimental_dataset_ops", "save_dataset", "path", "write"),
    ("ops.gen_experimental_dataset_ops", "save_dataset_v2", "path", "write"),
    ("ops.gen_experimental_dataset_ops", "snapshot_dataset_v2", "path", "write"),
    ("ops.gen_experimental_dataset_ops", "load_dataset", "path", "read_dataset"),
    ("lib.io.tf_record", "TFRecordWriter.__init__", "path", "write"),
    ("lib.io.tf_record", "tf_record_iterator", "path", "read"),
    ("profiler.profiler_v2", "start", "logdir", "write"),
    ("training.py_checkpoint_reader", "CheckpointReader.__init__", "prefix", "read_checkpoint"),
    ("saved_model.save", "pywrap_saved_model.Save", "export_dir", "write"),
    ("saved_model.load", "Loader.__init__", "export_dir", "read_model"),
    *(
        ("saved_model.fingerprinting", f"fingerprinting_pywrap.{name}", "export_dir", "read_model")
        for name in ("CreateFingerprintDef", "ReadSavedModelFingerprint", "SingleprintFromFP")
    ),
]


def observe_eager_operations(callback: Callable[..., None]) -> AbstractContextManager[Any]:
    """Calls `callback(op_type, inputs, attrs, outputs, op_name, graph)` after each operation."""
    module = private(sys.modules, "tensorflow.python.framework.op_callbacks")
    stack = ExitStack()
    private(module, "add_op_callback")(callback)
    stack.callback(private(module, "remove_op_callback"), callback)
    return stack


def repeat_operation(op_type: str, attrs: dict[str, Any], inputs: list[tf.Tensor]) -> list[Any]:
    """Adds to the present graph an operation that `observe_eager_operations` reported."""
    framework = private(sys.modules, "tensorflow.python.framework")
    remaining = iter(inputs)
    arguments = dict(attrs)
    for each in private(framework, "op_def_registry").get(op_type).input_arg:
        count = attrs.get(each.number_attr) or len(attrs.get(each.type_list_attr, ()))
        values = [next(remaining) for _ in range(count)] if count else next(remaining)
        for inferred in (each.type_attr, each.number_attr, each.type_list_attr):
            arguments.pop(inferred, None)
        arguments[each.name] = values
    return list(
        tf.nest.flatten(private(framework, "op_def_library").apply_op(op_type, **arguments))
    )


def shuffles(dataset: tf.data.Dataset) -> bool:
    inputs = private(dataset, "_inputs")()
    return "Shuffle" in type(dataset).__name__ or any(map(shuffles, inputs))


LOSS_ATTRIBUTES = "_keras_logits", "_keras_mask"
"""What Keras leaves on a model's outputs for its losses."""
RATE_ATTRIBUTE = "_learning_rate"


def without_rate(optimizer: keras.optimizers.Optimizer) -> AbstractContextManager[Any]:
    """Lets an optimizer give its config, since a user's schedule need not have a `get_config`."""
    held = vars(optimizer)
    return mock.patch.dict(held, {RATE_ATTRIBUTE: 1.0} if RATE_ATTRIBUTE in held else {})


def layer_arguments(layer: keras.layers.Layer, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All that a layer's `call` was given, by name."""
    given = inspect.signature(type(layer).call).bind(layer, *args, **kwargs).arguments
    return dict(list(given.items())[1:]) | given.pop("kwargs", {})


PORTED_TF_FUNCTIONS = [
    *((tf.nn, name, name) for name in ("gelu", "silu", "softmax", "log_softmax", "dropout")),
    (tf.nn, "swish", "silu"),
    (tf.random, "normal", "normal"),
    (tf.random, "uniform", "uniform"),
    (tf.image, "resize", "resize"),
    (tf, "repeat", "repeat"),
    (tf, "tensordot", "tensordot"),
    (tf, "eye", "eye"),
    (tf, "linspace", "linspace"),
    (tf, "roll", "roll"),
    (tf, "clip_by_value", "clip"),
    *((module, "reduce_logsumexp", "logsumexp") for module in (tf, tf.math)),
]
"""The functions that a port calls as a whole: each one's module, its name, and its emitter's."""
