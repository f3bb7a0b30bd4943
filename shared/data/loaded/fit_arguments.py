"""Making a `Dataset` of the dict of `fit`'s arguments that a `data.load` function returns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from twinrun.shared.config.keys import suggestion
from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.arrays import mapped, members, named, packed_like
from twinrun.shared.data.dataset import Dataset, Split, TargetKind
from twinrun.shared.data.loaded.conversion import as_arrays, labelled
from twinrun.shared.data.loaded.streams import PARTS, is_stream, read_stream
from twinrun.shared.data.loaded.targets import class_count, class_weights, target_kind
from twinrun.shared.data.samples import Rows, quoted, require_one_length, require_one_shape
from twinrun.shared.data.splits import samples_hash, split_in_two, unseen_class_notes
from twinrun.shared.data.targets import must_be_classes, require_classes
from twinrun.shared.errors import InputError

_KEYS = (*PARTS, "class_weight", "validation_data")
_VALIDATION = "validation_data's "
_ELSEWHERE = {
    "batch_size": "Set train.batch_size instead.",
    "epochs": "Set train.epochs instead.",
    "steps_per_epoch": "Set train.steps_per_epoch instead.",
    "validation_split": "Set data.eval_fraction instead, or return validation_data.",
    "validation_steps": "Set eval.max_samples instead.",
    "shuffle": "Leave it out: twinrun shuffles the samples itself, by the seed.",
    **dict.fromkeys(
        ("callbacks", "verbose", "initial_epoch", "validation_batch_size", "validation_freq"),
        "Leave it out: twinrun runs the training loop, which the train.* keys set up.",
    ),
    **dict.fromkeys(("x_train", "y_train"), "Name the training data x and y."),
    **dict.fromkeys(("x_test", "y_test", "x_val", "y_val"), "Return validation_data=(x, y)."),
}
_ONE_LENGTH = (
    "Give every array one row for each sample. A list of arrays is read as several inputs or "
    "targets (numpy.stack joins samples), and a list of plain lists as one array."
)


def as_dataset(arguments: Any, config: DataConfig) -> Dataset:
    _require_known_keys(arguments, config)
    notes: list[str] = []
    splits = [_training_split(arguments, notes)]
    class_weight = arguments.get("class_weight")
    if class_weight is not None and splits[0].weights is not None:
        raise InputError(
            "There are both class_weight and sample weights, which fit refuses too. "
            "Multiply the class weights into sample_weight."
        )
    if arguments.get("validation_data") is not None and not config.holdout:
        splits.append(_like(splits[0], _validation_split(arguments["validation_data"], notes)))
    kinds, classes = _read_targets(splits, config)
    if len(splits) == 1:
        splits = split_in_two(splits[0], "x", config, notes)
    train, evaluation = splits
    if classes:
        notes += unseen_class_notes(train, evaluation)
    if class_weighted := class_weight is not None:
        train = replace(train, weights=class_weights(class_weight, train.targets, notes))
    nesting = [_nesting(part) for split in (train, evaluation) for part in vars(split).values()]
    sha256 = samples_hash(train, evaluation, repr((nesting, class_weighted)))
    return Dataset(
        train, evaluation, "loaded", classes, 0.0, 1.0, sha256, notes, kinds, class_weighted
    )


def _require_known_keys(arguments: Any, config: DataConfig) -> None:
    returned = f"data.load={config.load} returned"
    if not isinstance(arguments, Mapping):
        what = "None" if arguments is None else f"a {type(arguments).__name__}"
        raise InputError(f"{returned} {what}. Return a dict of fit's arguments: dict(x=x, y=y).")
    for key in (str(key) for key in arguments if key not in _KEYS):
        fix = _ELSEWHERE.get(key) or f"It may return {', '.join(_KEYS)}."
        near = "" if key in _ELSEWHERE else suggestion(key.lower(), _KEYS)
        raise InputError(f"{returned} the key {quoted([key])}. {fix}{near}")
    if arguments.get("x") is None:
        raise InputError(f"{returned} no x. Return the inputs under that key.")


def _training_split(arguments: Mapping[str, Any], notes: list[str]) -> Split:
    x, *others = (arguments.get(name) for name in PARTS)
    if not is_stream(x):
        return _checked(_from_arrays([x, *others], ""), "")
    if any(other is not None for other in others):
        raise InputError(
            "x is a data set, so y and sample_weight cannot be given beside it, as in fit. "
            "Have it yield (x, y) or (x, y, sample_weight)."
        )
    return _checked(read_stream(x, "the data set", notes), "")


def _validation_split(given: Any, notes: list[str]) -> Split:
    if is_stream(given):
        return _checked(read_stream(given, "validation_data", notes), _VALIDATION)
    parts = list(given) if isinstance(given, tuple | list) else [given]
    if not 1 <= len(parts) <= len(PARTS):
        raise InputError(
            f"validation_data has {len(parts):,} members. "
            "Give (x, y), (x, y, sample_weight) or a data set."
        )
    return _checked(_from_arrays([*parts, None, None], _VALIDATION), _VALIDATION)


def _from_arrays(parts: list[Any], prefix: str) -> Split:
    return Split(*(as_arrays(p, prefix + name) for p, name in zip(parts, PARTS, strict=False)))


def _checked(split: Split, prefix: str) -> Split:
    """The split, once it is known to be sound, with its weights in the order of its targets."""
    arrays: list[Rows] = []
    for part, name in zip(vars(split).values(), PARTS, strict=True):
        if not members(part) and (part is not None or name == "x"):
            raise InputError(f"{prefix}{name} holds no arrays. Give it one, or a list or dict.")
        arrays += labelled(part, prefix + name)
    require_one_length(arrays, _ONE_LENGTH)
    for rows in arrays:
        rows.require_numbers()
    # A column of weights, as a Series gives, is one weight for each sample.
    weights = mapped(lambda each: each[:, 0] if each.shape[1:] == (1,) else each, split.weights)
    if isinstance(weights, list | dict):
        weights = _nested_like(split.targets, weights, f"{prefix}y", f"{prefix}sample_weight")
    elif weights is not None and weights.ndim > 1 and len(members(split.targets)) > 1:
        raise InputError(
            f"{prefix}sample_weight has shape {weights.shape}, but one array for several targets "
            "must have one weight for each sample, as in fit. Give one array for each target."
        )
    return replace(split, weights=weights)


def _nesting(nested: Any) -> str:
    if isinstance(nested, dict):
        return f"a dict of {', '.join(map(repr, nested))}"
    if isinstance(nested, list):
        return f"a list of {len(nested)}"
    return "absent" if nested is None else "one array"


def _nested_like(model: Any, nested: Any, model_name: str, name: str) -> Any:
    """`nested` with its keys in `model`'s order. Raises if it is nested otherwise."""
    by_name = named(nested)
    if isinstance(model, dict) != isinstance(nested, dict) or by_name.keys() != named(model).keys():
        raise InputError(
            f"{model_name} is {_nesting(model)}, but {name} is {_nesting(nested)}. Make them alike."
        )
    return packed_like(model, (by_name[key] for key in named(model)))


