"""Loads what Keras 2 saved, from its config and weights alone: no stored code is run."""

import importlib
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import keras
import tensorflow as tf

from tf_impl.compat.common import private
from twinrun.shared.errors import InputError

_NAMESPACES = (
    *(keras.layers, keras.initializers, keras.regularizers, keras.constraints, keras.activations),
    *(keras.losses, keras.optimizers, keras.optimizers.schedules),
)
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_CLASSES = {name for each in _NAMESPACES for name in dir(each) if name[0].isupper()} - {"Lambda"}
_CLASSES |= {"Sequential", "Functional", "Model", "Policy", "LossScaleOptimizer", *_OP_LAYERS}
_CLASSES |= {"__tuple__", "__ellipsis__", "__tensor__", "__numpy__", "__slice__", "TensorShape"}
_FUNCTIONS = {name for each in (keras.activations, keras.losses) for name in dir(each)}
_FUNCTIONS -= {"get", "serialize", "deserialize"}
_KERAS_MODULE = re.compile(r"(tf_)?keras(\.\w+)*")
_PLAIN_OPERATION = re.compile(
    r"""(compat\.v1\.)?(
        (math|linalg)\.[a-z]\w* | __operators__\.(add|getitem|eq|ne)
        | nn\.(relu6?|leaky_relu|elu|selu|gelu|silu|swish|softmax|log_softmax|softsign|bias_add
            |l2_normalize|moments|(avg|max)_pool([123]d)?|depth_to_space|space_to_depth)
        | image\.(resize|extract_patches)
        | broadcast_to|cast|clip_by_(value|norm)|concat|convert_to_tensor|einsum|expand_dims|fill
        | gather(_nd)?|identity|norm|one_hot|(ones|zeros)(_like)?|pad|range|rank|realdiv|repeat
        | reshape|reverse|roll|shape|size|slice|split|squeeze|stack|stop_gradient|strided_slice
        | tensordot|tile|transpose|unstack|where
    )""",
    re.VERBOSE,
)
_FIX = (
    "Code stored in a model file is never run. Pass a function that builds the model, with the "
    "saved weights: model.tf=file.py:function model.weights=FILE model.keras=2."
)


def load_model(path: str, edit: Callable[[Any], Any]) -> keras.Model:
    if Path(path).is_dir():
        # The folder's traced functions are never opened.
        metadata = _folder_metadata(path)
        config = {key: metadata.get(key) for key in ("class_name", "config")}
        refuse_stored_code(config, path)
        saved = keras.models.model_from_json(json.dumps(config))
        load_weights(saved, path)
    else:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                config = json.loads(archive.read("config.json"))
            config.pop("compile_config", None)
        else:
            with h5py.File(path) as file:
                config = json.loads(file.attrs["model_config"])
        refuse_stored_code(config, path)
        saved = keras.models.load_model(path, compile=False, safe_mode=True)
    model = keras.models.model_from_json(json.dumps(edit(json.loads(saved.to_json()))))
    model.set_weights(saved.get_weights())
    return model


def load_weights(model: keras.Model, path: str) -> None:
    if not Path(path).is_dir():
        model.load_weights(path)
        return
    prefix = str(Path(path) / "variables" / "variables")
    stored = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map()
    io_ops = private(sys.modules, "tensorflow.python.ops.io_ops")
    restore = io_ops.restore_v2

    def cast(file: Any, names: Any, slices: Any, dtypes: Any) -> list[tf.Tensor]:
        """A checkpoint gives a tensor only in the dtype in which it was saved."""
        values = restore(file, names, slices, [stored[name] for name in names])
        return list(map(tf.cast, values, dtypes))

    with patch.object(io_ops, "restore_v2", cast):
        model.load_weights(prefix).expect_partial().assert_existing_objects_matched()


def folder_training_config(path: str) -> dict[str, Any]:
    """What a SavedModel was compiled with."""

    def untupled(value: dict[str, Any]) -> Any:
        return value["items"] if value.get("class_name") == "__tuple__" else value

    text = json.dumps(_folder_metadata(path).get("training_config") or {})
    return dict(json.loads(text, object_hook=untupled))


def _folder_metadata(path: str) -> dict[str, Any]:
    file = Path(path) / "keras_metadata.pb"
    if not file.is_file():
        raise InputError(
            f"{path} has no keras_metadata.pb, so it holds traced functions and no layers. {_FIX}"
        )
    metadata = importlib.import_module("tf_keras.protobuf.saved_metadata_pb2").SavedMetadata()
    metadata.ParseFromString(file.read_bytes())
    return dict(json.loads(next(n.metadata for n in metadata.nodes if n.node_path == "root")))


def refuse_stored_code(config: Any, owner: str = "The saved config") -> None:
    """Raises unless all that a config names is Keras's own, or a plain TensorFlow operation."""
    for found in _stored_code(config):
        raise InputError(f"{owner} holds {found}. {_FIX}")


def _stored_code(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and "class_name" in config:
        name, inner, module = (config.get(key) for key in ("class_name", "config", "module"))
        is_function = name == "function"
        known = str(inner) in _FUNCTIONS if is_function else str(name) in _CLASSES
        # Keras saves its own functions as `builtins`, and imports any other module that is named.
        own_module = module is None or (is_function and module == "builtins")
        if not known or not (own_module or _KERAS_MODULE.fullmatch(str(module))):
            custom = f"the custom object {inner if is_function else name}"
            yield "a Lambda layer" if name == "Lambda" else custom
        elif name in _OP_LAYERS:
            operation = str(inner.get("function")) if isinstance(inner, dict) else ""
            if not _PLAIN_OPERATION.fullmatch(operation):
                yield f"a call of tf.{operation}, which is no plain math or array operation"
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _stored_code(item)
