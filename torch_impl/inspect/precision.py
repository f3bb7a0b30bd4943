"""Detects where a model uses half precision, and where it would overflow in float32."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_impl.compat import tensors_in

_HALF = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_UNBOUNDED = ("exp", "expm1", "sinh", "cosh", "log", "log2", "log10", "log1p")
_CASTS = (Tensor.to, Tensor.type, Tensor.half, Tensor.bfloat16, Tensor.float)


class HalfPrecisionOverride(TorchFunctionMode):
    """Switches off autocast and casts to half precision while entered, and records them."""

    def __init__(self) -> None:
        super().__init__()
        self._weight_dtypes: set[str] = set()
        self._autocasts: list[str | None] = []
        self.computes_in: set[str] = set()
        self.parameters: set[Tensor] = set()
        """The parameters that are stored in half precision, cast to it, or used under autocast."""

    @property
    def found(self) -> list[str]:
        weights = [f"{dtype} weights" for dtype in sorted(self._weight_dtypes)]
        return weights + [
            f"mixed {each}" for each in sorted(self.computes_in - self._weight_dtypes)
        ]

    def record_weights(self, model: nn.Module) -> None:
        self.parameters = {each for each in model.parameters() if each.dtype in _HALF}
        self._weight_dtypes = {_HALF[each.dtype] for each in self.parameters}

    @contextmanager
    def watch_autocast(self) -> Iterator[None]:
        """Records the dtype asked for, since autocast for a GPU disables itself without one."""
        create = torch.autocast.__init__
        enter = torch.autocast.__enter__
        leave = torch.autocast.__exit__

        def created(autocast: Any, *args: Any, **kwargs: Any) -> None:
            create(autocast, *args, **kwargs)
            given = dict(zip(("device_type", "dtype", "enabled"), args, strict=False)) | kwargs
            autocast.asked_for = given.get("enabled", True) and _HALF.get(
                given.get("dtype") or torch.get_autocast_dtype(given["device_type"])
            )

        def entered(autocast: Any) -> Any:
            if asked_for := getattr(autocast, "asked_for", None):
                self.computes_in.add(asked_for)
            self._autocasts.append(asked_for)
            return enter(autocast)

        def left(autocast: Any, *error: Any) -> Any:
            self._autocasts.pop()
            return leave(autocast, *error)

        with patch.multiple(torch.autocast, __init__=created, __enter__=entered, __exit__=left):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensors_in(args, kwargs)
        parameters = [each for each in tensors if isinstance(each, nn.Parameter)]
        self.parameters.update(parameters if any(self._autocasts[-1:]) else ())
        device = next((each.device.type for each in tensors), None)
        casting = device and torch.is_autocast_enabled(device)
        with torch.autocast(str(device), enabled=False) if casting else nullcontext():
            result = func(*args, **kwargs or {})
        if func not in _CASTS or not isinstance(result, Tensor):
            return result
        if result.dtype in _HALF:
            self.computes_in.add(_HALF[result.dtype])
            self.parameters.update(parameters)
        elif not (self.computes_in and result.dtype == torch.float32):  # The cast back.
            return result
        return args[0].to(result.device, torch.get_default_dtype())


class Float32OverflowDetector(TorchFunctionMode):
    """Records the functions that are finite in float64 and would give an infinity in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _UNBOUNDED and args and args[0].dtype == torch.float64:
            given = args[0].detach()
            if (func(given).isfinite() & ~func(given.float()).isfinite()).any():
                self.functions.add(name)
        return func(*args, **kwargs or {})
