"""Reads a Keras model's signature: the inputs that it takes, and the targets that suit its loss."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_impl.build import build_model
from tf_impl.inspect import catalog
from tf_impl.inspect.construction import BuildMonitor
from tf_impl.inspect.describe import trace
from tf_impl.inspect.hooks import patch
from tf_impl.inspect.untraceable import zeros_for_untraceable
from tf_impl.passes import StockPass
from tf_impl.recipe import compiled_with
from twinrun.shared.config.schema import Config
from twinrun.shared.data.arrays import mapped, members, packed_like
from twinrun.shared.data.dataset import Dataset, Examples, TargetKind
from twinrun.shared.data.made_up import GIVE_DATA, InputSpec, Signature, TargetSpec, filled
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import PROBE_SAMPLES, Flow, Output
from twinrun.shared.model.factories import first_use, users_traceback
from twinrun.shared.model.losses import classifies
from twinrun.shared.train.replica import ReplicaSpec

NO_INPUT_SPEC = f"The Keras model has no input spec, from which inputs could be made. {GIVE_DATA}"
_FREE_LENGTHS = (12, 32, 96, 224, 4)
"""Tried in turn for the axes of length None."""
_KINDS_BY_WORD: dict[str, TargetKind] = {
    "sparse": "labels",
    "categorical": "distribution",
    **dict.fromkeys(("kld", "kl_d"), "distribution"),
    **dict.fromkeys(("binary", "bce", "hinge", "dice", "tversky"), "binary"),
    **dict.fromkeys(("error", "mse", "mae", "huber", "cosh", "poisson", "cosine"), "values"),
}
"""By the first of these words that is in a loss's name."""


def read_signature(spec: ReplicaSpec, *, with_targets: bool) -> Signature:
    spec, model = _built(spec)
    if (declared := declared_inputs(model)) is None:
        raise InputError(NO_INPUT_SPEC)
    inputs = _working_inputs(model, declared)
    return Signature(inputs, _targets(spec, model, inputs) if with_targets else None)


def fits(spec: ReplicaSpec) -> bool | None:
    """Whether the model declares the images and classes of `spec.data`. None: it has no spec."""
    spec, model = _built(spec)
    if (declared := declared_inputs(model)) is None:
        return None
    if len(members(declared)) != 1 or len(getattr(model, "outputs", None) or [None]) != 1:
        return False
    return _takes_images(members(declared)[0].shape[1:], spec.data) and all(
        classifies([Output(name="", flow=Flow(), shape=each.shape[1:])], spec.data)
        for each in getattr(model, "outputs", None) or ()
        if None not in each.shape[1:]
    )


def _built(spec: ReplicaSpec) -> tuple[ReplicaSpec, keras.Model]:
    spec = replace(spec, config=replace(spec.config, precision="float32"))
    with BuildMonitor(spec.config).active():
        return spec, build_model(spec)


def _takes_images(shape: tuple[int | None, ...], data: Dataset) -> bool:
    height, width, channels = data.train.inputs.shape[1:]
    layouts = [(height, width, channels), (channels, height, width), (height, width)]
    return any(
        len(shape) == len(each) and all(a in (None, b) for a, b in zip(shape, each, strict=True))
        for each in layouts
    )


def declared_inputs(model: keras.Model) -> Any:
    """The model's `Input`s as it nests them, or one for the shape that it was built for."""
    if inputs := getattr(model, "inputs", None):
        nested = inputs if isinstance(model, keras.Sequential) else model.input
        return nested[0] if isinstance(nested, list | tuple) and len(nested) == 1 else nested
    shape = (model.get_build_config() or {}).get("input_shape")
    is_one = isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape)
    return keras.Input(shape[1:]) if shape and is_one else None


def _working_inputs(model: keras.Model, declared: Any) -> Any:
    """`InputSpec`s on which the model runs."""
    free = any(None in getattr(each, "shape", ())[1:] for each in members(declared))
    errors = []
    for length in _FREE_LENGTHS if free else _FREE_LENGTHS[:1]:
        inputs = mapped(partial(_input_spec, free_length=length), declared)
        try:
            return _with_vocabularies(model, inputs)
        except Exception as error:
            errors.append(error)
    raise InputError(
        "The Keras model fails on inputs made from its input spec:\n"
        f"{users_traceback(errors[0])}\n{GIVE_DATA}"
    ) from errors[0]


