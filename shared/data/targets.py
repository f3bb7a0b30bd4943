"""Inferring what a file's targets are, and numbering the classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.dataset import TargetKind
from twinrun.shared.data.samples import Rows, quoted, require_one_shape
from twinrun.shared.data.target_rows import are_distributions, one_hot_rows
from twinrun.shared.data.values import ValueStats, narrowest
from twinrun.shared.errors import InputError

MAX_CLASSES = 1_000_000
_DIGITS = 10
"""Labels below this are classes even with gaps, as in a subset of MNIST."""
_FEW_VALUES = 20
_MIN_PER_CLASS = 20
_FEW_BAD_ROWS = 3
_FEW_BAD_SHARE = 0.05
"""One-hot labels with no more other rows than either of these are damaged, not multi-hot."""
_READ_AS: dict[TargetKind, str] = {
    "labels": "a class number for each token or pixel",
    "distribution": "probabilities of the classes along the last axis",
    "binary": "zeros and ones that do not exclude each other, as in multi-hot rows or masks",
}


class Targets(NamedTuple):
    """Each split's targets, and what they are."""

    arrays: Sequence[np.ndarray | None]
    kind: TargetKind | None
    classes: int | None = None
    """Their number, if each sample is in one class."""


def no_targets(inputs: list[Rows], config: DataConfig, notes: list[str]) -> Targets:
    if must_be_classes(config):
        raise InputError(
            f"{inputs[0].source} comes with no labels. Add y, or remove data.task and data.classes."
        )
    notes.append("The data has no targets, so the model must compute its own loss.")
    return Targets([None] * len(inputs), None)


def convert_targets(parts: list[Rows], config: DataConfig, notes: list[str]) -> Targets:
    if config.task != "regression" and all(rows.values.dtype.kind in "US" for rows in parts):
        return _from_names([_as_column(rows) for rows in parts], config, notes)
    for rows in parts:
        if rows.values.dtype.kind == "U" and config.task == "regression":
            raise InputError(
                f"{rows.place(0)}: the label is text, and data.task=regression needs numbers. "
                "Change data.task or data.label."
            )
        rows.require_numbers()
    if config.task != "regression":
        columns = [_as_column(rows) for rows in parts]
        require_one_shape(columns)
        classify = _from_numbers if columns[0].values.ndim == 1 else _from_arrays
        if targets := classify(columns, config, notes):
            return targets
        notes.append("The targets are read as quantities, for regression; data.task sets this.")
    require_one_shape(parts)
    return Targets(narrowest([rows.values for rows in parts]), "values")


def _as_column(rows: Rows) -> Rows:
    """Flattens labels of shape (N, 1), and decodes those that are bytes."""
    values = rows.values
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", errors="backslashreplace")
    return replace(rows, values=values.reshape(-1) if values.size == len(values) else values)


def must_be_classes(config: DataConfig) -> bool:
    return config.task == "classification" or config.classes is not None


def _from_names(parts: list[Rows], config: DataConfig, notes: list[str]) -> Targets:
    for rows in parts:
        if rows.values.ndim > 1:
            raise InputError(f"{rows.source} has several names in a row. Give each sample one.")
    names = np.unique(parts[0].values).tolist()
    if all(name.isdecimal() for name in names):
        names.sort(key=lambda name: (len(name.lstrip("0")), name.lstrip("0")))
    if not must_be_classes(config) and len(names) > max(_FEW_VALUES, len(parts[0].values) / 2):
        raise InputError(
            f"{parts[0].source} has {len(names):,} different labels, such as {quoted(names[:2])}, "
            "for barely more samples. Check data.label, or set data.task=classification."
        )
    numbers = {name: number for number, name in enumerate(names)}
    arrays = [np.array([numbers.get(name, -1) for name in rows.values.tolist()]) for rows in parts]
    parts[-1].reject(arrays[-1] < 0, "is a class with no training sample. Mend or drop it.")
    if any(name != str(number) for name, number in numbers.items()):
        notes.append(f"Classes are numbered from 0 in this order: {quoted(names, limit=12)}.")
    return _checked(parts, arrays, config.classes or len(names))


def _from_arrays(parts: list[Rows], config: DataConfig, notes: list[str]) -> Targets | None:
    """Targets with several values for each sample. None if they are plainly quantities."""
    arrays = [rows.values for rows in parts]
    shape = arrays[0].shape[1:]
    one_hot = [one_hot_rows(array) for array in arrays]
    if len(shape) == 1 and all(rows.all() for rows in one_hot):
        return _checked(parts, [a.argmax(axis=1) for a in arrays], config.classes or shape[0])
    stats = ValueStats.of(*arrays)
    are_soft = stats.low >= 0 and np.allclose(arrays[0].sum(axis=-1), 1, atol=1e-3)
    mostly_one_hot = len(shape) == 1 and one_hot[0].mean() > 0.5
    if not (must_be_classes(config) or stats.whole or are_soft or mostly_one_hot):
        return None
    if shape[-1] > 1:
        _reject_damaged_one_hot(parts, one_hot)
    kind = _kind_of_arrays(arrays, stats, config)
    if kind is None or (kind == "labels" and mostly_one_hot):
        raise InputError(
            f"{parts[0].source} has targets of shape {shape} in {stats.low:g}..{stats.high:g}, "
            "which are not plainly class numbers, zeros and ones, or probabilities. "
            "Set data.task=regression, or use data.load to pass them as they are."
        )
    require_classes(parts, kind, config.classes)
    notes.append(
        f"The targets, of shape {shape}, are read as {_READ_AS[kind]}; "
        "data.task=regression reads quantities."
    )
    return Targets(narrowest(arrays), kind)


