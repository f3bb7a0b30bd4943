"""Describes a PyTorch model from its traced passes."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.compat import tensors_in
from torch_impl.inspect import loose_weights
from torch_impl.inspect.choices import Choices, reorderings
from torch_impl.inspect.hooks import HookedModel
from torch_impl.inspect.layout import Permutation, axes_of, keys_for, reshapes_by_axes
from torch_impl.inspect.layout_tracking import TrackedSite, graph_of
from torch_impl.inspect.traced_layers import HookPoint, missing_from
from torch_impl.inspect.traced_pass import TracedPass
from torch_impl.inspect.weights import Selector, Weights
from twinrun.shared.config.schema import ModelConfig
from twinrun.shared.data.arrays import mapped, named
from twinrun.shared.data.dataset import Examples
from twinrun.shared.errors import InputError
from twinrun.shared.model.alignment import aligned, names_in_order
from twinrun.shared.model.description import (
    NAMING,
    Description,
    DropoutSite,
    Flow,
    Output,
    Tensors,
    broadcast_shape,
    output_name,
    with_neutral_names,
)
from twinrun.shared.model.info import collecting_warnings


@dataclass(frozen=True, kw_only=True)
class TracedModel:
    """A model's description, and the mapping between its tensors and the neutral form."""

    description: Description
    weights: Weights
    trained: Weights
    """The weights that require a gradient."""
    hook_points: dict[nn.Module, list[dict[str, HookPoint]]]
    mask_orders: list[Permutation]
    evaluation_orders: list[Permutation]
    returned_outputs: list[Output]
    """The description's outputs, in the order in which the model returns them."""
    output_orders: dict[str, Permutation]
    unreached: list[str]
    """The weights that require a gradient and get none, as behind `no_grad` or `detach`."""
    uses_checkpointing: bool
    """The model uses activation checkpointing."""
    drops_attention: bool
    operations: dict[str, list[str]]
    samples: int
    sample_outputs: Any
    warnings: list[str]
    """These two are from the model's first call, in evaluation mode."""

    def read_trained(self, select: Selector) -> Tensors:
        return {name: weight.read(select) for name, weight in self.trained.items()}

    def on(self, device: torch.device) -> "TracedModel":
        orders = {name: order.on(device) for name, order in self.output_orders.items()}
        outputs = mapped(
            lambda t: t.to(device) if isinstance(t, Tensor) else t, self.sample_outputs
        )
        return replace(self, output_orders=orders, sample_outputs=outputs)

    def in_keras_order(self, returned: Any) -> dict[str, Tensor]:
        """What the model returned, by neutral name and in Keras's shapes."""
        found = named(returned)
        return {
            each.name: self.output_orders[each.name]
            .permuted(found[each.own_name])
            .reshape(-1, *each.shape)
            for each in self.returned_outputs
        }

    def from_keras_order(self, name: str, rows: Tensor) -> Tensor:
        """Lays out a row for each sample as the model lays out the output `name`."""
        order = self.output_orders[name]
        output = self.description.output_named(name)
        shape = list(named(self.sample_outputs)[output.own_name].shape)
        shape[order.axes[0]] = shape[order.axes[0]] * len(rows) // self.samples
        return order.from_keras(rows, shape)


