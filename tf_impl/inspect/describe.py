"""Describes a Keras model from the graph of one pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from tf_impl import compat
from tf_impl.inspect import catalog
from tf_impl.inspect.graph import (
    SHAPE_OPS,
    Flows,
    OperationLog,
    assigned_handles,
    threshold_of,
    upstream_of,
)
from tf_impl.inspect.hooks import Hooks, LayerCall
from tf_impl.inspect.sampling import DropoutCall
from tf_impl.passes import StockPass, TrainStepPass, UnsupportedStepError
from twinrun.shared.data.arrays import mapped, members, named
from twinrun.shared.data.dataset import Examples
from twinrun.shared.errors import Float64UnavailableError, InputError
from twinrun.shared.model import fingerprint
from twinrun.shared.model.description import (
    MASKED_MEAN,
    NAMING,
    PROBE_SAMPLES,
    RECURRENT_KINDS,
    STATISTICS,
    Description,
    Draws,
    DropoutSite,
    Flow,
    Layer,
    Output,
    broadcast_shape,
    output_name,
    with_neutral_names,
)


@dataclass(frozen=True, kw_only=True)
class TracedModel:
    """A model's description, linked to its live variables and layers."""

    description: Description
    weights: catalog.Weights
    layer_names: dict[str, tuple[str, str]]
    """For each Keras layer's path, the neutral names of its first and last part."""
    behind_stop_gradient: list[str]
    masked: bool
    """Whether an output carries a mask, which Keras's losses apply."""
    penalized: bool
    """Whether the model has regularizers or `add_loss` terms."""
    output_structure: Any
    """What the model returns, with each tensor's shape in its place."""
    output_names: list[str] | None
    operations: dict[str, list[str]]
    dropout_switched_off: list[str]
    sample_pass: Callable[[], dict[str, tf.Tensor]]
    """Runs the traced samples in evaluation mode. Gives each layer's output and the model's."""

    def constant_outputs(self, samples: int, dtype: str) -> Any:
        def constant(shape: tf.TensorShape) -> tf.Tensor:
            return tf.fill([samples, *shape[1:]] if shape.rank else [], tf.constant(0.5, dtype))

        return mapped(constant, self.output_structure)


def output_tensors(outputs: Any, description: Description) -> dict[str, tf.Tensor]:
    """What a model returned, by neutral name."""
    if isinstance(outputs, dict):  # `tf.function` may have sorted its keys.
        return {each.name: outputs[each.own_name] for each in description.outputs}
    names = (each.name for each in description.outputs)
    return dict(zip(names, filter(_has_rows, members(outputs)), strict=False))


def _has_rows(output: Any) -> bool:
    return tf.is_tensor(output) and bool(output.shape.rank)


@dataclass
class _SiteRecorder:
    """A `Sampler` that lists the sites, each with its input and result, and drops nothing."""

    samples: int
    sites: list[tuple[DropoutSite, tf.Tensor, tf.Tensor]] = field(default_factory=list)

    def dropout(self, call: DropoutCall) -> tf.Tensor:
        if not (size := self._size(call.mask_shape)):
            raise InputError(
                f"A Keras dropout's mask has shape {call.mask_shape}, which is not a row for each "
                "sample, so it cannot be shared. Start its noise_shape with None."
            )
        site = DropoutSite(
            rate=call.rate,
            size=size,
            input=Flow((call.attention,) if call.attention else ()),
            broadcast=broadcast_shape(call.mask_shape, call.inputs.shape),
            keras_shape=tuple(call.mask_shape[1:]),
            fixed_seed=call.fixed_seed,
            in_attention=bool(call.attention),
        )
        output = tf.identity(call.inputs)
        self.sites.append((site, call.inputs, output))
        return output

    def draw(self, kind: Draws, native: tf.Tensor, fixed_seed: bool) -> tf.Tensor:
        size = self._size(tuple(native.shape))
        site = DropoutSite(rate=0.0, size=size, input=Flow(), fixed_seed=fixed_seed, draws=kind)
        noise = tf.ones_like(native) * fingerprint.NOISE
        self.sites.append((site, native, noise))
        return noise

    def _size(self, shape: tuple[Any, ...]) -> int:
        per_sample = shape and None not in shape and shape[0] % self.samples == 0
        return math.prod(shape) // self.samples if per_sample else 0


