"""The forward and evaluation stages: each layer's output, and the output in evaluation mode."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit, log_softmax, softmax

from twinrun.shared.model.description import STATISTICS
from twinrun.shared.parity.causes import dropout
from twinrun.shared.parity.causes.forward import ForwardDiagnosis, grouped
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import (
    Measure,
    Stage,
    distance,
    first_differing,
    magnitude,
)
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages import loss
from twinrun.shared.parity.stages.statistics import call_count_causes, frozen_cause
from twinrun.shared.parity.trace import EVALUATION_LOSS, ForwardPass, TraceStep

Link = Callable[[np.ndarray], np.ndarray]
"""What is applied to a model's outputs before comparing them: a softmax, a sigmoid or nothing."""

_LINKS: list[Link] = [lambda x: softmax(x, axis=-1), lambda x: log_softmax(x, axis=-1), expit]
_LINK_OPERATIONS = ("softmax", "log_softmax", "sigmoid")


class Forward:
    """The two sides' forward passes over the batch of the reference's `step`."""

    def __init__(self, sides: Sides, step: TraceStep, passes: Pair[ForwardPass]) -> None:
        self._sides = sides
        self._step = step
        self._passes = passes
        self._expected, self._actual = passes.map(lambda each: each.values)
        self._links = {name: self._closest_links(name, name) for name in sides.outputs}
        self._masks_padding = any(x.settings.get("masks zero") for x in sides.reference.layers)
        self.not_compared: list[str] = []
        self.outputs = [self._model_output("forward", name, name) for name in sides.outputs]
        self.layers = passes.candidate.agreed_layers or list(self._layers())
        self.measures = [*self.layers, *self.outputs]
        self._diagnosis = ForwardDiagnosis(
            sides,
            Pair(self._expected, self._actual),
            self._tolerance,
            self.not_compared,
            may_give_logits=any(map(self._may_give_logits, sides.outputs)),
        )

    def compare(self, evidence: Evidence, *, bad_batch: bool) -> bool:
        if self.not_compared:
            words = (
                "The outputs of {layers} have another form on each side, so they were compared "
                "only through the layers that follow."
            )
            evidence.note(Finding("not_compared", words, layers=self.not_compared))
        if functions := self._passes.candidate.overflows:
            evidence.doubts.append(overflow(functions, "on these batches"))
        return evidence.add(
            self.measures, list if bad_batch else self._every_cause, downstream=bad_batch
        )

    def compare_evaluation(self, evidence: Evidence, *, downstream: bool) -> None:
        measures = []
        for output in self.outputs:
            name = output.tensor.replace("output", "evaluation")
            if output.differs:  # Outputs that differ say nothing of how they are linked.
                self._links[output.tensor] = self._closest_links(output.tensor, name)
            measures.append(self._model_output("evaluation", output.tensor, name))
        fewest = min(len(model.outputs) for model in self._sides.models)
        if len(self.outputs) < max(fewest, 1) and "loss" not in evidence.excused:
            # Keras's L2 penalty may be the other side's weight decay, which is in no loss.
            offset = self._passes.reference.total - self._passes.candidate.total
            losses = Pair(self._expected[EVALUATION_LOSS], self._actual[EVALUATION_LOSS] + offset)
            measures.append(self._measure("evaluation", "model", EVALUATION_LOSS, losses))
        causes = dropout.evaluation_causes(self._sides)
        evidence.add(measures, lambda: causes, downstream=downstream)

    def comparable(self, output: str, expected: np.ndarray, actual: np.ndarray) -> Pair[np.ndarray]:
        """An output of the two models, both as probabilities if one side gives those."""
        return self._linked(output, self._links[output], Pair(expected, actual))

    def causes(self, measures: list[Measure]) -> list[Finding]:
        """The causes of the first difference among `measures`. Later ones may follow from it."""
        first = first_differing(measures)
        assert first
        return self._diagnosis.at(first)

    def _every_cause(self) -> list[Finding]:
        """The first difference's causes, and those of each that remains once it is undone."""
        declared = _causes_from_settings(self._sides)
        declared += call_count_causes(self._sides, Pair(self._expected, self._actual))
        first = first_differing(self.measures)
        assert first
        found = self._diagnosis.at(first) or [self._diagnosis.unknown(first)] * (not declared)
        if values := self._passes.candidate.from_reference:
            passes = Pair(self._passes.reference, replace(self._passes.candidate, values=values))
            later = Forward(self._sides, self._step, passes)
            found += later._own_causes(first, may_be_unknown=not (declared or self._masks_padding))
        return declared + grouped(found)

    def _own_causes(self, first: Measure, *, may_be_unknown: bool) -> Iterator[Finding]:
        """For passes in which the candidate's layers go on from the reference's outputs."""
        diagnosis = self._diagnosis
        for measure in (each for each in self.measures if each.differs and each.name != first.name):
            followed = set(diagnosis.sources_of(measure)).isdisjoint(self.not_compared)
            layer = self._sides.reference.layer(measure.layer)
            if (followed or diagnosis.input_agrees(measure)) and not (layer and layer.shared):
                yield from diagnosis.at(measure) or [diagnosis.unknown(measure)] * may_be_unknown

    def _layers(self) -> Iterator[Measure]:
        # At masked positions a layer's output is never used, and each side leaves its own there.
        # A layer that is called several times may get its inputs in any order.
        ends = self.outputs or [loss.measure(self._sides, self._step, self._passes)]
        for layer in self._sides.reference.layers:
            names = [name for name in self._actual if name.startswith(f"{layer.name}/output")]
            compared = False
            for name in (name for name in names if name in self._expected):
                values = Pair(self._expected[name], self._actual[name])
                if values.reference.size != values.candidate.size:
                    continue  # As when one side crops, or picks a last time step, afterwards.
                measure = self._measure("forward", layer.name, name, values)
                if measure.differs and not first_differing(ends):
                    reordered = distance(*values.map(np.sort)) <= measure.tolerance
                    if self._masks_padding or len(names) > 1 or reordered:
                        continue
                compared = True
                yield measure
            if not compared and layer.kind != "weight":
                self.not_compared.append(layer.name)

    def _measure(self, stage: Stage, layer: str, name: str, values: Pair[np.ndarray]) -> Measure:
        expected, actual = values
        size = magnitude(expected)
        tensor = (
            name.rpartition("/")[2].replace(EVALUATION_LOSS, "loss").replace("evaluation", "output")
        )
        apart = distance(expected, actual) if expected.size == actual.size else 1 + size
        return Measure(self._step.number, stage, layer, tensor, apart, self._tolerance(name), size)

    def _tolerance(self, name: str) -> float:
        noise = self._passes.reference.noise[name]
        return self._sides.rounding.tolerance(noise, magnitude(self._expected[name]))

    def _model_output(self, stage: Stage, output: str, name: str) -> Measure:
        values = self.comparable(output, self._expected[name], self._actual[name])
        return self._measure(stage, "model", name, values)

    def _may_give_logits(self, output: str) -> bool:
        """The config's loss for a regression takes no logits; a user's or a cross-entropy may."""
        flows = self._sides.models.map(lambda model: model.output_named(output).flow)
        recipes = [info.recipe for info in self._sides.infos]
        regression = any(
            r.sources["loss"] == "config" and "entropy" not in r.titles["loss"] for r in recipes
        )
        endings = {flow.operations[-1] if flow.ends_in(*_LINK_OPERATIONS) else "" for flow in flows}
        return self._step.classifies or (len(endings) > 1 and not regression)

    def _linked(self, output: str, links: Pair[Link], values: Pair[np.ndarray]) -> Pair[np.ndarray]:
        classes = (1, *self._sides.reference.output_named(output).shape)[-1]
        if values.candidate.size % classes:
            return values
        linked = (
            link(x.reshape(-1, classes)).reshape(x.shape)
            for link, x in zip(links, values, strict=True)
        )
        return Pair(*linked)

    def _closest_links(self, output: str, name: str) -> Pair[Link]:
        """One classifier may give probabilities and the other logits. The loss then decides."""
        values = Pair(self._expected[name], self._actual[name])
        options: list[Pair[Link]] = [Pair(np.asarray, np.asarray)]
        if values.reference.size != values.candidate.size or not self._may_give_logits(output):
            return options[0]
        single = self._sides.reference.output_named(output).shape[-1:] in ((), (1,))
        for link in [expit] if single else _LINKS:
            options += [Pair(np.asarray, link), Pair(link, np.asarray)]
        return min(options, key=lambda links: distance(*self._linked(output, links, values)))


def overflow(functions: list[str], when: str) -> Finding:
    words = "In float32, {functions} in {candidate} would give an infinity {when}."
    fix = "Use a stable form, such as softmax, log_softmax or softplus."
    return Finding("overflow", words, fix, functions=" and ".join(functions), when=when)


def epsilon_differences(sides: Sides) -> dict[tuple[str, ...], Finding]:
    """Normalization epsilons that differ, by the layers that share the difference."""
    alike: dict[tuple[str, Pair[float]], list[str]] = {}
    for layer in sides.reference.layers:
        if values := sides.differing_settings(layer.name).get("epsilon"):
            kind = layer.settings.get("normalization") or layer.kind.title().replace("_", "")
            alike.setdefault((kind, values), []).append(layer.name)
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