def trace(
    hooked: HookedModel,
    sample: Examples,
    config: ModelConfig,
    guide: Description | None = None,
    choices: Choices | None = None,
) -> TracedModel:
    """Describes a model from a few samples, under the names of any `guide`. No weight changes."""
    model = hooked.model
    choices = choices or Choices()
    run_pass = partial(TracedPass, hooked, sample, config.keep_order, guide, choices)
    warnings: list[str] = []
    with hooked.fused_dropout_on():
        with hooked.evaluating(), hooked.op_overrides(), collecting_warnings(warnings):
            # This initializes lazy modules.
            sample_outputs, _ = hooked.run(hooked.model_inputs(sample.inputs), sample)
        with hooked.evaluating():
            in_evaluation = run_pass().tracker.sites
        with torch.no_grad():
            seen = run_pass()
            if guide and missing_from(seen.layers, guide):
                embeddings = loose_weights.embedding_like(seen.layers, guide)
                run_pass = partial(run_pass, regroups=True, embeddings=embeddings)
                seen = run_pass()
                paths: dict[Tensor, str] = {
                    parameter: path for path, parameter in model.named_parameters()
                }
                used = [paths[each] for each in seen.tracker.applied_to if each in paths]
                if bare := loose_weights.as_layers(seen.layers, guide, used, choices):
                    run_pass = partial(run_pass, bare_layers=bare)
                    seen = run_pass()
        reached: set[Tensor] = set(model.parameters())
        if seen.tracker.needs_autograd:  # Only if needed: a model may count this pass as a step.
            seen = run_pass()
            # A checkpointed block may make its graph only in the backward pass.
            reached = reached if seen.uses_checkpointing else _reached_from(seen.ends, model)
        if hooked.disable_fused_dropout and seen.tracker.sites:
            _mark_fixed_seeds(seen.tracker.sites, run_pass)
        fewer = partial(TracedPass, hooked, sample.without_last(), config.keep_order, guide)
        _mark_draws_for_all_samples(seen.tracker.sites, fewer)
        with hooked.evaluating():
            _mark_draws_for_all_samples(in_evaluation, fewer)

        if sample.targets is None and any(
            seen.samples in x.shape[1:] for x in seen.outputs.values()
        ):
            with hooked.evaluating():
                _drop_pairwise_outputs(seen, fewer())

    samples = seen.samples
    noise = [site for site in in_evaluation if site.draws != "mask"]
    orders = {
        key: _output_order(each, Permutation.of(seen.tracker.keys_of(each), samples), guide)
        for key, each in seen.outputs.items()
    }
    unnamed = replace(
        _description(seen, orders, guide),
        evaluation_draws=[_site(seen, site) for site in noise],
        dropout_in_evaluation=[
            f"rate {site.rate:g}" for site in in_evaluation if site.draws == "mask"
        ],
    )
    description = _named(unnamed, config, guide, choices)
    returned = description.outputs
    if returned:
        outputs = sorted(returned, key=lambda each: (len(each.name), each.name))
        shape = tuple(seen.outputs[outputs[0].own_name].shape[1:])
        description = replace(
            description, outputs=outputs, output=outputs[0].flow, output_shape=shape
        )
    names = {layer.own_name: layer.name for layer in description.layers}
    weights = {
        f"{name}/{role}": weight
        for path, name in names.items()
        for role, weight in seen.layers.parts[path].weights.items()
    }
    trained = {name: weight for name, weight in weights.items() if weight.trained}
    operations = {
        each.name: seen.tracker.history_of([seen.outputs[each.own_name]]) for each in returned
    }
    for module, calls in seen.layers.hook_points.items():
        for points in calls:
            points |= {end: HookPoint(names[path], order) for end, (path, order) in points.items()}
        if "input" in calls[0]:
            operations[calls[0]["input"].layer] = seen.histories[module]
    return TracedModel(
        description=_noting_orders(description, weights),
        weights=weights,
        trained=trained,
        hook_points=seen.layers.hook_points,
        mask_orders=[
            Permutation.of(_mask_keys(site, described.keras_shape), samples)
            for site, described in zip(seen.tracker.sites, description.dropouts, strict=True)
        ],
        evaluation_orders=[Permutation.of(_mask_keys(site), samples) for site in noise],
        returned_outputs=returned,
        output_orders={each.name: orders[each.own_name] for each in returned},
        unreached=[name for name, weight in trained.items() if reached.isdisjoint(weight.trained)],
        uses_checkpointing=seen.uses_checkpointing,
        drops_attention=seen.drops_attention,
        operations={name: list(history) for name, history in operations.items()},
        samples=samples,
        sample_outputs=sample_outputs,
        warnings=warnings,
    )