class _TracedPass:
    """The graph of one pass, with its layers' calls and its random draws."""

    def __init__(
        self, passes: StockPass, sample: Examples, lines: dict[int, str], *, training: bool
    ) -> None:
        def run(examples: Examples) -> tuple[dict[str, tf.Tensor], list[tf.Tensor]]:
            self.inputs = examples.arrays
            self.sampler = _SiteRecorder(len(sample.arrays[0]))
            self.hooks = Hooks(passes.model, self.sampler, disable_fused_dropout=True)
            self.log = OperationLog(lines)
            with self.hooks.active(), self.log.active():
                if type(passes) is StockPass:
                    self.outputs = passes.outputs(examples.inputs, training=training)
                    self.loss: list[tf.Tensor] = []
                else:
                    found = passes.run(examples, training=training)
                    self.outputs = found.outputs
                    self.loss = [found.total]
            self.penalties = [each for each in passes.model.losses if tf.is_tensor(each)]
            first_calls = {call.path: call.before_activation for call in self.hooks.calls[::-1]}
            return first_calls, list(filter(_has_rows, members(self.outputs)))

        specs = Examples(*(mapped(lambda a: tf.TensorSpec(a.shape, a.dtype), p) for p in sample))
        self.function = compat.compiled(run).get_concrete_function(specs)
        self.graph = self.function.graph
        sites = self.sampler.sites
        for index, (site, x, y) in enumerate(sites):
            if site.draws == "uniform":
                sites[index] = replace(site, threshold=threshold_of(y)), x, y
        if len(sample.arrays[0]) >= PROBE_SAMPLES and any(s.draws != "mask" for s, _, _ in sites):
            # Noise on a weight may have a multiple of the samples for its length by chance.
            fewer = _TracedPass(passes, sample.without_last(), {}, training=training).sampler.sites
            for index, ((site, x, y), (_, other, _)) in enumerate(zip(sites, fewer, strict=False)):
                if site.draws != "mask" and x.shape == other.shape:
                    sites[index] = replace(site, size=0), x, y


