"""The forward and evaluation stages: each layer's output, and the output in evaluation mode."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit, log_softmax, softmax

from twinrun.shared.model.description import COUNTS_PADDING, STATISTICS, Flow, is_pooling
from twinrun.shared.parity.causes import dropout
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import (
    Measure,
    Stage,
    best_factor,
    distance,
    first_differing,
    magnitude,
)
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages.statistics import frozen_cause
from twinrun.shared.parity.trace import ForwardPass, TraceStep

Link = Callable[[np.ndarray], np.ndarray]
"""What is applied to a model's outputs before comparing them: a softmax, a sigmoid or nothing."""

_LINKS: list[Link] = [lambda x: softmax(x, axis=-1), lambda x: log_softmax(x, axis=-1), expit]
_NOT_IN_THE_FORWARD_PASS = (
    *("epsilon", "momentum", "variance", "padding_idx", "trained biases"),
    *("own dropout", "recurrent dropout"),
)
_SETTING_FIXES = {
    "padding": "Keras's `same` puts any extra at the bottom and right. Do so with F.pad or "
    "nn.ZeroPad2d, and give the convolution padding=0.",
    "masks zero": "Keras skips the padding tokens. Drop mask_zero, or mask them in PyTorch too.",
}


class Forward:
    """The two sides' forward passes over the batch of the reference's `step`."""

    def __init__(self, sides: Sides, step: TraceStep, passes: Pair[ForwardPass]) -> None:
        self._sides = sides
        self._step = step.number
        self._passes = passes
        self._expected, self._actual = passes.map(lambda each: each.values)
        # The config's loss for a regression takes no logits; a user's or a cross-entropy may.
        losses = {info.recipe.sources["loss"] for info in sides.infos}
        sigmoids = {model.output.ends_in("sigmoid") for model in sides.models}
        self._may_give_logits = step.classifies or (len(sigmoids) > 1 and "config" not in losses)
        self._links = self._closest_links("output")
        self.not_compared: list[str] = []
        self.output = self._model_output("forward", "output")
        self.layers = list(self._layers())
        self.measures = [*self.layers, self.output]

    def compare(self, evidence: Evidence, *, bad_batch: bool) -> bool:
        def diagnose() -> list[Finding]:
            return (
                [] if bad_batch else _causes_from_settings(self._sides) + self.causes(self.measures)
            )

        if self.not_compared:
            words = (
                "The outputs of {layers} have another form on each side, so they were compared "
                "only through the layers that follow."
            )
            evidence.note(Finding("not_compared", words, layers=self.not_compared))
        if functions := self._passes.candidate.overflows:
            evidence.doubts.append(overflow(functions, "on these batches"))
        return evidence.add(self.measures, diagnose, downstream=bad_batch)

    def compare_evaluation(self, evidence: Evidence, *, downstream: bool) -> None:
        if self.output.differs:  # Outputs that differ say nothing of how they are linked.
            self._links = self._closest_links("evaluation")
        measure = self._model_output("evaluation", "evaluation")
        causes = dropout.evaluation_causes(self._sides)
        evidence.add([measure], lambda: causes, downstream=downstream)

    def comparable(self, expected: np.ndarray, actual: np.ndarray) -> Pair[np.ndarray]:
        """Outputs of the two models, both as probabilities if one side gives those."""
        return Pair(self._links.reference(expected), self._links.candidate(actual))

    def causes(self, measures: list[Measure]) -> list[Finding]:
        """The causes of the first difference among `measures`. Later ones may follow from it."""
        first = first_differing(measures)
        assert first
        reference, candidate = self._sides.models.map(lambda model: model.layer(first.layer))
        if not (reference and candidate):
            flows = self._sides.models.map(lambda model: model.output)
            flows = flows.map(_without_link) if self._may_give_logits else flows
            return self._between_layers("the output", flows, "output")
        name = f"{first.layer}/{first.tensor.replace('output', 'input')}"
        if name in self._actual and self._input_agrees(name):
            causes = self._inside_layer(first.layer)
            padded_before = self._actual[name].size != self._expected[name].size
            return [c for c in causes if c.kind != "padding" or not padded_before] or causes
        found = self._between_layers(first.layer, Pair(reference.input, candidate.input), name)
        return found or (self._inside_layer(first.layer) if name not in self._actual else [])

    def _layers(self) -> Iterator[Measure]:
        # At masked positions a layer's output is never used, and each side leaves its own there.
        # A layer that is called several times may get its inputs in any order.
        layers = self._sides.reference.layers
        masks_padding = any(layer.settings.get("masks zero") for layer in layers)
        for layer in layers:
            names = [name for name in self._actual if name.startswith(f"{layer.name}/output")]
            compared = False
            for name in (name for name in names if name in self._expected):
                values = Pair(self._expected[name], self._actual[name])
                if values.reference.size != values.candidate.size:
                    continue  # As when one side crops, or picks a last time step, afterwards.
                measure = self._measure("forward", layer.name, name, values)
                harmless = measure.differs and not self.output.differs
                if harmless and (masks_padding or len(names) > 1 or self._is_reordered(name)):
                    continue
                compared = True
                yield measure
            if not compared and layer.kind != "weight":
                self.not_compared.append(layer.name)

    def _measure(self, stage: Stage, layer: str, name: str, values: Pair[np.ndarray]) -> Measure:
        expected, actual = values
        size = magnitude(expected)
        tensor = name.rpartition("/")[2].replace("evaluation", "output")
        apart = distance(expected, actual) if expected.size == actual.size else 1 + size
        return Measure(self._step, stage, layer, tensor, apart, self._tolerance(name), size)

    def _tolerance(self, name: str) -> float:
        noise = self._passes.reference.noise[name]
        return self._sides.rounding.tolerance(noise, magnitude(self._expected[name]))

    def _rows(self, name: str) -> Pair[np.ndarray]:
        return Pair(self._expected[name], self._actual[name]).map(lambda x: x.reshape(len(x), -1))

    def _model_output(self, stage: Stage, name: str) -> Measure:
        return self._measure(stage, "model", name, self.comparable(*self._rows(name)))

    def _closest_links(self, name: str) -> Pair[Link]:
        """One classifier may give probabilities and the other logits. The loss then decides."""
        expected, actual = self._rows(name)
        options: list[Pair[Link]] = [Pair(np.asarray, np.asarray)]
        if expected.size != actual.size or not self._may_give_logits:
            return options[0]
        for link in [expit] if expected.shape[1] == 1 else _LINKS:
            options += [Pair(np.asarray, link), Pair(link, np.asarray)]
        return min(options, key=lambda pair: distance(pair[0](expected), pair[1](actual)))

    def _agree(self, name: str, expected: np.ndarray, actual: np.ndarray) -> bool:
        return expected.size == actual.size and distance(expected, actual) <= self._tolerance(name)

    def _is_reordered(self, name: str) -> bool:
        expected, actual = (np.sort(each.values[name], axis=None) for each in self._passes)
        return self._agree(name, expected, actual)

    def _input_agrees(self, name: str) -> bool:
        """Whether a layer's input agrees, but for zeros that one side has added as padding."""
        expected, actual = self._expected[name], self._actual[name]
        if expected.size != actual.size:
            expected, actual = expected[expected != 0], actual[actual != 0]
        return self._agree(name, expected, actual)

    def _inside_layer(self, layer: str) -> list[Finding]:
        return [
            Finding(
                name.replace(" ", "_"),
                "the setting '{setting}' of {layer} is {values}",
                _SETTING_FIXES.get(name, "Give {layer} the same {setting} on both sides."),
                setting=name,
                layer=layer,
                values=values,
            )
            for name, values in self._sides.differing_settings(layer).items()
            if name not in _NOT_IN_THE_FORWARD_PASS
        ]

    def _between_layers(self, place: str, flows: Pair[Flow], name: str) -> list[Finding]:
        """The cause of a difference that arises on the way to `place`, outside any weights."""
        if flows.reference.sources != flows.candidate.sources:
            sources = flows.map(lambda flow: " + ".join(flow.sources) or "the input")
            words = "{place} is connected to {sources}"
            fix = "Connect the layers alike; look for a missing or an extra residual connection."
            return [Finding("connections", words, fix, place=place, sources=sources)]
        if name in self._actual and (found := self._reordered_or_scaled(place, name)):
            return [found]
        if set(flows.reference.operations) != set(flows.candidate.operations):
            return [_operations_cause(place, flows)]
        return []

    def _reordered_or_scaled(self, place: str, name: str) -> Finding | None:
        expected, actual = self._expected[name], self._actual[name]
        if expected.size != actual.size:
            return None
        if self._is_reordered(name):
            words = "{place} gets the same values in another order, from a flatten or a reshape"
            fix = (
                "Keras reshapes in H, W, C order: reshape so, then permute to C, H, W. If Keras "
                "moves axes too and the port mirrors it, name the module in model.keep_order."
            )
            return Finding("order", words, fix, place=place)
        if (factor := best_factor(actual.ravel(), expected.ravel(), self._tolerance(name))) is None:
            return None
        words = "the input of {place} is scaled by {factor:.6g} in {candidate}"
        return Finding("scale", words, "Scale it alike on both sides.", place=place, factor=factor)


