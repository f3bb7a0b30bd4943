"""Inferring whether the task is classification or regression, and numbering the classes."""

from dataclasses import replace

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.samples import Rows, quoted, require_one_shape
from twinrun.shared.data.values import ValueStats, narrowest
from twinrun.shared.errors import InputError

MAX_CLASSES = 1_000_000
_DIGITS = 10
"""Labels below this are classes even with gaps, as in a subset of MNIST."""
_FEW_VALUES = 20
_MIN_PER_CLASS = 20
Targets = tuple[list[np.ndarray], int | None]
"""Each split's targets, and the number of classes: None for regression."""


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
        classify = _from_numbers if columns[0].values.ndim == 1 else _from_one_hot
        if targets := classify(columns, config, notes):
            return targets
        notes.append("The targets are read as quantities, for regression; data.task sets this.")
    require_one_shape(parts)
    return narrowest([rows.values for rows in parts]), None


def _as_column(rows: Rows) -> Rows:
    """Flattens labels of shape (N, 1), and decodes those that are bytes."""
    values = rows.values
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", errors="backslashreplace")
    return replace(rows, values=values.reshape(-1) if values.size == len(values) else values)


def _must_be_classes(config: DataConfig) -> bool:
    return config.task == "classification" or config.classes is not None


def _from_names(parts: list[Rows], config: DataConfig, notes: list[str]) -> Targets:
    for rows in parts:
        if rows.values.ndim > 1:
            raise InputError(f"{rows.source} has several names in a row. Give each sample one.")
    names = np.unique(parts[0].values).tolist()
    if all(name.isdecimal() for name in names):
        names.sort(key=lambda name: (len(name.lstrip("0")), name.lstrip("0")))
    if not _must_be_classes(config) and len(names) > max(_FEW_VALUES, len(parts[0].values) / 2):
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


def _from_one_hot(parts: list[Rows], config: DataConfig, notes: list[str]) -> Targets | None:
    shape = parts[0].values.shape[1:]
    one_hot = [np.zeros(len(rows.values), bool) for rows in parts]
    if len(shape) == 1:
        one_hot = [(p.values.sum(1) == 1) & (np.count_nonzero(p.values, 1) == 1) for p in parts]
    if all(rows.all() for rows in one_hot):
        return _checked(parts, [p.values.argmax(axis=1) for p in parts], config.classes or shape[0])
    stats = ValueStats.of(*(rows.values for rows in parts))
    are_soft = stats.low >= 0 and np.allclose(parts[0].values.sum(axis=-1), 1, atol=1e-3)
    if not (_must_be_classes(config) or stats.whole or are_soft or one_hot[0].mean() > 0.5):
        return None
    rows, good = next(pair for pair in zip(parts, one_hot, strict=True) if not pair[1].all())
    raise InputError(
        f"{rows.place(int(good.argmin()))}: the label, of shape {shape}, is not one-hot. "
        "Give each sample one class, or set data.task=regression."
    )


def _from_numbers(parts: list[Rows], config: DataConfig, notes: list[str]) -> Targets | None:
    labels = np.concatenate([rows.values for rows in parts]).astype(np.float64)
    values, counts = np.unique(labels, return_counts=True)
    whole = bool((values % 1 == 0).all())
    if config.classes is None:
        _reject_outliers(parts, values, counts)
    if not _must_be_classes(config):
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
    if not (_must_be_classes(config) or is_typed_as_classes):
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
    for rows, array in zip(parts, arrays, strict=True):
        replace(rows, values=array).reject(
            array >= classes,
            f"is out of range for a label of {classes} classes, 0..{classes - 1}. "
            "Mend the row, or use more classes.",
        )
    if classes < 2:
        raise InputError(
            f"{parts[0].source} has only one class. Check data.label, or set data.classes."
        )
    return arrays, classes
