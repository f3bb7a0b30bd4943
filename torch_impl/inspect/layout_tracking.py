"""Tracks every tensor of a forward pass: which layers it came from, and its order in Keras."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_impl.compat import SET_GRAD_ENABLED, tensors_in
from torch_impl.inspect.choices import Choices
from torch_impl.inspect.column_orders import column_orders
from torch_impl.inspect.layout import axes_of, channels_first, keys_for, patches, ranks, stacked
from torch_impl.inspect.operations import constant_in, operations_of
from torch_impl.inspect.sampling import DrawCall, DropoutCall
from twinrun.shared.model.description import LAST_STEP, NAMING, Description, Draws, Flow
from twinrun.shared.model.factories import users_line
from twinrun.shared.model.info import LISTED_OPERATIONS

_MOVES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "movedim", "moveaxis", "t", "T", "mT"),
    *("__getitem__", "select", "narrow", "chunk", "split", "unbind"),
}
_JOINS = {"cat", "concat", "concatenate", "hstack"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "mm", "einsum"}
_COMPARISONS = {"lt", "le", "gt", "ge"}
_STOP_GRADIENTS = {"detach", "detach_", "data", SET_GRAD_ENABLED}
_CARRY_NO_DATA = {"zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_full"}


class Provenance(NamedTuple):
    """The layers and operations that a tensor came from, and its sort keys (see `layout.py`)."""

    flow: Flow
    keys: Tensor
    history: tuple[str, ...] = ()
    """The last operations since a layer, each with the user's file and line."""


@dataclass(eq=False)
class TrackedSite:
    """A call of dropout, or another random draw, in a tracked pass."""

    draws: Draws
    rate: float
    mask_shape: tuple[int, ...]
    output: Tensor
    input: Provenance | None = None
    """Of the tensor that it is applied to."""
    attention: str = ""
    """The attention layer whose weights it drops."""
    fixed_seed: bool = False
    per_sample: bool = True
    is_unit_uniform: bool = False
    threshold: float | None = None
    """The constant that a uniform draw in 0..1 is compared with."""


class Piece(NamedTuple):
    """Some columns of a `Linear`'s output: `width` from `start` on, in each of its `blocks`."""

    layer: str
    blocks: int
    start: int
    width: int


