"""Records PyTorch's operations on a `Tape`, and repeats them in the check's precision."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_impl.compat import flattened, tensors_in
from twinrun.shared.script.tape import Operation, Tape
from twinrun.shared.script.updates import some_values

is_loss = re.compile("loss|entropy|kl_div").search
_PICKING = ("__getitem__", "index_select", "narrow")
_FROM_ARRAYS = ("tensor", "as_tensor")
_CLASS_WEIGHTS = ("weight", "pos_weight")
_FLOAT_CASTS = (Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Shares the tensor's memory where it can."""
    dense = tensor.detach().to_dense()
    return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy(force=True)


def widened(tensor: Tensor, device: torch.device) -> Tensor:
    dtype = torch.get_default_dtype() if tensor.is_floating_point() else None
    return tensor.detach().to(device, dtype, copy=True)


class OperationRecorder(TorchFunctionMode):
    """Records on `tape`, whenever there is one. It has a tape's `TensorTraits` too."""

    def __init__(self) -> None:
        super().__init__()
        self.tape: Tape | None = None
        self.on_loss: Callable[[str, Tensor, int], None] = lambda *_: None
        """Gets each loss function's name, result and number of rows, with or without a tape."""

    def is_per_sample(self, tensor: Tensor, size: int) -> bool:
        """Labels may have been flattened, with several rows for each sample."""
        rows = (*tensor.shape, 0)[0]
        return rows == size or (rows > size and rows % size == 0 and not tensor.is_floating_point())

    def is_trained(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def values(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(tensor.shape), tuple(some_values(to_numpy(tensor)).tolist())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tape = self.tape
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if is_loss(name) and isinstance(result, Tensor):
            self.on_loss(name, result, (*tensors_in(args, kwargs)[0].shape, 1)[0])
        if tape and tape is self.tape:
            outputs = [args[0]] if func is Tensor.__setitem__ else tensors_in(result)
            if outputs:
                tape.record(_operation(func, args, kwargs), tensors_in(args, kwargs), outputs)
        return result


def _operation(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Operation:
    leaves, nest = flattened((args, kwargs))
    others = [None if isinstance(each, Tensor) else each for each in leaves]
    positions = [at for at, each in enumerate(leaves) if isinstance(each, Tensor)]
    with_gradients = torch.is_grad_enabled()
    name = getattr(function, "__name__", "")

    def repeat(tensors: list[Tensor]) -> list[Tensor]:
        given = [torch.get_default_dtype() if _is_float_dtype(x) else x for x in others]
        for position, tensor in zip(positions, tensors, strict=True):
            given[position] = tensor
        args, kwargs = nest(given)
        with torch.set_grad_enabled(with_gradients and torch.is_grad_enabled()):
            if function in _FLOAT_CASTS:
                return [args[0].to(torch.get_default_dtype())]
            result = function(*args, **kwargs)
        return [args[0]] if function is Tensor.__setitem__ else tensors_in(result)

    rows = math.inf if name in _FROM_ARRAYS else 0
    if name in _PICKING and args and isinstance(args[0], Tensor):
        rows = (*args[0].shape, 0)[0]
    weights = [kwargs.get(key) for key in _CLASS_WEIGHTS if "entropy" in name or "nll" in name]
    weights = weights[1:] if "binary" in name else weights  # There, `weight` is by sample.
    fixed = (n for n, at in enumerate(positions) if any(leaves[at] is each for each in weights))
    return Operation(name, repeat, tuple(map(_comparable, others)), rows, frozenset(fixed))


def _is_float_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value.is_floating_point


def _comparable(value: Any) -> Any:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, np.ndarray):
        return tuple(some_values(value).tolist())
    return value if isinstance(value, int | float | None) else repr(value)
