"""Describes a PyTorch model from one forward pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.inspect import catalog
from torch_impl.inspect.layout import Arrangement, axes_of, channels_first, keys_for, with_features
from torch_impl.inspect.layout_tracking import Dropped, Follower, tensors_in
from torch_impl.inspect.modes import Modes
from torch_impl.inspect.recomputation import on_each_block
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.description import (
    STATISTICS,
    Description,
    DropoutSite,
    Flow,
    Layer,
    broadcast_shape,
    with_neutral_names,
)
from twinrun.shared.train.replica import ReplicaSpec

OnCall = Callable[[nn.Module, list[Tensor], list[Tensor]], None]
Adapted = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Tap:
    """Where a call's input or output belongs among the values that a check compares."""

    layer: str
    arrangement: Arrangement


@dataclass(frozen=True)
class Traced:
    description: Description
    weights: dict[str, catalog.Weight]
    """By neutral name."""
    taps: dict[nn.Module, list[tuple[Tap, Tap | None]]]
    """For each call of a module, its input's and its output's."""
    masks: list[Arrangement]
    output: Arrangement
    unreached: list[str]
    """The weights that require a gradient and get none, as behind `no_grad` or `detach`."""
    checkpoints: bool
    """The model uses activation checkpointing."""


@contextmanager
def watching(model: nn.Module, on_call: OnCall) -> Iterator[None]:
    def hook(module: nn.Module, arguments: Any, keywords: dict[str, Any], outputs: Any) -> None:
        data = [value for key, value in keywords.items() if "mask" not in key]
        on_call(module, tensors_in(arguments, data), tensors_in(outputs))

    with ExitStack() as stack:
        for module in filter(catalog.has_parts, model.modules()):
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


