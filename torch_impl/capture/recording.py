"""Records what a function does, to learn whether a CUDA graph of it would do the same each time.

A graph repeats kernels, with the addresses and Python values that they had at its capture. It
raises nothing if those have changed since, and the model trains on stale ones.
"""

import pickle
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_impl.compat import flattened, observed_operators, tensors_in

T = TypeVar("T")
Holders = Mapping[str, object]
"""By name, the objects whose attributes a call must leave as they are."""
_ATEN: Any = torch.ops.aten
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_VALUES = int, float, str, np.number, np.ndarray, *_GENERATORS


@dataclass
class Recording:
    """The operators of one call, and what in that call alone rules a graph out."""

    device: torch.device
    calls: list[tuple[str, list[object]]] = field(default_factory=list)
    """Each operator's name and arguments. A tensor is its shape, and its address if it is older."""
    obstacle: str | None = None
    _made_here: set[int] = field(default_factory=set)
    older: list[torch.UntypedStorage] = field(default_factory=list)
    """Kept alive, or a tensor that replaces one of them could get its address."""

    def run(self, function: Callable[[], T], holders: Holders) -> T:
        before = _python_state(holders)
        with observed_operators(self._add):
            result = function()
        after = _python_state(holders)
        if changed := [name for name in after if after[name] != before.get(name)]:
            self.obstacle = self.obstacle or f"it changes {changed[0]}, which a replay would not"
        return result

    def difference(self, earlier: "Recording") -> str | None:
        """Why a graph of the earlier call would not have made this one."""
        if self.calls == earlier.calls:
            return None
        names = (new[0] for new, old in zip(self.calls, earlier.calls, strict=False) if new != old)
        return f"its operations change from step to step, at {next(names, 'the end')}"

    def _add(self, operator: Any, arguments: Any, keywords: Any, result: Any) -> None:
        if operator.namespace == "profiler":
            return
        given = tensors_in(arguments, keywords)
        made = tensors_in(result)
        self.obstacle = self.obstacle or self._obstacle_in(operator, given, made)
        if self.obstacle:
            return
        leaves, _ = flattened([arguments, keywords])
        self.calls.append((str(operator), [self._described(each) for each in leaves]))
        storages = (each for each in leaves if isinstance(each, torch.UntypedStorage))
        aliased = {*map(_address, given), *(each.data_ptr() for each in storages)}
        self._made_here |= set(map(_address, made)) - aliased

    def _described(self, value: Any) -> object:
        if isinstance(value, torch.UntypedStorage):  # Its `repr` would read every byte.
            return self._older_address(value)
        if not isinstance(value, Tensor):
            return repr(value)
        address = self._older_address(value.untyped_storage())
        return value.shape, value.dtype, value.storage_offset(), address

    def _older_address(self, storage: torch.UntypedStorage) -> int | None:
        if storage.data_ptr() in self._made_here:
            return None
        self.older.append(storage)
        return int(storage.data_ptr())

    def _obstacle_in(self, operator: Any, given: list[Tensor], made: list[Tensor]) -> str | None:
        if any(each.layout != torch.strided for each in given + made):
            return f"it has sparse tensors, at {operator}"
        if torch.Tag.data_dependent_output in operator.tags:
            return "it reads a tensor's value in Python, as item() and if do"
        by_mask = any(each.dtype in (torch.bool, torch.uint8) for each in given[1:])
        has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags
        if by_mask if operator is _ATEN.index.Tensor else has_dynamic_shape:
            return f"the shape of the result of {operator} depends on the data"
        if operator is _ATEN.lift_fresh.default:
            return "it makes a tensor from Python's or NumPy's values"
        # Attention keeps its seeds on the host, as scalars beside its results.
        on_host = [each.device.type != self.device.type for each in made]
        copies = any(t.device.type != self.device.type and t.ndim and t.numel() for t in given)
        if not operator.is_view and (copies or (on_host and all(on_host))):
            return f"it has tensors on the host, at {operator}"
        return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _python_state(holders: Holders) -> dict[str, object]:
    """What a model may change now and act on only much later, such as a count of its calls."""
    state: dict[str, object] = {
        "the state of Python's random": random.getstate(),
        "the state of numpy.random": pickle.dumps(np.random.get_state()),
    }
    for path, holder in holders.items():
        for name, value in getattr(holder, "__dict__", {}).items():
            leaves, _ = flattened(value)
            state[f"{path}.{name}"] = [
                pickle.dumps(each) if isinstance(each, _VALUES) else None for each in leaves
            ]
    return state
