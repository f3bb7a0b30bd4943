"""A framework-independent description of a model, and the neutral names of its layers.

A neutral name, such as `conv_1`, comes from how data flows through the layers, never from how the
code declares them. So each side names its layers alone, and a faithful port gets the same names.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from twinrun.shared.errors import InputError

Tensors = dict[str, np.ndarray]
"""Arrays in Keras's layouts, by neutral name: `conv_1/kernel`."""

Fingerprint = dict[str, list[float]]
"""What `fingerprint.py` makes of each layer's output, and each of the model's."""

Draws = Literal["mask", "uniform", "normal"]

STATISTICS = ("moving_mean", "moving_variance")
POOLING_PADDING = "pooling padded by"
CAP = "a cap at "
LAST_STEP = "last step"
MASKED_MEAN = "masked mean"
COUNTS_PADDING = " counting the padding"
"""Ends the name of an average pooling whose divisor includes the padding."""
RECURRENT_KINDS = ("lstm", "gru", "rnn")
NAMING = 2
"""The version of the rules for neutral names. In 1, the weights of a SimpleRNN, a recurrent cell, a
ConvLSTM, an `EinsumDense` and an instance norm were of kind `weight`, and each module with a tied
weight was a layer of its own."""
PROBE_SAMPLES = 3
"""The size of the batch with which a model is traced."""


@dataclass(frozen=True)
class Flow:
    """The layers that a tensor came from, and the operations applied to it since."""

    sources: tuple[str, ...] = ()
    """The nearest layers with weights upstream."""
    operations: tuple[str, ...] = ()
    """The activations and poolings applied since, as far as they are recognized."""
    gated: bool = field(default=False, compare=False)
    """Its last softmax or sigmoid only weighs other layers' values, so it is no probability."""

    def then(self, operation: str | None) -> "Flow":
        return Flow(self.sources, (*self.operations, operation)) if operation else self

    def ends_in(self, *operations: str) -> bool:
        return bool(self.operations) and self.operations[-1] in operations and not self.gated

    @classmethod
    def merge(cls, flows: list["Flow"]) -> "Flow":
        if len(flows) == 1:
            return flows[0]
        sources = (source for flow in flows for source in flow.sources)
        operations = (operation for flow in flows for operation in flow.operations)
        merged = cls(tuple(dict.fromkeys(sources)), tuple(dict.fromkeys(operations)))
        links = "softmax", "log_softmax", "sigmoid"
        linked = {source for flow in flows if flow.ends_in(*links) for source in flow.sources}
        return replace(merged, gated=merged.ends_in(*links) and linked != set(merged.sources))


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A layer that has weights. Kind `weight` is a tensor outside any known kind of layer."""

    own_name: str
    """Its name in the user's model. `name` is the neutral one."""
    kind: str
    shapes: dict[str, tuple[int, ...]]
    frozen: tuple[str, ...] = ()
    """The weights that take no gradient, and statistics that a training pass does not move."""
    constrained: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    input: Flow = Flow()
    name: str = ""
    interchangeable: bool = False
    """Another layer has the same shapes and place, so only the code's order tells them apart."""
    shared: bool = False
    """It is called several times, or its weights are also used outside it."""
    tied_to: str = ""
    """The own name of an earlier layer that has the very same weights."""
    applied_to: tuple[str, ...] = ()
    """For kind `weight`: the sources of the first tensor that it is combined with."""

    @property
    def signature(self) -> tuple[Any, ...]:
        backwards = self.settings.get("backwards", False)
        return self.kind, backwards, sorted(self.shapes.items())

    @property
    def geometry(self) -> list[int]:
        """Settings that tell apart parallel layers of one signature."""
        numbers = (np.prod(self.settings.get(name, 1)) for name in ("strides", "dilation", "heads"))
        return list(map(int, numbers))


@dataclass(frozen=True, kw_only=True)
class DropoutSite:
    """One application of dropout in the forward pass, or another random draw."""

    rate: float
    size: int
    """The number of mask values for each sample."""
    input: Flow
    name: str = ""
    fusable: bool = False
    """It stands between two recurrent layers, where PyTorch may have it inside their kernel."""
    broadcast: str = ""
    """The shape of a sample's mask in Keras's axis order, such as `1x1x8`, if it is broadcast."""
    keras_shape: tuple[int, ...] = ()
    """The shape of Keras's mask behind its first axis. A port's site takes its partner's."""
    discarded: bool = False
    """Its result does not reach the model's output."""
    fixed_seed: bool = False
    """Without twinrun, it draws the same mask at every step."""
    draws: Draws = "mask"
    """Other draws than a mask have a rate of 0. Those of size 0 are left to the framework."""
    in_attention: bool = False
    """It drops the attention weights of the layer that is its source."""
    threshold: float | None = None
    """The constant that a uniform draw in 0..1 is compared with."""
    mirrored: bool = False
    """It takes 1 - u for each u that its partner draws, so that `u < keep` is `u >= rate`."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """One of the tensors with a row for each sample that a model returns."""

    name: str
    """`output`, `output 2` and so on, in Keras's order."""
    own_name: str = ""
    """Its key, or the name of its Keras layer."""
    flow: Flow
    shape: tuple[int, ...]
    """Of one sample, in Keras's axis order."""


