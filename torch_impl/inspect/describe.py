"""Describes a PyTorch model by tracing a forward pass."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torch_impl.compat import ContextFactory, disable_torch_function, on_checkpoint, tensors_in
from torch_impl.inspect import catalog
from torch_impl.inspect.hooks import HookedModel, forward_hooks, fuses_dropout
from torch_impl.inspect.layout import Permutation, axes_of, channels_first, keys_for, with_features
from torch_impl.inspect.layout_tracking import TensorTracker, TrackedDropout, graph_of
from twinrun.shared.config.schema import ModelConfig
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.description import (
    STATISTICS,
    Description,
    DropoutSite,
    Flow,
    Layer,
    Tensors,
    broadcast_shape,
    with_neutral_names,
)
from twinrun.shared.model.info import collecting_warnings


class HookPoint(NamedTuple):
    """The layer under which a module's input or output is compared, and its order in Keras."""

    layer: str
    order: Permutation


@dataclass(frozen=True, kw_only=True)
class TracedModel:
    """A model's description, and the mapping between its tensors and the neutral form."""

    description: Description
    weights: dict[str, catalog.Weight]
    trained: dict[str, catalog.Weight]
    """The weights that require a gradient."""
    hook_points: dict[nn.Module, list[dict[str, HookPoint]]]
    """For each call of a module, its `input`, and its `output` if one layer makes it."""
    mask_orders: list[Permutation]
    output_order: Permutation
    unreached: list[str]
    """The weights that require a gradient and get none, as behind `no_grad` or `detach`."""
    uses_checkpointing: bool
    """The model uses activation checkpointing."""
    sample_outputs: Tensor
    warnings: list[str]
    """These two are from the model's first call, in evaluation mode."""

    def read_trained(self, select: catalog.Selector) -> Tensors:
        return {name: weight.read(select) for name, weight in self.trained.items()}

    def keras_outputs(self, outputs: Tensor) -> np.ndarray:
        """The model's outputs in Keras's order, with a row for each sample."""
        return self.output_order.to_keras(outputs).reshape(len(outputs), -1).numpy()