def trace(
    passes: StockPass,
    sample: Examples,
    pairs: dict[str, str] | None = None,
    naming: int = NAMING,
    lines: dict[int, str] | None = None,
) -> TracedModel:
    """Describes the model. `lines` says where the user's code called its functional layers."""
    model = passes.model
    seen = _TracedPass(passes, sample, lines or {}, training=True)
    if isinstance(passes, TrainStepPass):
        _require_no_other_updates(model, seen.graph)
    flows = Flows(seen.inputs)
    parts, layers, first_and_last = _layers(seen.hooks.calls, flows, naming)
    outputs = _outputs(model, seen.outputs)
    ends = [*outputs.values(), *seen.loss]
    if sample.targets is None and _is_pairwise(outputs, passes, sample):
        outputs = {}
    described = [
        Output(name=output_name(index), own_name=key, flow=flows.of(each), shape=(*each.shape[1:],))
        for index, (key, each) in enumerate(outputs.items())
    ]
    first_output = flows.of(ends[0])
    flows.of(*ends)  # To find every use of a weight outside its layer.
    unused = _add_loose_weights(model, seen.graph, flows, parts, layers)
    evaluation = _TracedPass(passes, sample, {}, training=False)
    in_evaluation = [each for each, _, _ in evaluation.sampler.sites]
    upstream = upstream_of([*ends, *seen.penalties], SHAPE_OPS)
    used_outside = {
        n for n, part in parts.items() if part.kind != "weight" and _handles(part) & flows.read
    }
    spatial = [c.layer for c in seen.hooks.calls if hasattr(c.layer, "data_format")]
    flattens = [f for _, f in catalog.named_layers(model) if isinstance(f, keras.layers.Flatten)]
    channels_first = any(layer.data_format == "channels_first" for layer in spatial[:1])
    unnamed = Description(
        layers=[
            replace(layer, shared=layer.shared or layer.own_name in used_outside)
            for _, layer in sorted(layers.values(), key=lambda pair: pair[0])
        ],
        dropouts=[
            site
            if site.in_attention
            else replace(
                site, input=flows.of(x), discarded=y.graph is seen.graph and y.op not in upstream
            )
            for site, x, y in seen.sampler.sites
        ],
        output=first_output,
        output_shape=described[0].shape if described else (),
        outputs=described,
        evaluation_draws=[site for site in in_evaluation if site.draws != "mask"],
        channels_first=channels_first,
        flattens_channels_last=not channels_first
        or any(f.data_format == "channels_first" for f in flattens),
        moves_input_axes=flows.transposes_input,
        naming=naming,
        dropout_in_evaluation=[
            f"rate {site.rate:g}" for site in in_evaluation if site.draws == "mask"
        ],
        fused_dropout={
            path: parts[path].settings.get("own dropout", rate) if path in parts else rate
            for path, rate in seen.hooks.fused_dropout.items()
        },
        unused=unused,
        constants={
            n: v.ravel().tolist() for n, v in catalog.normalization_constants(model).items()
        },
    )
    description = with_neutral_names(unnamed, {name: name for name in pairs or ()})
    names = {layer.own_name: layer.name for layer in description.layers}
    weights = {
        f"{layer.name}/{role}": weight
        for layer in description.layers
        for role, weight in parts[layer.own_name].weights.items()
    }
    for variable, _ in weights.values():
        _require_dtype(compat.path_of(variable), tf.as_dtype(variable.dtype).name)
    cut_off = upstream - upstream_of([*ends, *seen.penalties], (*SHAPE_OPS, "StopGradient"))
    stopped = {id(handle) for handle, inner in seen.graph.captures if inner.op in cut_off}
    calls = [call for call in seen.hooks.calls if call.path in first_and_last]
    places = {names[first_and_last[call.path][0]]: call.inputs for call in reversed(calls)}
    places |= {
        each.name: [tensor] for each, tensor in zip(described, outputs.values(), strict=True)
    }
    made_by_layers = {tensor.ref() for call in calls for tensor in call.outputs}
    layer_names = {path: (names[a], names[b]) for path, (a, b) in first_and_last.items()}

    def sample_pass() -> dict[str, tf.Tensor]:
        by_path, returned = evaluation.function(Examples(*(mapped(tf.constant, p) for p in sample)))
        found = {last: by_path.get(path) for path, (_, last) in layer_names.items()}
        found |= {output_name(index): each for index, each in enumerate(returned)}
        return {name: each for name, each in found.items() if each is not None}

    return TracedModel(
        description=description,
        weights=weights,
        layer_names=layer_names,
        behind_stop_gradient=[
            name
            for name, (v, _) in weights.items()
            if v.trainable and compat.handle_of(v) in stopped
        ],
        masked=any(compat.mask_of(each) is not None for each in outputs.values()),
        penalized=bool(seen.penalties),
        output_structure=mapped(
            lambda each: getattr(each, "shape", tf.TensorShape([])), seen.outputs
        ),
        output_names=getattr(model, "output_names", None),
        operations={
            name: seen.log.leading_to(each, made_by_layers) for name, each in places.items()
        },
        dropout_switched_off=seen.log.dropout_switched_off,
        sample_pass=sample_pass,
    )


def _outputs(model: keras.Model, returned: Any) -> dict[str, tf.Tensor]:
    """The outputs that have a row for each sample, by their keys or their layers' names."""
    if not all(each is None or tf.is_tensor(each) for each in members(returned)):
        raise InputError("The Keras model must give a tensor, or one list or dict of tensors.")
    outputs = named(returned)
    names = getattr(model, "output_names", None) or ()
    if not isinstance(returned, dict) and len(set(names)) == len(outputs):
        outputs = dict(zip(names, outputs.values(), strict=True))
    return {key: each for key, each in outputs.items() if _has_rows(each)}


def _is_pairwise(outputs: dict[str, tf.Tensor], passes: StockPass, sample: Examples) -> bool:
    """A contrastive model's N x N scores have no row of fixed length. Its loss is compared."""
    if not any(len(sample.arrays[0]) in each.shape[1:] for each in outputs.values()):
        return False
    fewer = _TracedPass(passes, sample.without_last(), {}, training=True).outputs
    others = _outputs(passes.model, fewer)
    return any(each.shape[1:] != others[key].shape[1:] for key, each in outputs.items())