def output_name(index: int) -> str:
    return f"output {index + 1}" if index else "output"


@dataclass(frozen=True, kw_only=True)
class Description:
    """A model's layers, dropout and output, as traced from one forward pass."""

    layers: list[Layer]
    """In topological order."""
    dropouts: list[DropoutSite]
    """In the order in which they run."""
    output: Flow
    output_shape: tuple[int, ...]
    """This and `output` are of the first output, in the framework's own axis order."""
    outputs: list[Output] = field(default_factory=list)
    """Empty if the user's training step does not call the model as a whole."""
    evaluation_draws: list[DropoutSite] = field(default_factory=list)
    """What it draws in evaluation mode too, as a VAE does."""
    channels_first: bool = False
    """Keras's feature maps are N, C, H, W."""
    flattens_channels_last: bool = True
    """Keras's `Flatten` gives H, W, C order."""
    moves_input_axes: bool = False
    """Keras transposes an input before its first layer."""
    naming: int = 1
    dropout_in_evaluation: list[str] = field(default_factory=list)
    fused_dropout: dict[str, float] = field(default_factory=dict)
    """Rates, by layer, of dropout inside a fused kernel, whose masks twinrun cannot replace."""
    unused: list[str] = field(default_factory=list)
    """Weights that the forward pass never touches."""
    after_flatten: list[str] = field(default_factory=list)
    """Kernels whose rows are in another order than Keras's, since they follow a flatten."""
    notes: list[str] = field(default_factory=list)
    constants: dict[str, list[float]] = field(default_factory=dict)
    """The `mean` and `variance` of each of Keras's `Normalization` layers, after its path."""
    fingerprint: Fingerprint = field(default_factory=dict)
    """Of a user's Keras model."""
    choices: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The orders in a port that the fingerprint decided. A resumed run takes the same."""
    undecided: list[str] = field(default_factory=list)
    """The orders that a fingerprint would have decided, had the Keras model been read."""

    def output_named(self, name: str) -> Output:
        return next(output for output in self.outputs if output.name == name)

    def layer(self, name: str) -> Layer | None:
        return next((layer for layer in self.layers if layer.name == name), None)

    @property
    def warnings_for_keras(self) -> list[str]:
        """For a run whose weights go to the Keras model."""
        warning = (
            "The run did not read the Keras model, which may order these otherwise: the "
            f"{'; the '.join(self.undecided)}. If `twinrun check` notes that it does, Keras gets "
            "wrong weights: train with model.recipe=own."
        )
        return [warning] if self.undecided else []

    @property
    def frozen(self) -> list[str]:
        return [f"{layer.name}/{role}" for layer in self.layers for role in layer.frozen]

    @property
    def weight_count(self) -> int:
        """The number of weights and BatchNorm statistics, as in Keras's `summary`."""
        return sum(int(np.prod(shape)) for each in self.layers for shape in each.shapes.values())


def with_neutral_names(traced: Description, chosen: dict[str, str]) -> Description:
    """Gives a traced description its neutral names. `chosen` fixes some, by `own_name`."""
    own_names = [layer.own_name for layer in traced.layers]
    if unknown := [name for name in chosen if name not in own_names]:
        raise InputError(
            f"model.pairs names {', '.join(unknown)}, but the layers with weights are: "
            f"{', '.join(own_names)}."
        )
    layers = _in_neutral_order(traced.layers, traced.outputs, chosen)
    names = dict(chosen)
    counts: Counter[str] = Counter()
    for layer in layers:
        while layer.own_name not in names:
            counts[layer.kind] += 1
            if (name := f"{layer.kind}_{counts[layer.kind]}") not in chosen.values():
                names[layer.own_name] = name
    order = [layer.own_name for layer in layers]

    def renamed(flow: Flow) -> Flow:
        return replace(flow, sources=tuple(names[s] for s in sorted(flow.sources, key=order.index)))

    recurrent = [layer for layer in layers if layer.kind in RECURRENT_KINDS]
    fused = {names.get(name, name): rate for name, rate in traced.fused_dropout.items()}
    dropouts = []
    for site in traced.dropouts:
        flow = renamed(site.input)
        if site.draws != "mask":
            dropouts.append(replace(site, input=flow, name=_draw_name(site, counts)))
            continue
        source = flow.sources[-1] if flow.sources else "the input"
        place = f"dropout {'in' if site.in_attention else 'after'} {source}"
        counts[place] += 1
        suffix = f" ({counts[place]})" if counts[place] > 1 else ""
        sources = set(site.input.sources)
        fed = [names[layer.own_name] for layer in recurrent if set(layer.input.sources) == sources]
        fusable = bool(fed and sources) and sources <= {layer.own_name for layer in recurrent}
        for name in fed if fusable and not site.discarded else ():
            fused[name] = 1 - (1 - fused[name]) * (1 - site.rate) if name in fused else site.rate
        dropouts.append(replace(site, name=place + suffix, input=flow, fusable=fusable))
    return replace(
        traced,
        layers=[
            replace(
                layer,
                name=names[layer.own_name],
                input=renamed(layer.input),
                applied_to=renamed(Flow(layer.applied_to)).sources,
            )
            for layer in layers
        ],
        dropouts=dropouts,
        evaluation_draws=[
            replace(site, name=_draw_name(site, counts, " in evaluation"))
            for site in traced.evaluation_draws
        ],
        output=renamed(traced.output),
        outputs=[replace(output, flow=renamed(output.flow)) for output in traced.outputs],
        fused_dropout=fused,
    )


