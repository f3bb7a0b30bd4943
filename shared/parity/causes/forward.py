"""Why two forward passes differ: inside a layer, or on the way to it from the layers before."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from twinrun.shared.model.description import (
    COUNTS_PADDING,
    LAST_STEP,
    MASKED_MEAN,
    POOLING_PADDING,
    Flow,
    is_pooling,
)
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, distance, scale_factor
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.trace import TensorMap

_NOT_IN_THE_FORWARD_PASS = (
    *("epsilon", "momentum", "variance", "padding_idx", "trained biases"),
    *("own dropout", "recurrent dropout"),
)
_SETTING_FIXES = {
    "padding": "Keras's `same` puts any extra at the bottom and right. Do so with F.pad or "
    "nn.ZeroPad2d, and give the convolution padding=0.",
    "masks zero": "Keras skips the padding tokens. Drop mask_zero, or mask them in PyTorch too.",
}
_MASK_FIXES = {
    "attention": "Give both the same mask: key_padding_mask for padding, and attn_mask for a "
    "causal one. True means keep in Keras, and hide in PyTorch.",
    "": "Mask both sides or neither. In PyTorch, pack the sequences with pack_padded_sequence. "
    "In Keras, a layer before may have lost the mask: pass it on with mask=.",
}


@dataclass(frozen=True)
class ForwardDiagnosis:
    """Finds causes in the two sides' layer inputs and outputs."""

    sides: Sides
    values: Pair[TensorMap]
    tolerance: Callable[[str], float]
    not_compared: list[str]
    """The layers whose own outputs say nothing."""
    may_give_logits: bool

    def at(self, measure: Measure) -> list[Finding]:
        """The causes of a difference, given that all that it comes from agrees."""
        flows, name = self._flows(measure)
        if measure.layer == "model":
            place = f"the {measure.tensor}"
            return self._between_layers(place, flows, name) or self._output_shape(name)
        expected, actual = self.values
        if self.input_agrees(measure):
            causes = self._inside_layer(measure.layer)
            padded_before = actual[name].size != expected[name].size
            return [c for c in causes if c.kind != "padding" or not padded_before] or causes
        found = self._between_layers(measure.layer, flows, name)
        return found or (self._inside_layer(measure.layer) if name not in actual else [])

    def sources_of(self, measure: Measure) -> tuple[str, ...]:
        return self._flows(measure)[0].candidate.sources

    def input_agrees(self, measure: Measure) -> bool:
        """Whether a layer's input agrees, but for zeros that one side has added as padding."""
        _, name = self._flows(measure)
        if measure.layer == "model" or not all(name in each for each in self.values):
            return False
        expected, actual = (each[name] for each in self.values)
        if expected.size != actual.size:
            expected, actual = expected[expected != 0], actual[actual != 0]
        return self._agree(name, expected, actual)

    def is_reordered(self, name: str) -> bool:
        return self._agree(name, *(np.sort(each[name], axis=None) for each in self.values))

    def unknown(self, measure: Measure) -> Finding:
        """Shows what each side ran, for a difference that nothing explains."""
        words = "unknown (in the forward stage, at {layer})"
        if self.input_agrees(measure):
            fix = "Its input agrees, so compare the code of the layer, and any mask that it gets."
            return Finding("unknown", words, fix, layer=measure.layer)
        place = measure.tensor if measure.layer == "model" else measure.layer
        ran = self.sides.infos.map(
            lambda info: ", ".join(info.operations.get(place, ())) or "nothing"
        )
        start = "The sides agree up to {sources}."
        if not set(self.sources_of(measure)).isdisjoint(self.not_compared):
            start = "It may begin earlier: {sources} could not be compared."
        fix = (
            start + " From there, each ran:\n"
            "    {reference}: {ran.reference:verbatim}\n    {candidate}: {ran.candidate:verbatim}"
        )
        sources = list(self.sources_of(measure)) or "the input"
        return Finding("unknown", words, fix, layer=measure.layer, sources=sources, ran=ran)

    def _flows(self, measure: Measure) -> tuple[Pair[Flow], str]:
        """What leads to a measure's layer or output, and the name of the tensor there."""
        models = self.sides.models
        if measure.layer == "model":
            flows = models.map(lambda model: model.output_named(measure.tensor).flow)
            return flows.map(_without_link) if self.may_give_logits else flows, measure.tensor
        layers = models.map(lambda model: model.layer(measure.layer))
        name = f"{measure.layer}/{measure.tensor.replace('output', 'input')}"
        return layers.map(lambda layer: layer.input if layer else Flow()), name

    def _agree(self, name: str, expected: np.ndarray, actual: np.ndarray) -> bool:
        return expected.size == actual.size and distance(expected, actual) <= self.tolerance(name)

    def _inside_layer(self, layer: str) -> list[Finding]:
        described = self.sides.reference.layer(layer)
        return [
            _setting_cause(layer, described.kind if described else "", name, values)
            for name, values in self.sides.differing_settings(layer).items()
            if name not in _NOT_IN_THE_FORWARD_PASS
        ]

    def _output_shape(self, name: str) -> list[Finding]:
        words = "the shape of a sample's {name} is {shapes}"
        fix = "Return the same from both models: move the step between them out of one's loss."
        shapes = self.sides.models.map(lambda model: model.output_named(name).shape)
        differ = self.values.reference[name].size != self.values.candidate[name].size
        return [Finding("output_shape", words, fix, name=name, shapes=shapes)] * differ

    def _between_layers(self, place: str, flows: Pair[Flow], name: str) -> list[Finding]:
        """The cause of a difference that arises on the way to `place`, outside any weights."""
        if flows.reference.sources != flows.candidate.sources:
            sources = flows.map(lambda flow: " + ".join(flow.sources) or "the input")
            words = "{place} is connected to {sources}"
            fix = "Connect the layers alike; look for a missing or an extra residual connection."
            return [Finding("connections", words, fix, place=place, sources=sources)]
        unseen = [layer for layer in flows.reference.sources if layer in self.not_compared]
        before = [cause for layer in unseen for cause in self._inside_layer(layer)]
        # A port may mask in ways that its layers' calls do not show, so that counts last.
        certain = [cause for cause in before if cause.kind != "mask"]
        comparable = len({each[name].size if name in each else None for each in self.values}) == 1
        if comparable and name in self.values.reference:
            found = self._reordered_or_scaled(place, name) or self._last_step(place, flows, name)
            if found:
                return [found]
        operations = flows.map(lambda flow: [each for each in flow.operations if each != LAST_STEP])
        if set(operations.reference) != set(operations.candidate):
            return [*certain, _operations_cause(place, operations)]
        return before

    def _reordered_or_scaled(self, place: str, name: str) -> Finding | None:
        expected, actual = (each[name].ravel() for each in self.values)
        if self.is_reordered(name):
            words = "{place} gets the same values in another order, from a flatten or a reshape"
            fix = (
                "Keras reshapes in H, W, C order: reshape so, then permute to C, H, W. If Keras "
                "moves axes too and the port mirrors it, try model.keep_order."
            )
            return Finding("order", words, fix, place=place)
        if (factor := scale_factor(actual, expected, self.tolerance(name))) is None:
            return None
        words = "the input of {place} is scaled by {factor:.6g} in {candidate}"
        return Finding("scale", words, "Scale it alike on both sides.", place=place, factor=factor)

    def _last_step(self, place: str, flows: Pair[Flow], name: str) -> Finding | None:
        """`output[:, -1]` has the forward direction's last state, and the backward one's first."""
        layers = [self.sides.reference.layer(each) for each in flows.reference.sources]
        directions = [layer.settings.get("backwards") for layer in layers if layer]
        takers = [
            n
            for n, flow in zip(self.sides.names, flows, strict=True)
            if LAST_STEP in flow.operations
        ]
        if directions != [False, True] or len(takers) != 1 or not layers[0]:
            return None
        units = layers[0].shapes["recurrent_kernel"][0]
        if self.values.reference[name].size % (2 * units):
            return None
        if not self._agree(name, *(each[name].reshape(-1, 2, units)[:, 0] for each in self.values)):
            return None
        words = (
            "{place} gets the last time step of a bidirectional layer in {side}, where the "
            "backward direction has seen one step only"
        )
        fix = "Keras takes each direction's final state: torch.cat([h_n[-2], h_n[-1]], dim=1)."
        return Finding("bidirectional_last_step", words, fix, place=place, side=takers[0])


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Makes one finding of those that differ only in their layer or place."""
    groups: dict[str, list[Finding]] = {}
    for each in findings:
        rest = {key: value for key, value in each.fields.items() if key not in ("layer", "place")}
        groups.setdefault(repr((each.kind, each.words, rest)), []).append(each)
    merged = []
    for first, *others in groups.values():
        keys = first.fields.keys() & {"layer", "place"} if others else set()
        lists = {key: list(dict.fromkeys(e.fields[key] for e in (first, *others))) for key in keys}
        merged.append(Finding(first.kind, first.words, first.fix, **first.fields | lists))
    return merged


def _setting_cause(layer: str, kind: str, name: str, values: Pair[object]) -> Finding:
    words = "the setting '{setting}' of {layer} is {values}"
    fix = _SETTING_FIXES.get(name, "Use the same {setting} on both sides.")
    cause = name.replace(" ", "_")
    if name == "masked":
        cause = "mask"
        values = values.map(lambda masked: "a mask" if masked else "no mask")
        words = "{layer} gets {values}"
        fix = _MASK_FIXES.get(kind, _MASK_FIXES[""])
    elif name == "batch_first":
        words = (
            "{layer} takes the samples for its time steps: its batch_first does not fit its input"
        )
        fix = "Give it batch_first=True for N, T, C. PyTorch's default is T, N, C."
    elif (name, kind) == ("padding", "conv_transpose"):
        words = "the padding that {layer} takes off each end of its output is {values}"
        fix = (
            "Keras's `same` takes any extra off the bottom and right, and output_padding puts it "
            "back there. Give the transposed convolution padding=0, and crop its output."
        )
    return Finding(cause, words, fix, setting=name, layer=layer, values=values)


def _without_link(flow: Flow) -> Flow:
    """A classifier may leave its last softmax or sigmoid to the loss."""
    linked = flow.ends_in("softmax", "log_softmax", "sigmoid")
    return replace(flow, operations=flow.operations[:-1]) if linked else flow


def _operations_cause(place: str, operations: Pair[list[str]]) -> Finding:
    common = set(operations.reference) & set(operations.candidate)
    only = operations.map(lambda every: [each for each in every if each not in common])
    differing = only.reference + only.candidate
    kind = "pooling" if any(map(is_pooling, differing)) else "activation"
    words = "the {what} before {place} is {operations}"
    fix = "Use the same {what} on both sides."
    if any(each.endswith(COUNTS_PADDING) for each in differing):
        kind = "pooling_padding"
        words = "average pooling before {place} counts the padding on one side only: {operations}"
        fix = "Pass count_include_pad=False."
    elif all(each.startswith(POOLING_PADDING) for each in differing):
        kind = "pooling_padding"
        only = only.map(lambda each: [op.removeprefix(f"{POOLING_PADDING} ") for op in each])
        words = "the padding of the pooling before {place} is {operations}"
        fix = (
            "Keras's `same` puts any extra at the bottom and right, as padding=0 with "
            "ceil_mode=True does. Otherwise pad with F.pad: for a maximum, with -inf."
        )
    elif set(differing) == {MASKED_MEAN, "mean"}:
        kind = "mask"
        words = "the mean before {place} lacks the mask on one side: {operations}"
        fix = "Sum the steps that are not masked, and divide by their number."
    shown = only.map(lambda each: ", ".join(each) or "absent")
    return Finding(kind, words, fix, what=kind, place=place, operations=shown)
