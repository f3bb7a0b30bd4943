"""Tracks every tensor of a forward pass: which layers it came from, and its order in Keras."""

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_impl.compat import SET_GRAD_ENABLED, tensors_in
from torch_impl.inspect.hooks import DropoutCall, attention_rate
from torch_impl.inspect.layout import axes_of, channels_first, keys_for, ranks
from twinrun.shared.model.description import COUNTS_PADDING, Flow, pooling

_MOVES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "movedim", "moveaxis", "t", "T", "mT"),
    *("__getitem__", "select", "narrow", "chunk", "split", "unbind"),
}
_JOINS = {"cat", "concat", "concatenate", "hstack"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "mm", "einsum"}
_ACTIVATIONS = {
    *("relu", "relu6", "elu", "selu", "silu", "mish", "softplus"),
    *("tanh", "sigmoid", "softmax", "log_softmax"),
}
_STOP_GRADIENTS = {"detach", "detach_", "data", SET_GRAD_ENABLED}
_CARRY_NO_DATA = {"zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_full"}


class Provenance(NamedTuple):
    """The layers and operations that a tensor came from, and its sort keys (see `layout.py`)."""

    flow: Flow
    keys: Tensor


class TrackedDropout(NamedTuple):
    """A call of dropout in a tracked pass."""

    call: DropoutCall
    input: Provenance
    output: Tensor


