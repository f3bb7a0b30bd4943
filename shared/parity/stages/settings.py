"""The settings stage: declared differences that a few steps may be too few to show."""

from collections.abc import Iterator

from twinrun.shared.model.description import CAP, Flow
from twinrun.shared.model.pairing import sharing_difference
from twinrun.shared.parity.causes import dropout
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure
from twinrun.shared.parity.sides import Pair, Sides


def compare(
    sides: Sides, evidence: Evidence, of_optimizer: list[tuple[str, Finding]], step: int
) -> None:
    """Fails on each difference that is sure to matter in a long run. Each comes with its layer."""
    found = [*_relu_caps(sides), *dropout.latent_causes(sides)]
    if precision := precision_cause(sides):
        found.append(("model", precision))
    found = [(at, cause) for at, cause in found + of_optimizer if evidence.take_accepted([cause])]
    measures = (Measure(step, "settings", layer, cause.kind, 1, 0, 1) for layer, cause in found)
    evidence.add(measures, lambda: [cause for _, cause in found])


def compare_sharing(sides: Sides, evidence: Evidence) -> None:
    if cause := sharing_cause(sides):
        evidence.add([Measure(1, "settings", "model", cause.kind, 1, 0, 1)], [cause].copy)


def sharing_cause(sides: Sides) -> Finding | None:
    if not (found := sharing_difference(dict(zip(sides.names, sides.models, strict=True)))):
        return None
    words = "the weights of {layers:verbatim} are tied or shared in {side} only"
    fix = "Use one tensor in both places on both sides, as in head.weight = embedding.weight."
    return Finding("tied_weights", words, fix, layers=found.layers, side=found.side)


def precision_cause(sides: Sides) -> Finding | None:
    on_both = "mixed bfloat16" if sides.config.precision == "bfloat16" else None
    values = sides.infos.map(
        lambda info: " with ".join(each for each in info.low_precision if each != on_both) or "full"
    )
    fix = "twinrun widens it to compare. Use the same precision on both sides."
    if values.reference != values.candidate:
        return Finding("precision", "the precision is {values}", fix, values=values)
    # Both frameworks keep a normalization's statistics in float32 by themselves.
    for layer in (each for each in sides.reference.layers if "kernel" in " ".join(each.shapes)):
        used = [values.reference if layer.name in i.half_layers else "full" for i in sides.infos]
        if len(set(used)) > 1:
            words = "the precision of {layer} is {values}"
            return Finding("precision", words, fix, layer=layer.name, values=Pair(*used))
    return None


def warn_of_tf32(sides: Sides, evidence: Evidence) -> None:
    tf32 = sides.infos.map(lambda info: info.tf32)
    if uses := [use for use, on in tf32.candidate.items() if on != tf32.reference[use]]:
        states = tf32.map(lambda each: "on" if each[uses[0]] else "off")
        words = "On a GPU, TF32 for {uses} would be {states}."
        evidence.warnings.append(Finding("tf32", words, uses=" and ".join(uses), states=states))


def _relu_caps(sides: Sides) -> Iterator[tuple[str, Finding]]:
    def as_relu(operation: str) -> str:
        return operation.replace(CAP, "relu")  # A ReLU and its cap may be written apart.

    def relu(flow: Flow) -> str:
        found = (each for each in flow.operations if each.startswith(("relu", CAP)))
        return max(found, key=as_relu, default="")

    flows = {a.name: Pair(a.input, b.input) for a, b in sides.layers}
    for name in sides.outputs:
        place = name.replace("output", "model")
        flows[place] = Pair(*(model.output_named(name).flow for model in sides.models))
    for place, pair in flows.items():
        relus = pair.map(relu)
        if all(relus) and as_relu(relus.reference) != as_relu(relus.candidate):
            words = "the activation before {place} is {relus}"
            fix = "Use the same cap on both sides, or none."
            yield place, Finding("activation", words, fix, place=place, relus=relus)