def _reject_damaged_one_hot(parts: list[Rows], one_hot: list[np.ndarray]) -> None:
    total = sum(mask.size for mask in one_hot)
    bad = total - sum(int(mask.sum()) for mask in one_hot)
    are_few = bad < total / 2 and bad <= max(_FEW_BAD_ROWS, _FEW_BAD_SHARE * total)
    if bad and (are_few or one_hot[0].all()):
        rows, good = next(pair for pair in zip(parts, one_hot, strict=True) if not pair[1].all())
        row = int(good.reshape(len(good), -1).all(axis=1).argmin())
        raise InputError(
            f"{rows.place(row)}: the label, of shape {rows.values.shape[1:]}, is not one-hot, "
            "as most are. Mend it; if it is right, use data.load or set data.task=regression."
        )


def _kind_of_arrays(
    arrays: list[np.ndarray], stats: ValueStats, config: DataConfig
) -> TargetKind | None:
    shape = arrays[0].shape[1:]
    if are_distributions(*arrays):
        return "distribution"
    if stats.binary and config.classes in (None, shape[-1]):
        return "binary"
    # With several channels, whole numbers are more likely an image.
    if not stats.whole or stats.high >= MAX_CLASSES or (len(shape) > 2 and shape[-1] > 1):
        return None
    # One negative number may mark what the loss ignores. More of them, or signs, are quantities.
    negatives = np.unique(np.concatenate([array[array < 0] for array in arrays]))
    are_signs = (stats.low, stats.high) == (-1, 1) and all(array.all() for array in arrays)
    return None if len(negatives) > 1 or are_signs else "labels"


def require_classes(parts: list[Rows], kind: TargetKind, classes: int | None) -> None:
    """Raises if the targets do not fit that number of classes."""
    if classes is None:
        return
    for rows in parts:
        if kind == "labels":
            rows.reject(
                np.greater_equal(rows.values, np.int64(classes)),
                f"is out of range for a label of {classes} classes, 0..{classes - 1}. "
                "Mend the row, or use more classes.",
            )
        elif classes != (width := max(2, rows.values.shape[-1] if rows.values.ndim > 1 else 1)):
            raise InputError(
                f"{rows.source} has {width} classes, not {classes}. Remove data.classes."
            )


def _from_numbers(parts: list[Rows], config: DataConfig, notes: list[str]) -> Targets | None:
    labels = np.concatenate([rows.values for rows in parts]).astype(np.float64)
    values, counts = np.unique(labels, return_counts=True)
    whole = bool((values % 1 == 0).all())
    if config.classes is None:
        _reject_outliers(parts, values, counts)
    if not must_be_classes(config):
        many = len(values) > _FEW_VALUES
        scattered = values[0] < 0 or values[-1] > 2 * len(values)
        if not whole or (many and scattered and len(values) * _MIN_PER_CLASS > len(labels)):
            return None
        gapless = values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values)
        if values[-1] >= _DIGITS and (not gapless or (many and counts.min() == 1)):
            raise InputError(
                f"{parts[0].source} has {len(values):,} different whole labels in {values[0]:.0f}.."
                f"{values[-1]:.0f}, which may be classes or quantities. "
                "Set data.task=classification or data.task=regression."
            )
    for rows in parts:
        numbers = rows.values.astype(np.float64)
        rows.reject(
            (numbers < 0) | (numbers >= MAX_CLASSES) | (numbers % 1 != 0),
            f"is out of range for a label, a whole number in 0..{MAX_CLASSES - 1}. "
            "Number the classes from 0, or set data.task=regression.",
        )
    classes = int(values[-1]) + 1
    is_typed_as_classes = parts[0].values.dtype.kind != "f" and classes <= _DIGITS
    if not (must_be_classes(config) or is_typed_as_classes):
        notes.append(
            f"The labels are read as {classes} classes; data.task=regression reads quantities."
        )
    if len(values) < classes:
        unused = np.setdiff1d(np.arange(classes), values)
        notes.append(f"Classes count from 0, and these have no sample: {quoted(unused)}.")
    return _checked(parts, [rows.values for rows in parts], config.classes or classes)


def _reject_outliers(parts: list[Rows], values: np.ndarray, counts: np.ndarray) -> None:
    """Rejects a rare 255 or 3.5 among classes 0..9, which would silently change the task."""
    present = set(values.tolist())
    first = end = 0 if 0 in present else 1
    while end in present:
        end += 1
    run_counts = counts[np.isin(values, np.arange(first, end))]  # Of the consecutive labels.
    if len(run_counts) > 2 and run_counts[-1] == 1 and run_counts[:-1].min() >= _MIN_PER_CLASS:
        end -= 1
    elif np.isin(values, np.arange(_DIGITS)).all():
        return
    classes = np.arange(first, end)
    outliers = counts[~np.isin(values, classes)].sum()
    if len(classes) > 1 and outliers <= max(1, counts.sum() // 100):
        for rows in parts:
            rows.reject(
                ~np.isin(rows.values, classes),
                f"is out of range, since nearly all labels are classes {first}..{end - 1}. "
                "Mend the row; if it is right, set data.classes or data.task=regression.",
            )


def _checked(parts: list[Rows], arrays: list[np.ndarray], classes: int) -> Targets:
    """`arrays` has the class numbers of `parts`. Rejects any that is not below `classes`."""
    arrays = [array.astype(np.int64) for array in arrays]
    numbered = [replace(rows, values=array) for rows, array in zip(parts, arrays, strict=True)]
    require_classes(numbered, "labels", classes)
    if classes < 2:
        raise InputError(
            f"{parts[0].source} has only one class. Check data.label, or set data.classes."
        )
    return Targets(arrays, "labels", classes)