def _input_spec(declared: Any, free_length: int) -> InputSpec:
    dtype = tf.as_dtype(getattr(declared, "dtype", "string"))
    if dtype == tf.string:
        raise InputError(
            "Inputs can be made up only for one flat list or dict of numbers, and the Keras "
            f"model takes {declared}. {GIVE_DATA}"
        )
    shape = tuple(length or free_length for length in declared.shape[1:])
    if dtype.is_floating:
        return InputSpec(shape, "floats")
    if dtype == tf.uint8:
        return InputSpec(shape, "bytes")
    return InputSpec(shape, "flags" if dtype.is_bool else "integers")


def _with_vocabularies(model: keras.Model, inputs: Any) -> Any:
    """Marks as ids each input that, when raised by one, raises the indices into a table by one.

    That finds a table inside any custom layer, and behind an `Input` of Keras's default float32.
    """
    specs = members(inputs)
    at_zero = _lookups(model, filled(inputs, [0] * len(specs), PROBE_SAMPLES))
    for index, spec in enumerate(specs):
        values = [int(each == index) for each in range(len(specs))]
        raised = _lookups(model, filled(inputs, values, PROBE_SAMPLES))
        sizes = [
            size - int(before.max())
            for (size, before), (_, after) in zip(at_zero, raised, strict=False)
            if before.shape == after.shape and np.all(after - before == 1)
        ]
        if sizes:
            specs[index] = InputSpec(spec.shape, "ids", min(sizes))
    return packed_like(inputs, specs)


def _lookups(model: keras.Model, batch: Any) -> list[tuple[int, np.ndarray]]:
    """The length of the table and the indices, for each look-up of a pass."""
    found = []

    def recording(call: Any, size: int, indices: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            found.append((size, np.asarray(indices, np.float64)))
        return call(indices, *args, **kwargs)

    with ExitStack() as stack:
        for layer in {id(each): each for _, each in catalog.named_layers(model)}.values():
            if isinstance(layer, keras.layers.Embedding):
                patch(stack, layer, "call", partial(recording, layer.call, layer.input_dim))
            elif isinstance(layer, keras.layers.CategoryEncoding):
                patch(stack, layer, "call", partial(recording, layer.call, layer.num_tokens))
        model(mapped(tf.constant, batch), training=False)
    return found


def _targets(spec: ReplicaSpec, model: keras.Model, inputs: Any) -> Any:
    sample = Examples(filled(inputs, [0] * len(members(inputs)), PROBE_SAMPLES), None)
    with (
        first_use("The Keras model's first call", "float32", GIVE_DATA),
        zeros_for_untraceable(model),
    ):
        traced = trace(StockPass(model), sample)
    outputs = traced.description.outputs
    takes_ids = any(each.kind == "ids" for each in members(inputs))
    targets = [
        TargetSpec(output.shape, _target_kind(spec.config, output, loss, takes_ids))
        for output, loss in zip(outputs, _losses(spec, model, outputs), strict=True)
    ]
    if isinstance(traced.output_structure, dict):
        return {output.own_name: each for output, each in zip(outputs, targets, strict=True)}
    return targets if len(targets) > 1 else targets[0]


def _losses(spec: ReplicaSpec, model: keras.Model, outputs: list[Output]) -> list[Any]:
    """The user's loss for each output, in any form that `compile` takes; or None."""
    config = spec.config
    loss = None
    if config.loss.tf:
        loss = spec.factories.call("loss.tf", config.loss.tf)
    elif config.model.recipe == "own" and config.loss.name == "auto":
        loss = compiled_with(spec, model)[1]
    if isinstance(loss, dict) and "class_name" not in loss:
        return [loss.get(output.own_name) for output in outputs]
    if isinstance(loss, list | tuple):
        return [*loss, *[None] * len(outputs)][: len(outputs)]
    return [loss] * len(outputs)


def _target_kind(config: Config, output: Output, loss: Any, takes_ids: bool) -> TargetKind:
    has_classes = bool(output.shape) and output.shape[-1] > 1
    if loss is None and config.loss.name.endswith("error"):
        return "values"
    name = _name_of(loss).lower()
    kind = next((kind for word, kind in _KINDS_BY_WORD.items() if word in name), None)
    if kind and (has_classes or kind in ("binary", "values")):
        return kind
    if output.flow.ends_in("sigmoid"):
        return "binary"
    if has_classes and output.flow.ends_in("softmax", "log_softmax"):
        return "labels" if loss is None else "distribution"
    if loss is None and config.loss.name == "cross_entropy":
        return "labels" if has_classes else "binary"
    gives_logits = has_classes and (len(output.shape) == 1 or takes_ids)
    return "labels" if loss is None and gives_logits and not output.flow.operations else "values"


def _name_of(loss: Any) -> str:
    if isinstance(loss, dict):  # As a saved model holds it.
        return str(loss["config"] if loss["class_name"] == "function" else loss["class_name"])
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