def _named(
    unnamed: Description, config: ModelConfig, guide: Description | None, choices: Choices
) -> Description:
    """Layers that nothing else tells apart are named in the code's order, or in a chosen one."""
    pairs = {path: name for name, path in config.pairs.items()}
    description = with_neutral_names(unnamed, pairs)
    alike = defaultdict(list)
    for layer in (each for each in description.layers if each.interchangeable):
        alike[repr((layer.signature, layer.input.sources, layer.applied_to))].append(layer.own_name)
    moved: dict[str, str] = {}
    for names in alike.values():
        key = f"layers {', '.join(names)}"
        choices.offer([key], reorderings(range(len(names))))
        moved |= {
            name: names[i] for name, i in zip(names, choices.taken.get(key, ()), strict=False)
        }
    if not guide:
        offered = (key for options in choices.offered.values() for each in options for key in each)
        # A flatten's order is taken to be the usual one.
        undecided = [key for key in dict.fromkeys(offered) if not key.startswith("inputs of")]
        return replace(description, undecided=undecided)
    by_name = {layer.own_name: layer for layer in unnamed.layers}
    unnamed = replace(unnamed, layers=[by_name[moved.get(name, name)] for name in by_name])
    description = with_neutral_names(unnamed, pairs)
    if not pairs and (in_order := names_in_order(guide, description)):
        description = with_neutral_names(unnamed, in_order)
    return replace(aligned(guide, description), choices=choices.taken, undecided=guide.undecided)


def _mark_fixed_seeds(sites: list[TrackedSite], run_pass: Callable[[], TracedPass]) -> None:
    """Noise is compared with another pass's. Two small masks may be equal by chance."""
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        again = run_pass().tracker.sites
    reseeded = torch.equal(rng_state, torch.get_rng_state())
    for site, other in zip(sites, again, strict=False):
        is_noise = site.draws != "mask" and site.output.is_floating_point()
        site.fixed_seed = torch.equal(site.output, other.output) if is_noise else reseeded


def _mark_draws_for_all_samples(sites: list[TrackedSite], fewer: Callable[[], TracedPass]) -> None:
    """Noise on a weight may have a multiple of the samples for its size by chance."""
    if any(site.draws != "mask" for site in sites):
        with torch.no_grad():
            for site, other in zip(sites, fewer().tracker.sites, strict=False):
                site.per_sample = site.draws == "mask" or site.mask_shape != other.mask_shape


def _drop_pairwise_outputs(seen: TracedPass, fewer: TracedPass) -> None:
    """A contrastive model's N x N scores have no row of fixed length. Its loss is compared."""
    for key, output in fewer.outputs.items():
        if (
            key in seen.outputs
            and output.numel() // fewer.samples != seen.outputs[key].numel() // seen.samples
        ):
            seen.outputs = {}


def _output_order(output: Tensor, tracked: Permutation, guide: Description | None) -> Permutation:
    """An output stays as it is if it has Keras's shape, and would lose that by its tracked axes.

    Then the port has moved its axes as Keras does, or the tracking met an axis of length 1.
    """
    shapes = {tuple(each.shape) for each in guide.outputs} if guide else set()
    moved = tuple(output.shape[axis] for axis in tracked.axes)
    as_it_is = tracked.order is None and output.shape[1:] in shapes and moved[1:] not in shapes
    return Permutation(list(range(output.ndim))) if as_it_is else tracked