def _layers(
    calls: list[LayerCall], flows: Flows, naming: int
) -> tuple[dict[str, catalog.Part], dict[str, tuple[int, Layer]], dict[str, tuple[str, str]]]:
    """By own name, each part, and its layer with its place in the code; and by path, the names of
    a Keras layer's first and last part."""
    parts: dict[str, catalog.Part] = {}
    layers: dict[str, tuple[int, Layer]] = {}
    first_and_last = {}
    compute_dtype = keras.mixed_precision.global_policy().compute_dtype
    for call in calls:
        if not catalog.has_neutral_form(call.layer):
            operation = catalog.operation_of(call.layer)
            operation = MASKED_MEAN if call.masked and operation == "mean" else operation
            padding = catalog.padding_of(call.layer, tuple(call.inputs[0].shape))
            flows.set(call.outputs, flows.of(*call.inputs).then(padding).then(operation))
            continue
        layer_parts = catalog.neutral_parts(call.layer, tuple(call.inputs[0].shape))
        if naming < 2 and catalog.is_loose_in_naming_1(call.layer):
            continue
        _require_dtype(call.path, call.outputs[0].dtype.name, also=compute_dtype)
        flow = flows.of(*call.inputs)
        updates = call.training and call.layer.trainable
        for part in layer_parts:
            name = call.path + part.suffix
            if part.kind in (*RECURRENT_KINDS, "attention"):
                part = replace(part, settings=part.settings | {"masked": call.masked})
            if name in parts:
                order, layer = layers[name]
                layers[name] = order, replace(layer, shared=True)
            else:
                parts[name] = part
                layers[name] = compat.call_order(call.layer), _layer(name, part, flow, updates)
            flow = Flow((name,))
        first_and_last[call.path] = call.path + layer_parts[0].suffix, name
        fused = catalog.fused_activation(call.layer)
        flows.set(call.outputs, flow.then(catalog.activation_name(fused)))
    return parts, layers, first_and_last


def _add_loose_weights(
    model: keras.Model,
    graph: tf.Graph,
    flows: Flows,
    parts: dict[str, catalog.Part],
    layers: dict[str, tuple[int, Layer]],
) -> list[str]:
    """Adds the trained weights that are in no known layer. Returns those that are never used."""
    claimed = {handle for part in parts.values() for handle in _handles(part)}
    captured = {id(handle) for handle in graph.external_captures}
    settings = {
        id(variable): catalog.loose_settings(layer)
        for _, layer in catalog.named_layers(model)
        for variable in layer.trainable_weights
    }
    unused = []
    for variable in model.trainable_weights:
        if (handle := compat.handle_of(variable)) not in captured | claimed:
            unused.append(compat.path_of(variable))
        elif handle not in claimed:
            name = compat.path_of(variable)
            name = f"{name}#{len(parts)}" if name in parts else name
            shape = tuple(size for size in variable.shape if size != 1)
            value = {"value": (variable, shape)}
            parts[name] = catalog.Part("weight", value, settings.get(id(variable), {}))
            layer = _layer(name, parts[name], Flow(), True)
            layers[name] = 0, replace(layer, applied_to=flows.applied_to.get(handle, ()))
    return unused


def _handles(part: catalog.Part) -> set[int]:
    return {compat.handle_of(variable) for variable, _ in part.weights.values()}


def _require_no_other_updates(model: keras.Model, graph: tf.Graph) -> None:
    assigned = assigned_handles(graph)
    for variable in model.weights:
        if compat.role_of(variable) not in STATISTICS and compat.handle_of(variable) in assigned:
            path = compat.path_of(variable)
            raise UnsupportedStepError(f"it changes {path} without self.optimizer")


def _layer(name: str, part: catalog.Part, flow: Flow, updates_statistics: bool) -> Layer:
    frozen = [role for role, (variable, _) in part.weights.items() if not variable.trainable]
    return Layer(
        own_name=name,
        kind=part.kind,
        shapes={role: shape for role, (_, shape) in part.weights.items()},
        frozen=tuple(role for role in frozen if role not in STATISTICS or not updates_statistics),
        constrained=any(variable.constraint for variable, _ in part.weights.values()),
        settings=part.settings,
        input=flow,
    )


def _require_dtype(name: str, found: str, also: str = "") -> None:
    wanted = keras.backend.floatx()
    if found not in (wanted, also):
        error = Float64UnavailableError if wanted == "float64" else InputError
        raise error(f"The Keras model's {name} is {found}, not {wanted}. Leave its dtype unset.")