def _draw_name(site: DropoutSite, counts: Counter[str], when: str = "") -> str:
    """A draw has no input, so those of one kind are numbered as they run."""
    kind = f"{site.draws} draw{when}" if site.size else "draw for a whole batch"
    counts[kind] += 1
    return f"{kind} {counts[kind]}"


def _in_neutral_order(
    layers: list[Layer], outputs: list[Output], chosen: dict[str, str]
) -> list[Layer]:
    """Sorts layers by depth, then by shapes, inputs, consumers and outputs, last by code order."""
    levels: list[list[Layer]] = []
    placed: set[str] = set()
    while waiting := [layer for layer in layers if layer.own_name not in placed]:
        levels.append([layer for layer in waiting if placed.issuperset(layer.input.sources)])
        assert levels[-1], "layers cannot feed each other in a cycle"
        placed.update(layer.own_name for layer in levels[-1])

    downstream: dict[str, str] = {}
    first_output: dict[str, int] = {}
    for layer in (layer for level in reversed(levels) for layer in level):
        fed = [x for x in layers if layer.own_name in x.input.sources]
        summary = sorted(repr((x.signature, downstream[x.own_name])) for x in fed)
        downstream[layer.own_name] = hashlib.sha256(repr(summary).encode()).hexdigest()
        reached = [i for i, output in enumerate(outputs) if layer.own_name in output.flow.sources]
        first_output[layer.own_name] = min(
            [*reached, *(first_output[x.own_name] for x in fed), len(outputs)]
        )

    ordered: dict[str, Layer] = {}
    for level in levels:
        position = {name: index for index, name in enumerate(ordered)}
        places = {
            layer.own_name: (
                layer.signature,
                chosen.get(layer.own_name, ""),
                sorted(position[source] for source in layer.input.sources),
                downstream[layer.own_name],
                layer.geometry,
                first_output[layer.own_name] if len(outputs) > 1 else 0,
            )
            for layer in level
        }
        for layer in sorted(level, key=lambda each: places[each.own_name]):
            ties = list(places.values()).count(places[layer.own_name])
            ordered[layer.own_name] = replace(layer, interchangeable=ties > 1)
    return list(ordered.values())


def broadcast_shape(mask: Sequence[int], tensor: Sequence[int]) -> str:
    """The value of `DropoutSite.broadcast`, from batch shapes in Keras's axis order."""
    sizes = (drawn for drawn, size in zip(mask[1:], tensor[1:], strict=True) if size != 1)
    return "x".join(map(str, sizes)) if list(mask) != list(tensor) else ""


def cap(limit: float | None, *, rectified: bool = False) -> str | None:
    """The name of an upper limit in `Flow.operations`, such as `relu6` if the lower one is 0."""
    if limit is None or limit >= np.finfo("float32").max:  # A cast clips at the largest float.
        return None
    return f"{'relu' if rectified else CAP}{limit:g}"


def pooling(kind: str, size: tuple[int, ...], stride: tuple[int, ...], note: str = "") -> str:
    """The name of a pooling operation in `Flow.operations`."""
    return f"{kind} pooling {'x'.join(map(str, size))} stride {'x'.join(map(str, stride))}{note}"


def pooling_padding(sides: Sequence[Sequence[int]]) -> str | None:
    """The operation that stands for a pooling's padding before and after each axis, if any."""
    amounts = " x ".join(f"{before}+{after}" for before, after in sides)
    return f"{POOLING_PADDING} {amounts}" if any(map(any, sides)) else None


def is_pooling(operation: str) -> bool:
    return "pooling" in operation or operation in ("mean", "max", MASKED_MEAN)