def graph_of(tensors: list[Tensor], stop_at: Container[Any] = ()) -> Iterator[Any]:
    """Yields the autograd nodes behind the tensors, and goes no further back than `stop_at`."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            yield node
            if node not in stop_at:
                waiting += [earlier for earlier, _ in node.next_functions]


class TensorTracker(TorchFunctionMode):
    """Gives the result of each operation a `Provenance`, from those of its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self._provenance: dict[int, Provenance] = {}
        self._kept: list[Tensor] = []  # So that no id is reused.
        self._by_node: dict[Any, Tensor] = {}
        self.used: dict[int, Tensor] = {}
        self.dropouts: list[TrackedDropout] = []
        self.attention_dropout = 0.0
        self.needs_autograd = False
        """The model stops gradients, or a tensor came out of opaque code such as TorchScript."""

    def track(self, tensor: Tensor, flow: Flow, keys: Tensor) -> None:
        self._provenance[id(tensor)] = Provenance(flow, keys)
        self._kept.append(tensor)
        self._by_node[tensor.grad_fn] = tensor

    def require_tracked(self, tensor: Tensor) -> None:
        self._track_by_autograd([tensor])
        self.needs_autograd |= id(tensor) not in self._provenance

    def _track_by_autograd(self, tensors: list[Tensor]) -> None:
        """Tracks what came out of opaque code, by walking its graph back to tracked tensors."""
        for tensor in (each for each in tensors if id(each) not in self._provenance):
            nodes = graph_of([tensor], stop_at=self._by_node)
            if sources := [self._by_node[node] for node in nodes if node in self._by_node]:
                self.used |= {id(source): source for source in sources}
                self.track(tensor, self.flow_of(sources), self._keys("", tensor, sources, (), {}))

    def provenance_of(self, tensor: Tensor) -> Provenance:
        return self._provenance.get(id(tensor)) or Provenance(Flow(), keys_for(tensor.shape))

    def keys_of(self, tensor: Tensor) -> Tensor:
        return self.provenance_of(tensor).keys

    def flow_of(self, tensors: list[Tensor]) -> Flow:
        flows = (self._provenance[id(t)].flow for t in tensors if id(t) in self._provenance)
        return Flow.merge([flow for flow in flows if flow != Flow()])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_property = getattr(func, "__name__", "") == "__get__"
        name = getattr(func.__self__ if is_property else func, "__name__", "")
        self.needs_autograd |= name in _STOP_GRADIENTS
        outputs = [args[0]] if name == "__setitem__" else tensors_in(result)
        given = tensors_in(args, kwargs)
        if not outputs or name in _CARRY_NO_DATA:
            return result
        self.used |= {id(tensor): tensor for tensor in given}
        self._track_by_autograd(given)
        self.attention_dropout = attention_rate(func, args, kwargs) or self.attention_dropout
        if call := DropoutCall.of(func, args, kwargs):
            self.dropouts.append(TrackedDropout(call, self.provenance_of(call.inputs), result))
        if tracked := [tensor for tensor in given if id(tensor) in self._provenance]:
            flow = self.flow_of(tracked).then(_operation(name.rstrip("_"), args, kwargs))
            moved = self._moved_keys(func, name, args, kwargs) if name in _MOVES else None
            for index, output in enumerate(outputs):
                keys = moved[index] if moved else self._keys(name, output, tracked, args, kwargs)
                self.track(output, flow, keys)
        return result

    def _moved_keys(self, func: Any, name: str, args: Any, kwargs: Any) -> list[Tensor] | None:
        if not args or id(args[0]) not in self._provenance or tensors_in(args[1:], kwargs):
            return None
        keys = self.keys_of(args[0]).contiguous()
        return tensors_in(func(keys, *args[1:], **kwargs))

    def _keys(
        self, name: str, output: Tensor, given: list[Tensor], args: Any, kwargs: Any
    ) -> Tensor:
        shape = output.shape
        every = [self.keys_of(tensor) for tensor in given]
        first = every[0]
        if name in _PRODUCTS:
            return keys_for(shape)
        if ("pool" in name or name.startswith("conv")) and len(shape) > 2:
            return channels_first(shape)
        if same := [keys for keys in every if keys.shape == shape]:
            return same[0]
        if name in _JOINS and len(shape) == 2 and first.shape[0] == shape[0]:
            return _concatenated_keys([self.keys_of(part) for part in args[0]])
        if first.ndim == len(shape):
            return keys_for(shape, axes_of(first))
        if name in _REDUCTIONS and shape:
            return first.amin(args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis")))
        if name in ("view_as", "reshape_as"):
            return first.reshape(shape)
        return keys_for(shape)


def _concatenated_keys(parts: Sequence[Tensor]) -> Tensor:
    """The keys of flat features joined: each part keeps its order, and follows the one before."""
    starts = torch.tensor([0, *(part.shape[1] for part in parts)]).cumsum(0)
    row = torch.cat([ranks(part[0]) + start for part, start in zip(parts, starts, strict=False)])
    return torch.arange(len(parts[0]))[:, None] * len(row) + row


def _constant(arguments: Any) -> float | None:
    value = torch.as_tensor(arguments[0] if arguments else [])
    return float(value) if value.numel() == 1 and not value.requires_grad else None


def _operation(name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    """The name under which both frameworks record an activation or pooling; else None."""

    def given(*names: str) -> dict[str, Any]:
        return dict(zip(names, args[1:], strict=False)) | kwargs

    if name in _ACTIVATIONS:
        return name
    if name == "scaled_dot_product_attention":
        return "softmax"
    if name == "gelu":
        return "gelu(tanh)" if kwargs.get("approximate") == "tanh" else "gelu"
    if name == "leaky_relu":
        return f"leaky_relu({given('negative_slope').get('negative_slope', 0.01):.6g})"
    if name in ("hardtanh", "clamp", "clip"):
        limits = given("min", "max")
        low, high = (limits.get(end, limits.get(f"{end}_val")) for end in ("min", "max"))
        if isinstance(low, Tensor) or low not in (0, None):
            return None
        return (
            f"relu{high:g}" if isinstance(high, int | float) else "relu" if high is None else None
        )
    if name in ("clamp_min", "maximum") and _constant(args[1:]) == 0:
        return "relu"
    if name in ("clamp_max", "minimum") and (limit := _constant(args[1:])) is not None:
        return f"relu{limit:g}"
    if name == "mean" or name.startswith("adaptive_avg_pool"):
        return "mean"
    if name in ("max", "amax") or name.startswith("adaptive_max_pool"):
        return "max"
    if not name.startswith(("max_pool", "avg_pool")):
        return None
    settings = given("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")

    def per_axis(value: Any) -> tuple[int, ...]:
        return (value,) * int(name[8]) if isinstance(value, int) else tuple(value)

    size = per_axis(settings["kernel_size"])
    stride = per_axis(settings.get("stride") or size)
    if name.startswith("max"):
        return pooling("max", size, stride)
    counted = any(per_axis(settings.get("padding", 0))) and settings.get("count_include_pad", True)
    return pooling("average", size, stride, COUNTS_PADDING if counted else "")
