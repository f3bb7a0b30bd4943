"""What loaded targets are, and the sample weights that `class_weight` gives them."""

from typing import Any

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.dataset import TargetKind
from twinrun.shared.data.target_rows import are_distributions
from twinrun.shared.data.targets import MAX_CLASSES, must_be_classes
from twinrun.shared.data.values import ValueStats
from twinrun.shared.errors import InputError


def target_kind(arrays: list[np.ndarray], config: DataConfig) -> TargetKind:
    """`arrays` is one target, in each split."""
    if config.task == "regression":
        return "values"
    stats = ValueStats.of(*arrays)
    first = arrays[0]
    if first.dtype.kind in "iu" and not (stats.binary and first.ndim == 2 and first.shape[1] > 1):
        return "labels"
    if are_distributions(*arrays):
        return "distribution"
    is_column = first[0].size == 1
    if stats.binary and not (is_column and (config.classes or 2) > 2):
        return "binary"
    return "labels" if stats.whole and must_be_classes(config) else "values"


def class_count(arrays: list[np.ndarray], kind: TargetKind) -> int | None:
    """The number of classes, if the target puts each sample in one."""
    shape = arrays[0].shape[1:]
    stats = ValueStats.of(*arrays)
    if kind == "distribution":
        return shape[0] if len(shape) == 1 and stats.binary else None
    if kind == "values" or shape not in ((), (1,)) or stats.low < 0 or stats.high >= MAX_CLASSES:
        return None
    return max(2, int(stats.high) + 1)


def class_weights(class_weight: Any, targets: Any, notes: list[str]) -> np.ndarray:
    """Each sample's weight, as `fit` computes it. A class that is not named has the weight 1."""
    by_class = _validated(class_weight)
    if not isinstance(targets, np.ndarray):
        raise InputError(
            "class_weight needs y to be one array, as in fit. For several, give sample_weight."
        )
    if targets.ndim > 1 and targets.shape[-1] > 1:
        if not are_distributions(targets):
            if targets.ndim > 2:
                raise InputError(
                    f"class_weight cannot weigh targets of shape {targets.shape[1:]}, nor can it "
                    "in fit. Give sample_weight, with a weight for each token or pixel."
                )
            notes.append(
                "y is not one-hot, but class_weight takes the place of each row's largest value "
                "for its class, as fit does."
            )
        classes = targets.argmax(axis=-1)
    else:
        classes = np.rint(targets[..., 0] if targets.ndim > 1 else targets, dtype=np.float64)
    present, places = np.unique(classes, return_inverse=True)
    weights = np.array([by_class.get(int(number), 1.0) for number in present])
    return weights[places].reshape(classes.shape)


def _validated(class_weight: Any) -> dict[int, float]:
    fix = "Give a dict of finite weights by class number, such as {0: 1.0, 1: 5.0}."
    if not hasattr(class_weight, "items"):
        raise InputError(f"class_weight is of type {type(class_weight).__name__}. {fix}")
    by_class = {}
    for key, weight in class_weight.items():
        try:
            by_class[int(key)] = float(np.asarray_chkfinite(weight, np.float64))
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"class_weight has {key!r}: {weight!r}. {fix}") from None
    return by_class