class Attention(NamedTuple):
    """Attention that is written out, by its query's, key's and value's sources."""

    projections: tuple[str, ...]
    heads: int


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

    def __init__(
        self, samples: int, guide: Description | None, choices: Choices, *, finds_pieces: bool
    ) -> None:
        """With `finds_pieces`, each part that a `Linear`'s output is cut into is its own source."""
        super().__init__()
        self._samples = samples
        self._keras_channels_first = bool(guide and guide.channels_first)
        self._flatten_transposes = bool(
            guide and guide.channels_first and guide.flattens_channels_last
        )
        self._naming = guide.naming if guide else NAMING
        self._moves = _MOVES | {"unfold"} if self._naming > 1 else _MOVES
        self._choices = choices
        self._finds_pieces = finds_pieces
        self._provenance: dict[int, Provenance] = {}
        self._kept: list[Tensor] = []  # So that no id is reused.
        self._by_node: dict[Any, Tensor] = {}
        self._whole_outputs: dict[int, tuple[str, int]] = {}
        self._without_data: dict[int, list[Tensor | TrackedSite]] = {}
        self._scores: dict[frozenset[str], tuple[str, ...]] = {}
        self.used: dict[int, Tensor] = {}
        self.sites: list[TrackedSite] = []
        self.applied_to: dict[Tensor, Flow] = {}
        """By parameter, the first data that it is combined with."""
        self.bare_layers: dict[Tensor, str] = {}
        """Parameters that stand for layers. Applying one to data gives that layer's output."""
        self.feature_sources: dict[str, tuple[str, int]] = {}
        """By layer, the dense or convolution layer whose features it gives, and their number."""
        self.pieces: dict[str, Piece] = {}
        self.attentions: list[Attention] = []
        self.needs_autograd = False
        """The model stops gradients, or a tensor came out of opaque code such as TorchScript."""

    def feature_map_keys(self, shape: Sequence[int]) -> Tensor:
        return keys_for(shape) if self._keras_channels_first else channels_first(shape)

    def track(
        self, tensor: Tensor, flow: Flow, keys: Tensor, history: tuple[str, ...] = ()
    ) -> None:
        self._provenance[id(tensor)] = Provenance(flow, keys, history)
        self._kept.append(tensor)
        self._by_node[tensor.grad_fn] = tensor

    def may_be_cut(self, output: Tensor, layer: str) -> None:
        if self._finds_pieces:
            self._whole_outputs[id(output)] = layer, output.shape[-1]

    def history_of(self, tensors: list[Tensor]) -> tuple[str, ...]:
        every = (line for tensor in tensors for line in self.provenance_of(tensor).history)
        return tuple(dict.fromkeys(every))[-LISTED_OPERATIONS:]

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
        draw = DrawCall.of(func, args, kwargs)
        result = func(*args, **kwargs)
        is_property = getattr(func, "__name__", "") == "__get__"
        name = getattr(func.__self__ if is_property else func, "__name__", "")
        self.needs_autograd |= name in _STOP_GRADIENTS
        outputs = [args[0]] if name == "__setitem__" else tensors_in(result)
        given = tensors_in(args, kwargs)
        if not outputs or name in _CARRY_NO_DATA:
            return result
        self.used |= {id(tensor): tensor for tensor in given}
        if draw:
            self.sites.append(TrackedSite(draw.draws, draw.rate, tuple(result.shape), result))
            self.sites[-1].is_unit_uniform = draw.is_unit_uniform
            self._provenance.pop(id(result), None)
            self._without_data[id(result)] = [self.sites[-1]]
            return result
        self._track_by_autograd(given)
        if name.strip("_") in _COMPARISONS and len(args) == 2:
            for site in (s for s in self.sites if s.is_unit_uniform and s.output is args[0]):
                site.threshold = constant_in(args[1:])
        if call := DropoutCall.of(func, args, kwargs):
            source = self.provenance_of(call.inputs)
            self.sites.append(TrackedSite("mask", call.rate, call.mask_shape, result, source))
        tracked = [tensor for tensor in given if id(tensor) in self._provenance]
        origins = self._follow_weights_and_noise(given, tracked, outputs)
        if tracked:
            self._find_attention(name, tracked, outputs[0])
            flow = reduce(
                Flow.then, operations_of(name.rstrip("_"), args, kwargs), self.flow_of(tracked)
            )
            flow = flow.then(LAST_STEP if _takes_last_step(name, args) else None)
            self._offer_column_orders(name, tracked[0], outputs, flow)
            if bare := [self.bare_layers[each] for each in origins if each in self.bare_layers]:
                flow = Flow((bare[0],))
            history = (*self.history_of(tracked), name.strip("_") + users_line())
            moved = self._moved_keys(func, name, args, kwargs) if name in self._moves else None
            for index, output in enumerate(outputs):
                keys = moved[index] if moved else self._keys(name, output, tracked, args, kwargs)
                piece = self._piece(args[0], output, keys) if moved else None
                self.track(output, Flow((piece,)) if piece else flow, keys, history)
        return result

    def _follow_weights_and_noise(
        self, given: list[Tensor], tracked: list[Tensor], outputs: list[Tensor]
    ) -> list[Any]:
        """Follows what is made of parameters and draws alone, until it is combined with data.
        Returns those that `given` is made of."""
        origins = [o for each in given for o in self._without_data.get(id(each), ())]
        origins += [each for each in given if isinstance(each, nn.Parameter)]
        if origins and not tracked:
            self._without_data |= {id(each): list(dict.fromkeys(origins)) for each in outputs}
            self._kept += outputs
        for origin in origins if tracked else ():
            if isinstance(origin, Tensor):
                self.applied_to.setdefault(origin, self.flow_of(tracked))
            elif not origin.input and tracked[0].ndim == len(origin.mask_shape):
                origin.input = self.provenance_of(tracked[0])
        return origins

    def _offer_column_orders(
        self, name: str, source: Tensor, outputs: list[Tensor], flow: Flow
    ) -> None:
        found = dict(self.feature_sources.get(each, ("", 0)) for each in flow.sources)
        if len(widths := set(found.values())) == 1 and (width := widths.pop()):
            keys = [f"features of {layer}" for layer in found]
            if orders := column_orders(name, source.shape, [x.shape for x in outputs], width):
                self._choices.offer(keys, orders, topic=name + users_line())

    def _piece(self, source: Tensor, output: Tensor, keys: Tensor) -> str | None:
        """The name of the columns that `output` holds, if it is a part of a `Linear`'s output."""
        if id(source) not in self._whole_outputs:
            return None
        layer, features = self._whole_outputs[id(source)]
        columns = (keys % features).unique().tolist()
        if len(columns) == features:
            self._whole_outputs[id(output)] = layer, features
            return None
        start = columns[0]
        width = next((i for i, each in enumerate(columns) if each != start + i), len(columns))
        blocks = len(columns) // width
        if columns != [
            b * features // blocks + start + i for b in range(blocks) for i in range(width)
        ]:
            return None
        name = f"{layer}[{start}:{start + width}]"
        self.pieces[name] = Piece(layer, blocks, start, width)
        return name

    def _find_attention(self, name: str, given: list[Tensor], output: Tensor) -> None:
        fused = name == "scaled_dot_product_attention"
        if not (fused or name in _PRODUCTS):
            return
        sources = [self.provenance_of(each).flow.sources for each in given[: 2 + fused]]
        if len(sources) == 2 and (pair := self._scores.get(frozenset(sources[0]))):
            sources = [(pair[0],), (pair[1],), sources[1]]
        if any(len(each) != 1 for each in sources):
            return
        projections = tuple(source for (source,) in sources)
        if len(projections) == 2:
            self._scores[frozenset(projections)] = projections
        elif len(projections) == 3:
            heads = math.prod(given[0].shape[:-2]) // self._samples
            self.attentions.append(Attention(projections, heads))

    def _moved_keys(self, func: Any, name: str, args: Any, kwargs: Any) -> list[Tensor] | None:
        if not args or id(args[0]) not in self._provenance or tensors_in(args[1:], kwargs):
            return None
        keys = self.keys_of(args[0]).contiguous()
        if func is functional.unfold:
            return [patches(func(keys.float(), *args[1:], **kwargs).shape, keys.shape[1])]
        moved = tensors_in(func(keys, *args[1:], **kwargs))
        flattens = keys.ndim > 2 and moved[0].shape == (len(keys), keys[0].numel())
        if flattens and self._flatten_transposes:
            return [channels_first(keys.shape).flatten(1)]
        return moved

    def _keys(
        self, name: str, output: Tensor, given: list[Tensor], args: Any, kwargs: Any
    ) -> Tensor:
        shape = output.shape
        every = [self.keys_of(tensor) for tensor in given]
        first = every[0]
        if name == "multi_head_attention_forward" and len(shape) == 4:
            return keys_for(shape)
        if name in _PRODUCTS:
            return keys_for(shape)
        if ("pool" in name or name.startswith("conv")) and len(shape) > 2:
            return self.feature_map_keys(shape)
        if same := [keys for keys in every if keys.shape == shape]:
            return same[0]
        if name in _JOINS and len(shape) == 2 and first.shape[0] == shape[0]:
            return _concatenated_keys([self.keys_of(part) for part in args[0]])
        if name == "stack" and first.ndim and self._naming > 1:
            return stacked(first, shape, _axis(args, kwargs) or 0)
        if first.ndim == len(shape):
            return keys_for(shape, axes_of(first))
        if name in _REDUCTIONS and shape:
            return first.amin(_axis(args, kwargs))
        if name in ("view_as", "reshape_as"):
            return first.reshape(shape)
        return keys_for(shape)


def _axis(args: Any, kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))


def _concatenated_keys(parts: Sequence[Tensor]) -> Tensor:
    """The keys of flat features joined: each part keeps its order, and follows the one before."""
    starts = torch.tensor([0, *(part.shape[1] for part in parts)]).cumsum(0)
    row = torch.cat([ranks(part[0]) + start for part, start in zip(parts, starts, strict=False)])
    return torch.arange(len(parts[0]))[:, None] * len(row) + row


def _takes_last_step(name: str, args: Any) -> bool:
    """Whether this is `x[:, -1]` of a batch of sequences."""
    if name != "__getitem__" or args[0].ndim != 3 or not isinstance(args[1], tuple):
        return False
    return len(args[1]) > 1 and isinstance(args[1][1], int) and args[1][1] == -1
