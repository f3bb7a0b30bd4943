"""Follows every tensor of a forward pass: which layers it came from, and its Keras order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_impl.inspect.dropout import DropoutCall, attention_rate
from torch_impl.inspect.layout import axes_of, channels_first, keys_for, ranks
from twinrun.shared.model.description import Flow, pooling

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
_STOP_GRADIENTS = {"detach", "detach_", "data", "_set_grad_enabled"}
_CARRY_NO_DATA = {"zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_full"}


@dataclass(frozen=True)
class Mark:
    flow: Flow
    keys: Tensor


@dataclass(frozen=True)
class Dropped:
    call: DropoutCall
    input: Mark
    output: Tensor


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Follower(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._marks: dict[int, tuple[Tensor, Mark]] = {}  # The tensor is kept, and so its id.
        self._by_node: dict[Any, Tensor] = {}
        self.touched: dict[int, Tensor] = {}
        self.dropouts: list[Dropped] = []
        self.attention_dropout = 0.0
        self.needs_autograd = False
        """The model stops gradients, or a tensor came out of code that cannot be seen into."""

    def mark(self, tensor: Tensor, flow: Flow, keys: Tensor) -> None:
        self._marks[id(tensor)] = tensor, Mark(flow, keys)
        self._by_node[tensor.grad_fn] = tensor

    def require_mark(self, tensor: Tensor) -> None:
        self._adopt([tensor])
        self.needs_autograd |= id(tensor) not in self._marks

    def _adopt(self, tensors: list[Tensor]) -> None:
        """Marks what came out of code that cannot be seen into, such as TorchScript's, by
        following the autograd graph back to tensors that have marks."""
        for tensor in (each for each in tensors if id(each) not in self._marks):
            waiting: list[Any] = [tensor.grad_fn]
            seen, sources = set(), []
            while waiting:
                if (node := waiting.pop()) and node not in seen:
                    seen.add(node)
                    if node in self._by_node:
                        sources.append(self._by_node[node])
                    else:
                        waiting += [following for following, _ in node.next_functions]
            if sources:
                self.touched |= {id(source): source for source in sources}
                self.mark(tensor, self.flow_of(sources), self._keys("", tensor, sources, (), {}))

    def mark_of(self, tensor: Tensor) -> Mark:
        known = self._marks.get(id(tensor))
        return known[1] if known else Mark(Flow(), keys_for(tensor.shape))

    def flow_of(self, tensors: list[Tensor]) -> Flow:
        flows = (self._marks[id(each)][1].flow for each in tensors if id(each) in self._marks)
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
        self.touched |= {id(tensor): tensor for tensor in given}
        self._adopt(given)
        self.attention_dropout = attention_rate(func, args, kwargs) or self.attention_dropout
        if call := DropoutCall.of(func, args, kwargs):
            self.dropouts.append(Dropped(call, self.mark_of(call.inputs), result))
        if marked := [tensor for tensor in given if id(tensor) in self._marks]:
            flow = self.flow_of(marked).then(_operation(name.rstrip("_"), args, kwargs))
            moved = self._moved(func, name, args, kwargs) if name in _MOVES else None
            for index, output in enumerate(outputs):
                keys = moved[index] if moved else self._keys(name, output, marked, args, kwargs)
                self.mark(output, flow, keys)
        return result

    def _moved(self, func: Any, name: str, args: Any, kwargs: Any) -> list[Tensor] | None:
        if not args or id(args[0]) not in self._marks or tensors_in(args[1:], kwargs):
            return None
        keys = self.mark_of(args[0]).keys.contiguous()
        return tensors_in(func(keys, *args[1:], **kwargs))

    def _keys(
        self, name: str, output: Tensor, given: list[Tensor], args: Any, kwargs: Any
    ) -> Tensor:
        shape, every = output.shape, [self.mark_of(tensor).keys for tensor in given]
        first = every[0]
        if name in _PRODUCTS:
            return keys_for(shape)
        if ("pool" in name or name.startswith("conv")) and len(shape) > 2:
            return channels_first(shape)
        if same := [keys for keys in every if keys.shape == shape]:
            return same[0]
        if name in _JOINS and len(shape) == 2 and first.shape[0] == shape[0]:
            return _side_by_side(tree_map_only(Tensor, lambda t: self.mark_of(t).keys, args[0]))
        if first.ndim == len(shape):
            return keys_for(shape, axes_of(first))
        if name in _REDUCTIONS and shape:
            return first.amin(args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis")))
        if name in ("view_as", "reshape_as"):
            return first.reshape(shape)
        return keys_for(shape)


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Flat features joined: each part keeps its own order, and follows the one before."""
    total, samples = sum(part.shape[1] for part in parts), len(parts[0])
    starts = torch.tensor([0, *(part.shape[1] for part in parts)]).cumsum(0)
    row = torch.cat([ranks(part[0]) + start for part, start in zip(parts, starts, strict=False)])
    return torch.arange(samples)[:, None] * total + row


def _constant(arguments: Any) -> float | None:
    value = torch.as_tensor(arguments[0] if arguments else [])
    return float(value) if value.numel() == 1 and not value.requires_grad else None


def _operation(name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    """What a function does, in the words that both sides use."""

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
    return pooling("average", size, stride, " counting the padding" if counted else "")
