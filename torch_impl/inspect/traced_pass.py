"""One pass through a PyTorch model, with its layers recorded as they run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.compat import ContextFactory, disable_torch_function, on_checkpoint, tensors_in
from torch_impl.inspect import catalog, loose_weights, regrouping
from torch_impl.inspect.choices import EXCHANGED, Choices
from torch_impl.inspect.hooks import (
    HookedModel,
    ModuleCall,
    forward_hooks,
    fuses_dropout,
    own_dropout,
)
from torch_impl.inspect.layout import Permutation, axes_of, feature_order, keys_for, with_features
from torch_impl.inspect.layout_tracking import TensorTracker, TrackedSite
from torch_impl.inspect.traced_layers import HookPoint, Layers
from torch_impl.inspect.weights import Weight
from twinrun.shared.data.arrays import members, named
from twinrun.shared.data.dataset import Examples
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model.description import NAMING, STATISTICS, Description, Flow


class TracedPass:
    """Runs one pass in the model's present mode, and records its layers. Buffers are put back."""

    def __init__(
        self,
        hooked: HookedModel,
        sample: Examples,
        keep_order: tuple[str, ...],
        guide: Description | None,
        choices: Choices | None = None,
        *,
        regroups: bool = False,
        embeddings: Sequence[str] = (),
        bare_layers: Mapping[str, catalog.Part] = MappingProxyType({}),
    ) -> None:
        """`regroups` the layers into the guide's, with the named parameters as `embeddings`, or
        as the first weights of `bare_layers`."""
        model = hooked.model
        self._choices = choices = choices or Choices()
        self._inputs_of: dict[str, set[str]] = defaultdict(set)
        self._paths = {module: path or "model" for path, module in model.named_modules()}
        self._dtype = torch.get_default_dtype()
        self._keep_order = keep_order
        if unknown := set(self._keep_order) - set(self._paths.values()):
            raise InputError(f"model.keep_order names {min(unknown)}, which is no PyTorch module.")
        self._buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        self.samples = len(sample.arrays[0])
        self.tracker = tracker = TensorTracker(self.samples, guide, choices, finds_pieces=regroups)
        self.layers = Layers()
        self.histories: dict[nn.Module, tuple[str, ...]] = {}
        self.fused_dropout: dict[str, float] = {}
        self.uses_checkpointing = False
        self.misreads_input = False
        """A convolution takes another axis of an input for its channels than Keras's would."""

        def begin_block() -> ContextFactory:
            self.uses_checkpointing = True
            return hooked.op_overrides

        inputs = hooked.model_inputs(sample.inputs)
        for index, each in enumerate(members(inputs)):
            moved = index in hooked.layout.channels_first
            keys = (tracker.feature_map_keys if moved else keys_for)(each.shape)
            if index in hooked.layout.frames:
                keys = keys_for(each.shape, (0, 1, 3, 4, 2))
            tracker.track(each, Flow(), keys)
        tracker.bare_layers = {model.get_parameter(name): name for name in bare_layers}
        for name in embeddings:
            table = model.get_parameter(name)
            part = catalog.Part("embedding", {"embeddings": Weight((table,), torch.squeeze)})
            self.layers.add(name, part, Flow())
            tracker.track(table, Flow((name,)), keys_for(table.shape))
        self._naming = naming = guide.naming if guide else NAMING
        known = (module for module in model.modules() if catalog.is_known(module, naming))
        hooks = forward_hooks(known, self._on_call)
        with hooks, on_checkpoint(begin_block), tracker, hooked.op_overrides() as unfused:
            returned, loss = hooked.run(inputs, sample)
        self.drops_attention = unfused.has_unfused
        self.outputs = {key: each for key, each in named(returned).items() if self._has_rows(each)}
        """The tensors with a row for each sample that the model returned, by key or position."""
        self.ends: list[Tensor] = tensors_in(self.outputs, loss)
        if not self.ends:
            raise InputError("The PyTorch model must give a tensor, or a tuple or dict of tensors.")
        for each in self.ends:
            tracker.require_tracked(each)
        for buffer, before in zip(model.buffers(), self._buffers.values(), strict=True):
            buffer.detach().copy_(before)
        for tensor, name in tracker.bare_layers.items():
            self._add(name, bare_layers[name], tracker.applied_to[tensor])
        regrouping.merge_tied(self.layers, guide)
        dead: set[Tensor] = set()
        if guide and not hasattr(model, "penalty"):  # A penalty may use any layer.
            live = self._upstream_of(tensors_in(returned, loss))
            dead = regrouping.drop_dead(self.layers, guide, live)
        self.unused = self._add_loose_weights(model, dead)
        if guide and regroups:
            regrouping.regroup(self.layers, guide, tracker.pieces, tracker.attentions, choices)
            loose_weights.loosen(self.layers, guide)
        if guide:
            loose_weights.refit(self.layers, guide, choices)

    def flow_into(self, site: TrackedSite) -> tuple[Flow, bool]:
        """What a dropout is applied to, and whether that is an attention layer's weights."""
        layers = self.layers
        if site.attention in layers.parts:
            return Flow((site.attention,)), True
        flow = site.input.flow if site.input else Flow()
        if site.attention:  # The layer was split into its projections.
            flow = Flow((f"{site.attention}.query", f"{site.attention}.key"))
        scores = any(set(flow.sources) == set(a.projections[:2]) for a in self.tracker.attentions)
        flow = layers.resolved(flow)
        return flow, scores and [layers.parts[each].kind for each in flow.sources] == ["attention"]

    def _has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim > 0 and value.numel() % self.samples == 0

    def _upstream_of(self, tensors: list[Tensor]) -> set[str]:
        """The layers that the tensors come from, however indirectly."""
        found = set()
        waiting = list(self.tracker.flow_of(tensors).sources)
        while waiting:
            name = waiting.pop()
            name = piece.layer if (piece := self.tracker.pieces.get(name)) else name
            if name not in found:
                found.add(name)
                waiting += self._inputs_of[name]
        return found

    def _add_loose_weights(self, model: nn.Module, dead: set[Tensor]) -> list[str]:
        """Adds the trained parameters that are in no layer. Returns those that are never used."""
        parts = self.layers.parts.values()
        claimed = {t for part in parts for weight in part.weights.values() for t in weight.tensors}
        unused = []
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad or parameter in claimed:
                continue
            if id(parameter) not in self.tracker.used or parameter in dead:
                unused.append(name)
                continue
            settings = catalog.loose_settings(model.get_submodule(name.rpartition(".")[0]))
            value = {"value": Weight((parameter,), torch.squeeze)}
            self.layers.add(name, catalog.Part("weight", value, settings), Flow())
            sources = self.tracker.applied_to.get(parameter, Flow()).sources
            self.layers.described[name] = replace(self.layers.described[name], applied_to=sources)
        return unused

    def _on_call(self, call: ModuleCall) -> None:
        module, inputs, outputs, _ = call
        tracker = self.tracker
        with disable_torch_function():  # The tracker must see the model's operations only.
            tracker.require_tracked(inputs[0])
            path = self._paths[module]
            keys = tracker.keys_of(inputs[0])
            flow = tracker.flow_of(inputs)
            if outputs[0].dtype != self._dtype:
                error = Float64UnavailableError if self._dtype == torch.float64 else InputError
                raise error(f"The PyTorch model's {path} gives {outputs[0].dtype}. Drop the cast.")
            if isinstance(module, catalog.CONVOLUTIONS):
                read_as = tracker.feature_map_keys(keys.shape)  # Right or wrong.
                self.misreads_input |= not flow.sources and axes_of(keys) != axes_of(read_as)
                keys = read_as
            elif path in self._keep_order or self._keeps_order(path, keys):
                keys = keys_for(keys.shape)
            self.histories.setdefault(module, tracker.history_of(inputs))
            if isinstance(module, nn.MultiheadAttention):
                self.layers.attention_inputs[path] = [
                    tracker.flow_of([each]) for each in inputs[:3]
                ]
                if module.dropout and module.training and not fuses_dropout(module):
                    tracker.sites[-1].attention = path
            chosen = self._choices.taken.get(f"features of {path}")
            columns = torch.tensor(chosen) if chosen else None
            in_order = self._naming > 1 and _moves_its_channels(module, keys)
            parts = catalog.parts_of(module, keys_for(keys.shape) if in_order else keys, columns)
            axis = 1 if isinstance(module, catalog.CONVOLUTIONS) else -1
            self._note_features(path, parts[0].kind, flow, outputs[0].shape, axis)
            for level in sorted({part.level for part in parts}):
                names = {path + part.suffix: part for part in parts if part.level == level}
                for name, part in names.items():
                    self._add(
                        name, replace(part, settings=part.settings | _how_called(call, keys)), flow
                    )
                flow = Flow(tuple(names))
            for index, output in enumerate(outputs):
                output_keys = self._output_keys(module, keys, output, index)
                if columns is not None:
                    output_keys = output_keys.index_select(axis, columns.argsort())
                tracker.track(output, flow, output_keys)
            if isinstance(module, nn.Linear):
                tracker.may_be_cut(outputs[0], path)
            points = {
                "input": HookPoint(path + parts[0].suffix, Permutation.of(keys, self.samples))
            }
            if len(flow.sources) == 1:
                order = Permutation.of(tracker.keys_of(outputs[0]), self.samples)
                points["output"] = HookPoint(flow.sources[0], order)
            self.layers.hook_points.setdefault(module, []).append(points)
            if fuses_dropout(module) and module.dropout and module.training:
                dropped = [part for part in parts if part.level or part.kind == "attention"]
                self.fused_dropout |= {path + part.suffix: module.dropout for part in dropped}
            if any(own_dropout(module).values()) and module.training:
                rate = module.input_dropout
                self.fused_dropout |= {path + part.suffix: rate for part in parts}

    def _note_features(
        self, path: str, kind: str, flow: Flow, shape: Sequence[int], axis: int
    ) -> None:
        sources = self.tracker.feature_sources
        before = sources.get(flow.sources[0]) if flow.sources else None
        if kind in ("dense", "conv", "conv_transpose"):
            sources[path] = path, shape[axis]
        elif before and kind in ("batch_norm", "layer_norm") and len(shape) == 2:
            sources[path] = before

    def _keeps_order(self, path: str, keys: Tensor) -> bool:
        """Where the port has moved a layer's features about, Keras may have moved them alike."""
        if keys.ndim and feature_order(keys, keys.shape[-1]) is not None:
            self._choices.offer([f"inputs of {path}"], [EXCHANGED])
        return f"inputs of {path}" in self._choices.taken

    def _add(self, name: str, part: catalog.Part, flow: Flow) -> None:
        self._inputs_of[name].update(flow.sources)
        if name in self.layers.parts:
            self.layers.described[name] = replace(self.layers.described[name], shared=True)
            return
        statistics = [part.weights[role].tensors[0] for role in STATISTICS if role in part.weights]
        frozen = all(torch.equal(each, self._buffers.get(each, each)) for each in statistics)
        self.layers.add(name, part, flow, frozen_statistics=frozen)

    def _output_keys(self, module: Any, keys: Tensor, output: Tensor, index: int) -> Tensor:
        if isinstance(module, catalog.RECURRENT):
            samples_first = index == 0 and (module.batch_first or _runs_along_batch(module, keys))
            return keys_for(
                output.shape, (1, 0, 2) if output.ndim == 3 and not samples_first else None
            )
        if isinstance(module, nn.RNNCellBase):
            return keys_for(output.shape)
        if isinstance(module, catalog.CONVOLUTIONS):
            return self.tracker.feature_map_keys(output.shape)
        if isinstance(module, nn.Embedding):
            return with_features(keys, output.shape[-1])
        if isinstance(module, nn.Linear):
            return with_features(keys.amin(-1), output.shape[-1])
        return keys if keys.shape == output.shape and index == 0 else keys_for(output.shape)


def _moves_its_channels(module: Any, keys: Tensor) -> bool:
    """Whether this is a subclass of `LayerNorm` that takes N, C, H, W."""
    shape = tuple(module.normalized_shape) if isinstance(module, nn.LayerNorm) else ()
    return bool(shape) and keys.shape[-len(shape) :] != shape


def _runs_along_batch(module: Any, keys: Tensor) -> bool:
    """Whether a sequence layer takes the samples for its time steps."""
    time_axis = int(module.batch_first)
    return keys.ndim == 3 and keys.shape[time_axis] > 1 and axes_of(keys)[0] == time_axis


def _how_called(call: ModuleCall, keys: Tensor) -> dict[str, Any]:
    """The settings of a sequence layer that only its call shows."""
    if not isinstance(call.module, nn.RNNBase | nn.MultiheadAttention):
        return {}
    misread = (
        {"batch_first": call.module.batch_first} if _runs_along_batch(call.module, keys) else {}
    )
    return {"masked": call.masked} | misread
