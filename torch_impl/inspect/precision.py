"""Finds the half precision that a model asks for, and gives it the config's precision instead."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_impl.inspect.layout_tracking import tensors_in

_HALF = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_UNBOUNDED = ("exp", "expm1", "sinh", "cosh", "log", "log2", "log10", "log1p")
_CASTS = (Tensor.to, Tensor.type, Tensor.half, Tensor.bfloat16, Tensor.float)


class Widening(TorchFunctionMode):
    """While it is entered, autocast is off and casts to half precision do nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._weights: set[str] = set()
        self._autocasts: list[str | None] = []
        self.computes_in: set[str] = set()
        self.half_parameters: set[Tensor] = set()
        """Those that are stored in half precision, cast to it, or used under autocast."""

    @property
    def found(self) -> list[str]:
        mixed = sorted(self.computes_in - self._weights)
        return [
            *(f"{each} weights" for each in sorted(self._weights)),
            *map("mixed {}".format, mixed),
        ]

    def note_weights(self, model: nn.Module) -> None:
        self.half_parameters = {each for each in model.parameters() if each.dtype in _HALF}
        self._weights = {_HALF[each.dtype] for each in self.half_parameters}

    @contextmanager
    def noting_autocast(self) -> Iterator[None]:
        """By what was asked for, since autocast for a GPU switches itself off without one."""
        create, enter = torch.autocast.__init__, torch.autocast.__enter__
        leave = torch.autocast.__exit__

        def created(
            autocast: Any,
            device_type: str,
            dtype: Any = None,
            enabled: bool = True,
            *a: Any,
            **k: Any,
        ) -> None:
            create(autocast, device_type, dtype, enabled, *a, **k)
            autocast.asked_for = enabled and _HALF.get(
                dtype or torch.get_autocast_dtype(device_type)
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
        self.half_parameters.update(parameters if any(self._autocasts[-1:]) else ())
        device = next((each.device.type for each in tensors), None)
        casting = device and torch.is_autocast_enabled(device)
        with torch.autocast(str(device), enabled=False) if casting else nullcontext():
            result = func(*args, **kwargs or {})
        if func not in _CASTS or not isinstance(result, Tensor):
            return result
        if result.dtype in _HALF:
            self.computes_in.add(_HALF[result.dtype])
            self.half_parameters.update(parameters)
        elif not (self.computes_in and result.dtype == torch.float32):  # The cast back.
            return result
        return args[0].to(result.device, torch.get_default_dtype())


class Float32Range(TorchFunctionMode):
    """Notes the functions that would give an infinity in float32, where float64 still has room."""

    def __init__(self) -> None:
        super().__init__()
        self.exceeded: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _UNBOUNDED and args and args[0].dtype == torch.float64:
            given = args[0].detach()
            if (func(given).isfinite() & ~func(given.float()).isfinite()).any():
                self.exceeded.add(name)
        return func(*args, **kwargs or {})