class _TracedPass:
    """Runs one pass in training mode and records its layers. The buffers are put back."""

    def __init__(self, hooked: HookedModel, inputs: Tensor, keep_order: tuple[str, ...]) -> None:
        model = hooked.model
        self._paths = {module: path or "model" for path, module in model.named_modules()}
        self._samples = len(inputs)
        self._dtype = torch.get_default_dtype()
        self._keep_order = keep_order
        if unknown := set(self._keep_order) - set(self._paths.values()):
            raise InputError(f"model.keep_order names {min(unknown)}, which is no PyTorch module.")
        self._buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        self.tracker = tracker = TensorTracker()
        self.parts: dict[str, catalog.Part] = {}
        self.layers: list[Layer] = []
        self.hook_points: dict[nn.Module, list[dict[str, HookPoint]]] = defaultdict(list)
        self.fused_dropout: dict[str, float] = {}
        self.uses_checkpointing = False

        def begin_block() -> ContextFactory:
            self.uses_checkpointing = True
            return hooked.op_overrides

        inputs = inputs.clone()
        input_keys = channels_first if hooked.images else keys_for
        tracker.track(inputs, Flow(), input_keys(inputs.shape))
        hooks = forward_hooks(model, self._on_call)
        with hooks, on_checkpoint(begin_block), tracker, hooked.op_overrides():
            self.output: Tensor = model(inputs)
        if not isinstance(self.output, Tensor):
            raise InputError("The PyTorch model must give one tensor, not several. Wrap it.")
        tracker.require_tracked(self.output)
        for buffer, before in zip(model.buffers(), self._buffers.values(), strict=True):
            buffer.detach().copy_(before)

    def add(self, name: str, part: catalog.Part, flow: Flow) -> None:
        if name in self.parts:
            return
        self.parts[name] = part
        frozen = [role for role, weight in part.weights.items() if not weight.trained]
        statistics = [part.weights[role].tensors[0] for role in STATISTICS if role in part.weights]
        if not all(torch.equal(each, self._buffers.get(each, each)) for each in statistics):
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

    def _on_call(self, module: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        with disable_torch_function():  # The tracker must see the model's operations only.
            self.tracker.require_tracked(inputs[0])
            path = self._paths[module]
            keys = self.tracker.keys_of(inputs[0])
            if outputs[0].dtype != self._dtype:
                error = Float64UnavailableError if self._dtype == torch.float64 else InputError
                raise error(f"The PyTorch model's {path} gives {outputs[0].dtype}. Drop the cast.")
            if isinstance(module, catalog.CONVOLUTIONS):
                keys = channels_first(keys.shape)  # As the module reads them, right or wrong.
            elif path in self._keep_order:
                keys = keys_for(keys.shape)
            parts = catalog.parts_of(module, keys)
            flow = self.tracker.flow_of(inputs)
            for level in sorted({part.level for part in parts}):
                names = {path + part.suffix: part for part in parts if part.level == level}
                for name, part in names.items():
                    self.add(name, part, flow)
                flow = Flow(tuple(names))
            for index, output in enumerate(outputs):
                self.tracker.track(output, flow, _output_keys(module, keys, output, index))
            points = {
                "input": HookPoint(path + parts[0].suffix, Permutation.of(keys, self._samples))
            }
            if len(flow.sources) == 1:
                order = Permutation.of(self.tracker.keys_of(outputs[0]), self._samples)
                points["output"] = HookPoint(flow.sources[0], order)
            self.hook_points[module].append(points)
            if fuses_dropout(module) and module.dropout and module.training:
                dropped = [part for part in parts if part.level or part.kind == "attention"]
                self.fused_dropout |= {path + part.suffix: module.dropout for part in dropped}


def trace(hooked: HookedModel, sample: Tensor, config: ModelConfig) -> TracedModel:
    """Describes a model from `sample`, a few inputs in Keras's layout. No weight changes."""
    model = hooked.model
    inputs = hooked.model_input(sample)
    samples = len(inputs)
    run_pass = partial(_TracedPass, hooked, inputs, config.keep_order)
    warnings: list[str] = []
    with hooked.fused_dropout_on():
        with hooked.evaluating(), hooked.op_overrides(), collecting_warnings(warnings):
            sample_outputs = model(inputs.clone())  # Initializes lazy modules.
        with hooked.evaluating(), TensorTracker() as in_evaluation, hooked.op_overrides():
            model(inputs.clone())
        with torch.no_grad():
            seen = run_pass()
        reached: set[Tensor] = set(model.parameters())
        if seen.tracker.needs_autograd:  # Only if needed: a model may count this pass as a step.
            seen = run_pass()
            # A checkpointed block may make its graph only in the backward pass.
            reached = reached if seen.uses_checkpointing else _reached_from(seen.output, model)
        tracker = seen.tracker
        fixed_seed = False
        if hooked.disable_fused_dropout and tracker.dropouts:
            rng_state = torch.get_rng_state()
            with torch.no_grad():
                run_pass()
            fixed_seed = torch.equal(rng_state, torch.get_rng_state())

    claimed = {t for part in seen.parts.values() for w in part.weights.values() for t in w.tensors}
    unclaimed = {n: p for n, p in model.named_parameters() if p.requires_grad and p not in claimed}
    for name, parameter in unclaimed.items():
        if id(parameter) in tracker.used:
            weight = catalog.Weight((parameter,), torch.squeeze)
            seen.add(name, catalog.Part("weight", {"value": weight}), Flow())
    if any(math.prod(each.call.mask_shape) % samples for each in tracker.dropouts):
        raise InputError("A PyTorch dropout acts on something other than a batch of samples.")
    if tracker.attention_dropout:
        seen.fused_dropout["attention"] = tracker.attention_dropout

    used = {*tracker.used, id(seen.output)}
    description = Description(
        layers=seen.layers,
        dropouts=[_site(each, samples, used, fixed_seed) for each in tracker.dropouts],
        output=tracker.provenance_of(seen.output).flow,
        output_shape=tuple(seen.output.shape[1:]),
        dropout_in_evaluation=[f"rate {each.call.rate:g}" for each in in_evaluation.dropouts],
        fused_dropout=seen.fused_dropout,
        unused=[name for name, parameter in unclaimed.items() if id(parameter) not in tracker.used],
    )
    paired = {path: name for name, path in config.pairs.items()}
    description = with_neutral_names(description, paired)
    names = {layer.own_name: layer.name for layer in description.layers}
    weights = {
        f"{name}/{role}": weight
        for path, name in names.items()
        for role, weight in seen.parts[path].weights.items()
    }
    trained = {name: weight for name, weight in weights.items() if weight.trained}
    for points in (points for calls in seen.hook_points.values() for points in calls):
        points |= {end: HookPoint(names[path], order) for end, (path, order) in points.items()}
    return TracedModel(
        description=_noting_flattens(description, weights),
        weights=weights,
        trained=trained,
        hook_points=seen.hook_points,
        mask_orders=[Permutation.of(_mask_keys(each), samples) for each in tracker.dropouts],
        output_order=Permutation.of(tracker.keys_of(seen.output), samples),
        unreached=[name for name, weight in trained.items() if reached.isdisjoint(weight.trained)],
        uses_checkpointing=seen.uses_checkpointing,
        sample_outputs=sample_outputs,
        warnings=warnings,
    )


def _reached_from(output: Tensor, model: nn.Module) -> set[Tensor]:
    """The parameters in the autograd graph of the output and the model's penalty."""
    penalty = getattr(model, "penalty", None)
    ends = tensors_in(output, penalty() if callable(penalty) else ())
    return {node.variable for node in graph_of(ends) if hasattr(node, "variable")}


def _site(dropout: TrackedDropout, samples: int, used: set[int], fixed_seed: bool) -> DropoutSite:
    call = dropout.call
    axes = axes_of(dropout.input.keys)
    shapes = ([shape[axis] for axis in axes] for shape in (call.mask_shape, call.inputs.shape))
    return DropoutSite(
        rate=call.rate,
        size=math.prod(call.mask_shape) // samples,
        input=dropout.input.flow,
        broadcast=broadcast_shape(*shapes),
        discarded=id(dropout.output) not in used,
        fixed_seed=fixed_seed,
    )


def _mask_keys(dropout: TrackedDropout) -> Tensor:
    keys = dropout.input.keys
    shared = list(range(dropout.call.drawn_axes, keys.ndim))
    return keys.amin(shared, keepdim=True) if shared else keys


def _output_keys(module: Any, keys: Tensor, output: Tensor, index: int) -> Tensor:
    if isinstance(module, catalog.RECURRENT):
        batch_first = index == 0 and module.batch_first
        return keys_for(output.shape, (1, 0, 2) if output.ndim == 3 and not batch_first else None)
    if isinstance(module, catalog.CONVOLUTIONS):
        return channels_first(output.shape)
    if isinstance(module, nn.Embedding):
        return with_features(keys, output.shape[-1])
    if isinstance(module, nn.Linear):
        return with_features(keys.amin(-1), output.shape[-1])
    return keys if keys.shape == output.shape and index == 0 else keys_for(output.shape)


def _noting_flattens(description: Description, weights: dict[str, catalog.Weight]) -> Description:
    names = [n for n, w in weights.items() if n.endswith("/kernel") and w.orders.get(0) is not None]
    notes = [
        "PyTorch flattens in another order than Keras (C, H, W against H, W, C), so the rows of "
        f"{name} were matched up. Reorder them likewise if you copy weights yourself."
        for name in names
    ]
    return replace(description, after_flatten=names, notes=notes)
