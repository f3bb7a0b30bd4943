"""The forward pass: the batch, each layer's output, and the output in evaluation mode."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from twinrun.shared.model.description import STATISTICS, Flow, Tensors
from twinrun.shared.parity import dropout
from twinrun.shared.parity.losses import sigmoid, softmax
from twinrun.shared.parity.measures import Cause, Measure, Stage, best_factor, distance, magnitude
from twinrun.shared.parity.observer import Observation
from twinrun.shared.parity.sides import ReferenceStep, Sides
from twinrun.shared.parity.statistics import frozen_cause
from twinrun.shared.train.plan import Batch

Link = Callable[[np.ndarray], np.ndarray]

_EPSILON_KINDS = {"batch_norm": "BatchNorm", "layer_norm": "LayerNorm", "group_norm": "GroupNorm"}
_NOT_IN_THE_FORWARD_PASS = (
    *("epsilon", "momentum", "variance", "padding_idx", "trained biases"),
    *("own dropout", "recurrent dropout"),
)
_SETTING_FIXES = {
    "padding": "Keras's `same` puts any extra at the bottom and right. Do so with F.pad or "
    "nn.ZeroPad2d, and give the convolution padding=0.",
    "masks zero": "Keras skips the padding tokens. Drop mask_zero, or mask them in PyTorch too.",
}


def _unchanged(values: np.ndarray) -> np.ndarray:
    return values


class Forward:
    def __init__(
        self, sides: Sides, step: ReferenceStep, seen: Observation, classify: bool
    ) -> None:
        self._sides, self._step, self._seen = sides, step, seen
        # The config's loss for a regression takes no logits; a user's or a cross-entropy may.
        losses = {info.recipe.sources["loss"] for _, info in sides.each()}
        squashed = {model.output.ends_in("sigmoid") for model in (sides.theirs, sides.ours)}
        self._classify = classify or (len(squashed) > 1 and "config" not in losses)
        self._links = self._closest_links("output", seen.output)
        self.not_compared: list[str] = []
        self.output = self._ends("forward", "output", seen.output)
        self.layers = list(self._layers())

    def batch(self, batch: Batch) -> Iterator[Measure]:
        for name, ours in (("inputs", batch.inputs), ("targets", batch.targets)):
            theirs = self._step.values[name]
            apart = distance(theirs, ours) if theirs.shape == ours.shape else 1 + magnitude(theirs)
            yield Measure(self._step.number, "batch", "batch", name, apart, 0.0, magnitude(theirs))

    def evaluation(self, outputs: np.ndarray) -> Measure:
        if self.output.differs:  # Outputs that differ say nothing of how they are linked.
            self._links = self._closest_links("evaluation", outputs)
        return self._ends("evaluation", "evaluation", outputs)

    def comparable(self, theirs: np.ndarray, ours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The two models' outputs, both as probabilities if one side gives those."""
        return self._links[0](theirs), self._links[1](ours)

    def causes(self, first: Measure | None = None) -> list[Cause]:
        """Of the first difference. Later ones may be its consequences."""
        first = first or next(each for each in [*self.layers, self.output] if each.differs)
        theirs, ours = self._sides.theirs.layer(first.layer), self._sides.ours.layer(first.layer)
        if not (theirs and ours):
            flows = self._sides.theirs.output, self._sides.ours.output
            flows = (
                (_before_the_link(flows[0]), _before_the_link(flows[1]))
                if self._classify
                else flows
            )
            return self._on_the_way("the output", *flows, "output", {"output": self._seen.output})
        name = f"{first.layer}/{first.tensor.replace('output', 'input')}"
        if name in self._seen.values and self._input_agrees(name):
            causes = self._in_layer(first.layer)
            padded_before = self._seen.values[name].size != self._step.values[name].size
            return [c for c in causes if c.kind != "padding" or not padded_before] or causes
        found = self._on_the_way(first.layer, theirs.input, ours.input, name, self._seen.values)
        return found or (self._in_layer(first.layer) if name not in self._seen.values else [])

    def _layers(self) -> Iterator[Measure]:
        # At masked positions a layer's output is never used, and each side leaves its own there.
        # A layer that is called several times may get its inputs in any order.
        masks_padding = any(x.settings.get("masks zero") for x in self._sides.theirs.layers)
        for layer in self._sides.theirs.layers:
            names = [name for name in self._seen.values if name.startswith(f"{layer.name}/output")]
            compared = False
            for name in (name for name in names if name in self._step.values):
                theirs, ours = self._step.values[name], self._seen.values[name]
                if theirs.size != ours.size:
                    continue  # As when one side crops, or keeps a whole sequence, a step later.
                measure = self._measure("forward", layer.name, name, theirs, ours)
                harmless = measure.differs and not self.output.differs
                if harmless and (masks_padding or len(names) > 1 or self._reordered(name, ours)):
                    continue
                compared = True
                yield measure
            if not compared and layer.kind != "weight":
                self.not_compared.append(layer.name)

    def _measure(
        self, stage: Stage, layer: str, name: str, theirs: np.ndarray, ours: np.ndarray
    ) -> Measure:
        size, tensor = magnitude(theirs), name.rpartition("/")[2].replace("evaluation", "output")
        apart = distance(theirs, ours) if theirs.size == ours.size else 1 + size
        return Measure(self._step.number, stage, layer, tensor, apart, self._tolerance(name), size)

    def _tolerance(self, name: str) -> float:
        noise = self._step.facts["noise"][name]
        return self._sides.rounding.tolerance(noise, magnitude(self._step.values[name]))

    def _ends(self, stage: Stage, name: str, ours: np.ndarray) -> Measure:
        theirs = self._step.values[name].reshape(len(self._step.values[name]), -1)
        return self._measure(stage, "model", name, *self.comparable(theirs, ours))

    def _closest_links(self, name: str, ours: np.ndarray) -> tuple[Link, Link]:
        """One classifier may give probabilities and the other logits. The loss then decides."""
        theirs = self._step.values[name].reshape(len(self._step.values[name]), -1)
        options: list[tuple[Link, Link]] = [(_unchanged, _unchanged)]
        if theirs.size != ours.size or not self._classify:
            return options[0]
        links: list[Link] = [sigmoid] if theirs.shape[1] == 1 else [softmax, _log_softmax, sigmoid]
        options += [pair for link in links for pair in ((_unchanged, link), (link, _unchanged))]
        ours = ours.reshape(theirs.shape)
        return min(options, key=lambda pair: distance(pair[0](theirs), pair[1](ours)))

    def _reordered(self, name: str, ours: np.ndarray) -> bool:
        theirs = np.sort(self._step.values[name], axis=None)
        tolerance = self._tolerance(name)
        return theirs.size == ours.size and distance(theirs, np.sort(ours, axis=None)) <= tolerance

    def _input_agrees(self, name: str) -> bool:
        """But for zeros that one side has added as padding."""
        theirs, ours, tolerance = (
            self._step.values[name],
            self._seen.values[name],
            self._tolerance(name),
        )
        if theirs.size != ours.size:
            theirs, ours = theirs[theirs != 0], ours[ours != 0]
        return theirs.size == ours.size and distance(theirs, ours) <= tolerance

    def _in_layer(self, layer: str) -> list[Cause]:
        return [
            Cause(
                name.replace(" ", "_"),
                f"the setting '{name}' of {layer} is {self._sides.both(*values)}",
                _SETTING_FIXES.get(name, f"Give {layer} the same {name} on both sides."),
            )
            for name, values in self._sides.differing_settings(layer).items()
            if name not in _NOT_IN_THE_FORWARD_PASS
        ]

    def _on_the_way(
        self, place: str, theirs: Flow, ours: Flow, name: str, values: Tensors
    ) -> list[Cause]:
        """Of a difference that arises between the layers with weights."""
        both = self._sides.both
        if theirs.sources != ours.sources:
            feeds = (" + ".join(flow.sources) or "the input" for flow in (theirs, ours))
            fix = "Connect the layers alike; look for a missing or an extra residual connection."
            return [Cause("connections", f"{place} is connected to {both(*feeds)}", fix)]
        if name in values and (found := self._moved_or_scaled(place, name, values[name])):
            return [found]
        if set(theirs.operations) != set(ours.operations):
            return [_operations(self._sides, place, theirs.operations, ours.operations)]
        return []

    def _moved_or_scaled(self, place: str, name: str, ours: np.ndarray) -> Cause | None:
        theirs = self._step.values[name]
        if theirs.size != ours.size:
            return None
        if self._reordered(name, ours):
            words = f"{place} gets the same values in another order, from a flatten or a reshape"
            fix = (
                "Keras reshapes in H, W, C order: reshape so, then permute to C, H, W. If Keras "
                "moves axes too and the port mirrors it, name the module in model.keep_order."
            )
            return Cause("order", words, fix)
        if (factor := best_factor(ours.ravel(), theirs.ravel(), self._tolerance(name))) is None:
            return None
        words = f"the input of {place} is scaled by {factor:.6g} in {self._sides.our_name}"
        return Cause("scale", words, "Scale it alike on both sides.")


