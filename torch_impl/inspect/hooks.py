"""Hooks for a PyTorch model: they record its layers' calls and replace its dropout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_impl.compat import tensors_in
from torch_impl.inspect import catalog
from torch_impl.inspect.layout import Permutation
from torch_impl.inspect.precision import HalfPrecisionOverride
from twinrun.shared.errors import InputError

_BY_VALUE = (functional.dropout, torch.dropout, torch.dropout_)
_BY_CHANNEL = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
"""The positional arguments of `scaled_dot_product_attention`."""


@dataclass
class HookedModel:
    """A module, and the modes and overrides under which twinrun calls it."""

    model: nn.Module
    images: bool
    """Inputs come as N, H, W, C, and the module is given N, C, H, W."""
    half: HalfPrecisionOverride = field(default_factory=HalfPrecisionOverride)
    autocast: bool = False
    """Compute in bfloat16. Otherwise `half` ignores the module's own casts to half precision."""
    disable_fused_dropout: bool = False
    """Switch off or unfuse the dropout inside fused kernels. This changes the module."""
    calls_train: bool = False
    """Call `model.train()` after each evaluation, as a plain loop does.
    Otherwise each submodule keeps its mode, as under Lightning's `Trainer`."""
    memory_format: torch.memory_format = torch.contiguous_format

    def __post_init__(self) -> None:
        modules: Any = self.model.modules() if self.disable_fused_dropout else ()
        self._fused_rates = {module: module.dropout for module in modules if fuses_dropout(module)}
        for module in self._fused_rates:
            module.dropout = 0.0

    def model_input(self, inputs: Tensor) -> Tensor:
        """Copies inputs to the module's layout, since it may change them in place."""
        if not self.images:
            return inputs.clone()
        return inputs.movedim(-1, 1).clone(memory_format=self.memory_format)

    @contextmanager
    def op_overrides(self) -> Iterator[None]:
        """Ignores casts to half precision and unfuses attention dropout, as the fields say."""
        with (
            nullcontext() if self.autocast else self.half,
            UnfusedAttention() if self.disable_fused_dropout else nullcontext(),
        ):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if self.calls_train:
                self.model.train()
            else:
                for module, training in modes.items():
                    module.training = training

    @contextmanager
    def fused_dropout_on(self) -> Iterator[None]:
        for module, rate in self._fused_rates.items():
            module.dropout = rate
        yield
        for module in self._fused_rates:
            module.dropout = 0.0


@contextmanager
def forward_hooks(
    model: nn.Module, on_call: Callable[[nn.Module, list[Tensor], list[Tensor]], None]
) -> Iterator[None]:
    """Calls `on_call` with each known module that runs, its inputs and its outputs."""

    def hook(module: nn.Module, arguments: Any, keywords: dict[str, Any], outputs: Any) -> None:
        data = [value for key, value in keywords.items() if "mask" not in key]
        on_call(module, tensors_in(arguments, data), tensors_in(outputs))

    with ExitStack() as stack:
        for module in filter(catalog.is_known, model.modules()):
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def fuses_dropout(module: nn.Module) -> bool:
    stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    return stacked or isinstance(module, nn.MultiheadAttention)


@dataclass(frozen=True)
class DropoutCall:
    """The arguments of a call of one of PyTorch's dropout functions."""

    inputs: Tensor
    rate: float
    drawn_axes: int
    """The mask varies along this many leading axes, and is broadcast along the rest."""
    in_place: bool

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> "DropoutCall | None":
        """Parses a call. Returns None unless it drops something."""
        if function not in _BY_VALUE + _BY_CHANNEL:
            return None
        given = dict(zip(("input", "p", "train"), arguments, strict=False)) | keywords
        if not given["p"] or not given.get("training", given.get("train")):
            return None
        in_place = given.get("inplace", function is torch.dropout_)
        axes = _drawn_axes(function, given["input"].ndim)
        return cls(given["input"], float(given["p"]), axes, in_place)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        shape = tuple(self.inputs.shape)
        return shape[: self.drawn_axes] + (1,) * (len(shape) - self.drawn_axes)


def _drawn_axes(function: Callable[..., Any], rank: int) -> int:
    """Given too few axes, `dropout1d` and `dropout3d` drop whole samples, not channels."""
    if function in _BY_VALUE:
        return rank
    unbatched = {functional.dropout1d: rank < 3, functional.dropout3d: rank < 5}
    return 1 if unbatched.get(function) else min(rank, 2)


def attention_rate(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> float:
    if function is not functional.scaled_dot_product_attention:
        return 0.0
    return float((dict(zip(_ATTENTION, arguments, strict=False)) | keywords).get("dropout_p", 0))


class UnfusedAttention(TorchFunctionMode):
    """Takes the dropout out of `scaled_dot_product_attention`, so that it can get a shared mask."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (rate := attention_rate(func, args, kwargs)):
            return func(*args, **kwargs)
        given = dict(zip(_ATTENTION, args, strict=False)) | kwargs | {"dropout_p": 0.0}
        value = given["value"]
        identity = torch.eye(value.shape[-2], dtype=value.dtype, device=value.device)
        # `@ identity` changes no value. It makes the tracker forget the query's order of axes.
        weights = func(**given | {"value": identity.expand(*value.shape[:-2], -1, -1)}) @ identity
        if given.get("enable_gqa"):
            value = value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)
        return func(**given) + (functional.dropout(weights, rate) - weights) @ value


class SharedDropout(TorchFunctionMode):
    """Replaces each call of dropout with the next of the given masks."""

    def __init__(self, masks: Iterable[tuple[Tensor, Permutation]]) -> None:
        super().__init__()
        self._pending = list(masks)

    def remaining(self) -> "SharedDropout":
        return SharedDropout(self._pending)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (call := DropoutCall.of(func, args, kwargs)):
            return func(*args, **kwargs)
        if not self._pending:
            raise InputError(
                "The PyTorch model calls dropout more often for some batches than for others, "
                "so its masks cannot be shared. Train it with dropout=native."
            )
        mask, permutation = self._pending.pop(0)
        if not mask.numel():
            return call.inputs
        keep = permutation.from_keras(mask, call.mask_shape)
        factor = keep.to(call.inputs.dtype).mul_(1 / (1 - call.rate))
        return call.inputs.mul_(factor) if call.in_place else call.inputs * factor
