"""Seeded inputs and targets that suit a Keras model's signature, for a user who gives no data."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from twinrun.shared.data import cache
from twinrun.shared.data.arrays import mapped, members, named, packed_like
from twinrun.shared.data.dataset import Dataset, Split, TargetKind
from twinrun.shared.data.loaded.targets import class_count
from twinrun.shared.data.splits import samples_hash
from twinrun.shared.errors import InputError

GIVE_DATA = "Set data.path to a file or folder, or data.load=file.py:function."
_MIN_SAMPLES = 32
_MAX_SAMPLES = 640
_MAX_VALUES = 2**23
_EVAL_SAMPLES = 16


@dataclass(frozen=True)
class InputSpec:
    """One of a model's inputs."""

    shape: tuple[int, ...]
    """Of one sample."""
    kind: Literal["floats", "bytes", "ids", "integers", "flags"]
    """`ids` index a table. Nothing is known of the range of other `integers`."""
    vocabulary: int = 0
    """For `ids`, the length of the shortest table."""


@dataclass(frozen=True)
class TargetSpec:
    """The target of one of a model's outputs."""

    shape: tuple[int, ...]
    """Of the output for one sample."""
    kind: TargetKind


@dataclass(frozen=True)
class Signature:
    """A model's inputs and targets, nested as `fit` takes them."""

    inputs: InputSpec | list[InputSpec] | dict[str, InputSpec]
    targets: TargetSpec | list[TargetSpec] | dict[str, TargetSpec] | None = None


def prepare_made_up(signature: Signature) -> Path:
    """Returns the cache folder for `Dataset.open`. The samples are alike on every host."""
    try:
        return cache.stored(cache.key_for(signature), lambda: made_up(signature))
    except OSError as error:
        raise InputError(
            f"The made-up data could not be stored: {error}. "
            "Check that the cache (TWINRUN_CACHE) is writable and has room."
        ) from error


def made_up(signature: Signature) -> Dataset:
    specs = members(signature.inputs) + members(signature.targets)
    values = sum(math.prod(each.shape) for each in specs)
    count = min(max(_MAX_VALUES // values, _MIN_SAMPLES), _MAX_SAMPLES)
    # RandomState, because NumPy promises that its stream never changes.
    draw = np.random.RandomState(0)
    whole = Split(
        mapped(lambda spec: _inputs(spec, count + _EVAL_SAMPLES, draw), signature.inputs),
        mapped(lambda spec: _targets(spec, count + _EVAL_SAMPLES, draw), signature.targets),
    )
    train = whole.select(slice(count))
    evaluation = whole.select(slice(count, None))
    kinds = [each.kind for each in members(signature.targets)]
    classes = class_count(members(whole.targets), kinds[0]) if len(kinds) == 1 else None
    sha256 = samples_hash(train, evaluation, repr(signature))
    return Dataset(
        train, evaluation, "loaded", classes, 0.0, 1.0, sha256, [_note(signature)], kinds
    )


def filled(inputs: Any, values: list[int], samples: int) -> Any:
    """A batch for these `InputSpec`s, in which each input has its one value everywhere."""
    pairs = zip(members(inputs), values, strict=True)
    return packed_like(
        inputs,
        (np.full((samples, *spec.shape), value, _DTYPES[spec.kind]) for spec, value in pairs),
    )


_DTYPES = {
    "floats": "float32",
    "bytes": "uint8",
    "ids": "int64",
    "integers": "int64",
    "flags": "bool",
}


def _inputs(spec: InputSpec, count: int, draw: np.random.RandomState) -> np.ndarray:
    shape = (count, *spec.shape)
    is_sequence = len(shape) > 1 and shape[-1] > 1
    values: np.ndarray
    if spec.kind == "floats":
        values = draw.standard_normal(shape)
    elif spec.kind == "bytes":
        values = draw.randint(256, size=shape)
    elif not is_sequence:
        values = draw.randint(spec.vocabulary or 2, size=shape)
    else:
        # Zeros come only at the end and never fill a row, as in a padded sequence or its mask.
        # A model may mask them without saying so, and one that does not takes them like any id.
        steps = shape[-1]
        lengths = np.minimum(draw.randint(1, 2 * steps, size=(*shape[:-1], 1)), steps)
        top = spec.vocabulary or 2
        values = draw.randint(min(1, top - 1), top, size=shape) * (np.arange(steps) < lengths)
    return values.astype(_DTYPES[spec.kind])


def _targets(spec: TargetSpec, count: int, draw: np.random.RandomState) -> np.ndarray:
    shape = (count, *spec.shape)
    if spec.kind == "values":  # Positive, since some losses take their logarithm.
        return draw.uniform(0.1, 1, shape).astype(np.float32)
    if spec.kind == "binary":
        return draw.randint(2, size=shape).astype(np.float32)
    labels = draw.randint(shape[-1], size=shape[:-1]).astype(np.int64)
    if spec.kind == "labels":
        return labels
    return (labels[..., None] == np.arange(shape[-1])).astype(np.float32)


def _note(signature: Signature) -> str:
    def listed(specs: Any, words: Any) -> str:
        keyed = isinstance(specs, dict)
        return ", ".join(f"{key}: " * keyed + words(each) for key, each in named(specs).items())

    targets = listed(signature.targets, _target_words)
    return (
        "No data was given, so the inputs are made up from the Keras model's input spec: "
        f"{listed(signature.inputs, _input_words)}."
        + f" So are the targets: {targets}." * bool(targets)
        + f" What only your data brings out is not seen. {GIVE_DATA}"
    )


def _input_words(spec: InputSpec) -> str:
    words = {
        "floats": "standard normal values",
        "bytes": "bytes from 0 to 255",
        "ids": f"ids below {spec.vocabulary:,}",
    }
    return f"{words.get(spec.kind, 'zeros and ones')} of shape {spec.shape}"


def _target_words(spec: TargetSpec) -> str:
    if spec.kind == "labels":
        return f"labels below {spec.shape[-1]:,} of shape {spec.shape[:-1]}"
    words = {"distribution": "one-hot labels", "binary": "zeros and ones", "values": "values"}
    return f"{words[spec.kind]} of shape {spec.shape}"