def _description(
    seen: TracedPass, orders: dict[str, Permutation], guide: Description | None
) -> Description:
    """The description of a pass in training mode, with the layers' own names."""
    resolved = seen.layers.resolved

    def shape(key: str) -> tuple[int, ...]:
        rows, *rest = (seen.outputs[key].shape[axis] for axis in orders[key].axes)
        return (*[rows // seen.samples] * (rows > seen.samples), *rest)

    def flow(tensor: Tensor) -> Flow:
        return resolved(seen.tracker.provenance_of(tensor).flow)

    return Description(
        layers=[
            replace(
                layer,
                input=resolved(layer.input),
                applied_to=resolved(Flow(layer.applied_to)).sources,
            )
            for layer in seen.layers.described.values()
        ],
        dropouts=[_site(seen, site) for site in seen.tracker.sites],
        output=flow(seen.ends[0]),
        output_shape=(),
        outputs=[
            Output(name=output_name(index), own_name=key, flow=flow(each), shape=shape(key))
            for index, (key, each) in enumerate(seen.outputs.items())
        ],
        channels_first=bool(guide and guide.channels_first),
        flattens_channels_last=not guide or guide.flattens_channels_last,
        moves_input_axes=bool(guide and guide.moves_input_axes),
        naming=guide.naming if guide else NAMING,
        fused_dropout=seen.fused_dropout,
        unused=seen.unused,
    )


def _reached_from(ends: list[Tensor], model: nn.Module) -> set[Tensor]:
    """The parameters in the autograd graph of the outputs and the model's penalty."""
    penalty = getattr(model, "penalty", None)
    ends = tensors_in(ends, penalty() if callable(penalty) else ())
    return {node.variable for node in graph_of(ends) if hasattr(node, "variable")}


def _site(seen: TracedPass, site: TrackedSite) -> DropoutSite:
    size, rest = divmod(math.prod(site.mask_shape), seen.samples)
    rest = rest or not site.per_sample
    if site.draws != "mask":
        return DropoutSite(
            rate=0.0,
            size=0 if rest else size,
            input=Flow(),
            fixed_seed=site.fixed_seed,
            draws=site.draws,
            threshold=site.threshold,
        )
    if rest and site.input and site.input.keys.shape == site.mask_shape:
        raise InputError("A PyTorch dropout acts on something other than a batch of samples.")
    keys = site.input.keys if site.input else keys_for(site.mask_shape)
    shapes = ([shape[axis] for axis in axes_of(keys)] for shape in (site.mask_shape, keys.shape))
    flow, in_attention = seen.flow_into(site)
    return DropoutSite(
        rate=site.rate,
        size=0 if rest else size,
        input=flow,
        broadcast=broadcast_shape(*shapes),
        discarded=id(site.output) not in {*seen.tracker.used, *map(id, seen.ends)},
        fixed_seed=site.fixed_seed,
        in_attention=in_attention,
    )


def _mask_keys(site: TrackedSite, keras_shape: tuple[int, ...] = ()) -> Tensor:
    keys = site.input.keys if site.input else keys_for(site.mask_shape)
    shared = [axis for axis, length in enumerate(site.mask_shape) if length == 1]
    keys = keys.amin(shared, keepdim=True) if shared else keys
    if keys.shape != site.mask_shape or _is_moved_alike(site, axes_of(keys), keras_shape):
        return keys_for(site.mask_shape)
    return keys


def _is_moved_alike(site: TrackedSite, axes: list[int], keras_shape: tuple[int, ...]) -> bool:
    """Whether Keras has moved the axes as the port has, as both do to put heads first."""
    shape = site.mask_shape
    if len(keras_shape) < 2 or axes[0] or not reshapes_by_axes(shape[1:], keras_shape):
        return False
    # With as many heads as tokens, the shapes do not tell.
    attends = len(shape) == 4 and bool(site.input and site.input.flow.ends_in("softmax"))
    return attends or not reshapes_by_axes([shape[axis] for axis in axes[1:]], keras_shape)


def _noting_orders(description: Description, weights: Weights) -> Description:
    names = [n for n, w in weights.items() if n.endswith("/kernel") and w.orders.get(0) is not None]
    notes = [
        "PyTorch flattens in another order than Keras (C, H, W against H, W, C), so the rows of "
        f"{name} were matched up. Reorder them likewise if you copy weights yourself."
        for name in names
    ]
    if description.choices:
        listed = "; the ".join(description.choices)
        notes.append(
            f"The port orders these otherwise than Keras: the {listed}. "
            "They were matched up. Reorder them likewise if you copy weights yourself."
        )
    return replace(description, after_flatten=names, notes=notes)