class _Tracer:
    def __init__(
        self, model: nn.Module, inputs: Tensor, dtype: torch.dtype, keep_order: tuple[str, ...]
    ) -> None:
        self._paths = {module: path or "model" for path, module in model.named_modules()}
        self._samples, self._dtype = len(inputs), dtype
        self._keep_order = keep_order
        if unknown := set(keep_order) - set(self._paths.values()):
            raise InputError(f"model.keep_order names {min(unknown)}, which is no PyTorch module.")
        self.follower = Follower()
        self.parts: dict[str, catalog.Part] = {}
        self.layers: list[Layer] = []
        self.taps: dict[nn.Module, list[tuple[Tap, Tap | None]]] = defaultdict(list)
        self.fused_dropout: dict[str, float] = {}
        self.checkpoints = False
        self.buffers = {buffer: buffer.clone() for buffer in model.buffers()}

    def add(self, name: str, part: catalog.Part, flow: Flow) -> None:
        if name in self.parts:
            return
        self.parts[name] = part
        frozen = [role for role, weight in part.weights.items() if not weight.trained]
        statistics = [part.weights[role].tensors[0] for role in STATISTICS if role in part.weights]
        if not all(torch.equal(each, self.buffers.get(each, each)) for each in statistics):
            frozen = [role for role in frozen if role not in STATISTICS]
        layer = Layer(
            own_name=name,
            kind=part.kind,
            shapes={role: weight.read().shape for role, weight in part.weights.items()},
            frozen=tuple(frozen),
            constrained=bool(part.settings.get("max_norm")),
            settings=part.settings,
            input=flow,
        )
        self.layers.append(layer)

    def on_call(self, module: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        with torch._C.DisableTorchFunction():  # Our own tensor work is not the model's.
            self.follower.require_mark(inputs[0])
            path, keys = self._paths[module], self.follower.mark_of(inputs[0]).keys
            if outputs[0].dtype != self._dtype:
                error = Float64UnavailableError if self._dtype == torch.float64 else InputError
                raise error(f"The PyTorch model's {path} gives {outputs[0].dtype}. Drop the cast.")
            if isinstance(module, catalog.CONVOLUTIONS + catalog.TRANSPOSED):
                keys = channels_first(keys.shape)  # As the module reads them, right or wrong.
            elif path in self._keep_order:
                keys = keys_for(keys.shape)
            parts = catalog.parts_of(module, keys)
            flow = self.follower.flow_of(inputs)
            for level in sorted({part.level for part in parts}):
                names = {path + part.suffix: part for part in parts if part.level == level}
                for name, part in names.items():
                    self.add(name, part, flow)
                flow = Flow(tuple(names))
            for index, output in enumerate(outputs):
                self.follower.mark(output, flow, _output_keys(module, keys, output, index))
            output_keys = self.follower.mark_of(outputs[0]).keys
            first = Tap(path + parts[0].suffix, Arrangement.of(keys, self._samples))
            last = Tap(flow.sources[0], Arrangement.of(output_keys, self._samples))
            self.taps[module].append((first, last if len(flow.sources) == 1 else None))
            if fuses_dropout(module) and module.dropout and module.training:
                dropped = [part for part in parts if part.level or part.kind == "attention"]
                self.fused_dropout |= {path + part.suffix: module.dropout for part in dropped}


def fuses_dropout(module: nn.Module) -> bool:
    stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    return stacked or isinstance(module, nn.MultiheadAttention)


def _follow(
    model: nn.Module, adapted: Adapted, inputs: Tensor, spec: ReplicaSpec
) -> tuple[_Tracer, Tensor]:
    """One pass in training mode, after which the buffers are put back."""
    inputs, images = inputs.clone(), spec.data.kind == "image"
    tracer = _Tracer(model, inputs, torch.get_default_dtype(), spec.config.model.keep_order)
    tracer.follower.mark(inputs, Flow(), (channels_first if images else keys_for)(inputs.shape))

    def on_block() -> Adapted:
        tracer.checkpoints = True
        return adapted

    with watching(model, tracer.on_call), on_each_block(on_block), tracer.follower, adapted():
        output = model(inputs)
    if not isinstance(output, Tensor):
        raise InputError("The PyTorch model must give one tensor, not several. Wrap it.")
    tracer.follower.require_mark(output)
    for buffer, before in zip(model.buffers(), tracer.buffers.values(), strict=True):
        buffer.detach().copy_(before)
    return tracer, output


def trace(
    model: nn.Module, modes: Modes, adapted: Adapted, inputs: Tensor, spec: ReplicaSpec
) -> Traced:
    """`adapted` gives the context in which the model is always called."""
    samples, config, in_evaluation = len(inputs), spec.config.model, Follower()
    with modes.evaluating(), in_evaluation, adapted():
        model(inputs.clone())
    with torch.no_grad():
        tracer, output = _follow(model, adapted, inputs, spec)
    reached: set[Tensor] = set(model.parameters())
    if tracer.follower.needs_autograd:  # Only then: a model may count such a pass as a step.
        tracer, output = _follow(model, adapted, inputs, spec)
        # A checkpointed block may make its graph only in the backward pass.
        reached = reached if tracer.checkpoints else _reached_from(output, model)
    follower, drawn, fixed_seed = tracer.follower, torch.get_rng_state(), False
    if spec.disable_fused_dropout and follower.dropouts:
        with torch.no_grad():
            _follow(model, adapted, inputs, spec)
        fixed_seed = torch.equal(drawn, torch.get_rng_state())

    claimed = {id(t) for p in tracer.parts.values() for w in p.weights.values() for t in w.tensors}
    loose = {n: p for n, p in model.named_parameters() if p.requires_grad and id(p) not in claimed}
    for name, parameter in loose.items():
        if id(parameter) in follower.touched:
            weight = catalog.Weight((parameter,), torch.squeeze)
            tracer.add(name, catalog.Part("weight", {"value": weight}), Flow())
    for each in follower.dropouts:
        if math.prod(each.call.mask_shape) % samples:
            raise InputError("A PyTorch dropout acts on something other than a batch of samples.")

    traced = Description(
        layers=tracer.layers,
        dropouts=[
            _site(each, samples, {*follower.touched, id(output)}, fixed_seed)
            for each in follower.dropouts
        ],
        output=follower.mark_of(output).flow,
        output_shape=tuple(output.shape[1:]),
        dropout_in_evaluation=[f"rate {each.call.rate:g}" for each in in_evaluation.dropouts],
        fused_dropout=tracer.fused_dropout
        | ({"attention": rate} if (rate := follower.attention_dropout) else {}),
        unused=[name for name, parameter in loose.items() if id(parameter) not in follower.touched],
    )
    description = with_neutral_names(traced, {own: name for name, own in config.pairs.items()})
    names = {layer.own_name: layer.name for layer in description.layers}
    weights = {
        f"{layer.name}/{role}": weight
        for layer in description.layers
        for role, weight in tracer.parts[layer.own_name].weights.items()
    }

    def named(tap: Tap) -> Tap:
        return replace(tap, layer=names[tap.layer])

    return Traced(
        replace(description, notes=_flatten_notes(weights)),
        weights,
        {m: [(named(a), b and named(b)) for a, b in taps] for m, taps in tracer.taps.items()},
        [Arrangement.of(_mask_keys(each), samples) for each in follower.dropouts],
        Arrangement.of(follower.mark_of(output).keys, samples),
        [name for name, w in weights.items() if w.trained and reached.isdisjoint(w.trained)],
        tracer.checkpoints,
    )


def _reached_from(output: Tensor, model: nn.Module) -> set[Tensor]:
    """The parameters in the autograd graph of the output and the model's penalty."""
    penalty = getattr(model, "penalty", None)
    ends = tensors_in(output, penalty() if callable(penalty) else ())
    nodes: set[Any] = set()
    waiting: list[Any] = [end.grad_fn for end in ends]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _site(dropped: Dropped, samples: int, used: set[int], fixed_seed: bool) -> DropoutSite:
    call, axes = dropped.call, axes_of(dropped.input.keys)
    shapes = ([shape[axis] for axis in axes] for shape in (call.mask_shape, call.inputs.shape))
    return DropoutSite(
        rate=call.rate,
        size=math.prod(call.mask_shape) // samples,
        input=dropped.input.flow,
        broadcast=broadcast_shape(*shapes),
        discarded=id(dropped.output) not in used,
        fixed_seed=fixed_seed,
    )


def _mask_keys(dropped: Dropped) -> Tensor:
    keys = dropped.input.keys
    shared = list(range(dropped.call.drawn_axes, keys.ndim))
    return keys.amin(shared, keepdim=True) if shared else keys


def _output_keys(module: Any, keys: Tensor, output: Tensor, index: int) -> Tensor:
    if isinstance(module, catalog.RECURRENT):
        batch_first = index == 0 and module.batch_first
        return keys_for(output.shape, (1, 0, 2) if output.ndim == 3 and not batch_first else None)
    if isinstance(module, catalog.CONVOLUTIONS + catalog.TRANSPOSED):
        return channels_first(output.shape)
    if isinstance(module, nn.Embedding):
        return with_features(keys, output.shape[-1])
    if isinstance(module, nn.Linear):
        return with_features(keys.amin(-1), output.shape[-1])
    return keys if keys.shape == output.shape and index == 0 else keys_for(output.shape)


def _flatten_notes(weights: dict[str, catalog.Weight]) -> list[str]:
    return [
        f"PyTorch flattens in another order than Keras (C, H, W against H, W, C), so the rows of "
        f"{name} were matched up. Reorder them likewise if you copy weights yourself."
        for name, weight in weights.items()
        if name.endswith("/kernel") and weight.orders.get(0) is not None
    ]