def _before_the_link(flow: Flow) -> Flow:
    """A classifier may leave its last softmax or sigmoid to the loss."""
    linked = flow.ends_in("softmax", "log_softmax", "sigmoid")
    return replace(flow, operations=flow.operations[:-1]) if linked else flow


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _operations(sides: Sides, place: str, theirs: tuple[str, ...], ours: tuple[str, ...]) -> Cause:
    only = [[each for each in a if each not in b] for a, b in ((theirs, ours), (ours, theirs))]
    text = sides.both(*(", ".join(side) or "absent" for side in only))
    if "counting the padding" in text:
        words = f"average pooling before {place} counts the padding on one side only: {text}"
        return Cause("pooling_padding", words, "Pass count_include_pad=False.")
    pools = any("pooling" in each or each in ("mean", "max") for side in only for each in side)
    kind = "pooling" if pools else "activation"
    return Cause(
        kind, f"the {kind} before {place} is {text}", f"Use the same {kind} on both sides."
    )


def declared_causes(sides: Sides) -> list[Cause]:
    """Settings that are sure to change a forward pass, wherever they stand."""
    causes = [*epsilon_differences(sides).values(), *dropout.masked_causes(sides)]
    theirs, ours = (
        {name for name in model.frozen if name.endswith(STATISTICS)}
        for model in (sides.theirs, sides.ours)
    )
    frozen = ((sides.their_name, theirs - ours), (sides.our_name, ours - theirs))
    return causes + [frozen_cause(side) for side, only_there in frozen if only_there]


def epsilon_differences(sides: Sides) -> dict[tuple[str, ...], Cause]:
    """By the layers that share the difference."""
    alike: dict[tuple[str, float, float], list[str]] = {}
    for layer in sides.theirs.layers:
        if values := sides.differing_settings(layer.name).get("epsilon"):
            alike.setdefault((_EPSILON_KINDS[layer.kind], *values), []).append(layer.name)
    return {
        tuple(layers): Cause(
            f"{kind.lower()}_epsilon",
            f"{kind} epsilon is {sides.both(theirs, ours)} ({', '.join(layers)})",
            f"Give {kind} eps={theirs:g}.",
        )
        for (kind, theirs, ours), layers in alike.items()
    }