def overflow(functions: list[str], when: str) -> Finding:
    words = "In float32, {functions} in {candidate} would give an infinity {when}."
    fix = "Use a stable form, such as softmax, log_softmax or softplus."
    return Finding("overflow", words, fix, functions=" and ".join(functions), when=when)


def epsilon_differences(sides: Sides) -> dict[tuple[str, ...], Finding]:
    """Normalization epsilons that differ, by the layers that share the difference."""
    alike: dict[tuple[str, Pair[float]], list[str]] = {}
    for layer in sides.reference.layers:
        if values := sides.differing_settings(layer.name).get("epsilon"):
            alike.setdefault((layer.kind.title().replace("_", ""), values), []).append(layer.name)
    return {
        tuple(layers): Finding(
            f"{kind.lower()}_epsilon",
            "{normalization} epsilon is {values} ({layers})",
            "Give {normalization} eps={values.reference:g}.",
            normalization=kind,
            values=values,
            layers=layers,
        )
        for (kind, values), layers in alike.items()
    }


def _causes_from_settings(sides: Sides) -> list[Finding]:
    """Differing settings that are sure to change a forward pass, wherever they stand."""
    causes = [*epsilon_differences(sides).values(), *dropout.masked_causes(sides)]
    reference, candidate = ({n for n in m.frozen if n.endswith(STATISTICS)} for m in sides.models)
    frozen = zip(sides.names, (reference - candidate, candidate - reference), strict=True)
    return causes + [frozen_cause(side) for side, only_there in frozen if only_there]


def _without_link(flow: Flow) -> Flow:
    """A classifier may leave its last softmax or sigmoid to the loss."""
    linked = flow.ends_in("softmax", "log_softmax", "sigmoid")
    return replace(flow, operations=flow.operations[:-1]) if linked else flow


def _operations_cause(place: str, flows: Pair[Flow]) -> Finding:
    common = set(flows.reference.operations) & set(flows.candidate.operations)
    only = flows.map(lambda flow: [each for each in flow.operations if each not in common])
    differing = only.reference + only.candidate
    kind = "pooling" if any(map(is_pooling, differing)) else "activation"
    words = "the {what} before {place} is {operations}"
    fix = "Use the same {what} on both sides."
    if any(each.endswith(COUNTS_PADDING) for each in differing):
        kind = "pooling_padding"
        words = "average pooling before {place} counts the padding on one side only: {operations}"
        fix = "Pass count_include_pad=False."
    operations = only.map(lambda each: ", ".join(each) or "absent")
    return Finding(kind, words, fix, what=kind, place=place, operations=operations)