def _like(train: Split, evaluation: Split) -> Split:
    """`evaluation` with the training split's order of keys, and its dtypes."""
    parts = []
    given = {"x": (train.inputs, evaluation.inputs), "y": (train.targets, evaluation.targets)}
    for name, (model, part) in given.items():
        part = _nested_like(model, part, name, _VALIDATION + name)
        pairs = zip(labelled(model, name), labelled(part, _VALIDATION + name), strict=True)
        parts.append(packed_like(part, [_array_like(*pair) for pair in pairs]))
    weights = evaluation.weights
    if isinstance(weights, dict):
        weights = _nested_like(train.targets, weights, "y", f"{_VALIDATION}sample_weight")
    return Split(parts[0], parts[1], weights)


def _array_like(model: Rows, rows: Rows) -> np.ndarray:
    require_one_shape([model, rows])
    dtype = model.values.dtype
    # A model gets each kind in one dtype, whatever its width. Only bytes are unsigned here.
    if dtype.kind == rows.values.dtype.kind:
        return rows.values
    with np.errstate(invalid="ignore", over="ignore"):
        converted = rows.values.astype(dtype)
    rows.reject(
        converted != rows.values,
        f"does not fit {dtype}, the dtype of {model.source}. Give both the same dtype.",
    )
    return converted


def _read_targets(splits: list[Split], config: DataConfig) -> tuple[list[TargetKind], int | None]:
    """Each target's kind, and the number of classes if there is one for each sample."""
    names = ("y", f"{_VALIDATION}y")
    by_split = [labelled(split.targets, name) for split, name in zip(splits, names, strict=False)]
    targets = [list(parts) for parts in zip(*by_split, strict=True)]
    arrays = [[rows.values for rows in parts] for parts in targets]
    kinds = [target_kind(each, config) for each in arrays]
    if must_be_classes(config) and set(kinds) <= {"values"}:
        raise InputError(
            "data.task=classification and data.classes are for classes, and y is not read as "
            "classes. Remove the key, or return class numbers."
        )
    if len(targets) != 1:
        if config.classes:
            raise InputError(
                f"data.classes is for one target, and y has {len(targets)}. Remove it."
            )
        return kinds, None
    require_classes(targets[0], kinds[0], config.classes)
    classes = class_count(arrays[0], kinds[0])
    return kinds, classes and (config.classes or classes)
