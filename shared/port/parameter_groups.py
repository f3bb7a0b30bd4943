"""The optimizer's parameter groups, for tensors that Keras treats or shapes otherwise."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from twinrun.shared.port.code import as_words, literal
from twinrun.shared.port.graph import Spec
from twinrun.shared.port.program import UnsupportedError
from twinrun.shared.port.tensors import Held

Settings = dict[str, Any]


def sees_whole_tensors(optimizer: Spec) -> bool:
    """Whether its update of one value depends on the rest of that value's tensor."""
    per_tensor = optimizer.name in ("Lamb", "Adafactor", "Muon")
    return per_tensor or bool(optimizer.settings.get("clipnorm"))


def groups_of(optimizer: Spec, trained: Sequence[Held]) -> list[tuple[Settings, list[Held]]]:
    """Each group's settings and tensors. A tensor with the optimizer's own settings is in none."""
    pieces = Counter(each.parameter.keys for each in trained)
    groups: dict[tuple[Any, ...], tuple[Settings, list[Held]]] = {}
    for held in trained:
        stacked = pieces[held.parameter.keys] > 1 and sees_whole_tensors(optimizer)
        settings = held.variable.group | ({"stacked": True} if stacked else _axes(optimizer, held))
        if settings:
            key = literal(list(settings.items())), held.parameter.keys if stacked else ()
            groups.setdefault(key, (settings, []))[1].append(held)
    return list(groups.values())


def _axes(optimizer: Spec, held: Held) -> Settings:
    """What Muon or Adafactor has to know of the tensor's axes in Keras."""
    shape: Any = held.variable.value.shape
    ranks = len(shape), held.values.ndim
    if optimizer.name == "Muon" and ranks.count(2) == 1 and "use_adam" not in held.variable.group:
        return {"shape": tuple(shape)} if len(shape) == 2 else {"use_adam": True}
    if optimizer.name != "Adafactor" or max(ranks) < 2 or ranks == (2, 2):
        return {}
    positions = np.arange(held.values.size).reshape(shape)
    converted = held.parameter.convert(positions).ravel()
    candidates = []
    for order in permutations(range(len(shape))):
        if np.array_equal((viewed := positions.transpose(order)).ravel(), converted):
            factored = tuple(sorted(np.argsort(order)[-2:].tolist()))
            settings = {"shape": viewed.shape} if viewed.shape != held.values.shape else {}
            candidates.append(settings | ({"factored": factored} if factored != (0, 1) else {}))
    if not candidates:
        raise UnsupportedError(as_words(f"Adafactor on {held.key}"))
    return min(candidates, key=len)  # Axes of length 1 leave a choice.
