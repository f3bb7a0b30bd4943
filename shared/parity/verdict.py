"""From every worker's evidence to one verdict."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from twinrun.shared.model.pairing import ambiguity_note
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Accepted, Cause, Finding, Wording
from twinrun.shared.parity.measures import STAGES, Measure, Stage, worst_by
from twinrun.shared.parity.sides import Sides

_UNKNOWN_FIXES: dict[Stage, str] = {
    "forward": "Compare the code of that layer, and of what lies between it and the one before.",
    "loss": "The models' outputs agree, so compare the code of the losses.",
    "gradient": "The forward pass agrees, so look at the backward pass from that layer on.",
    "update": "The optimizers were given the same gradients, so compare their code.",
    "evaluation": "Training mode agrees on its batches. Look at what the models do with the "
    "training flag, and at what only these other samples may reach, such as a clamp.",
}


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The first tensor that differs, and the causes of all the stages that differ."""

    framework: str
    step: int
    stage: Stage
    layer: str
    own_names: dict[str, str]
    tensor: str
    difference: float
    tolerance: float
    amount: str
    cause: str
    fix: str
    causes: list[Cause]
    pairing: str | None

    def explanation(self) -> Iterator[str]:
        """A summary's lines on each cause and its fix, and on any doubtful pairing."""
        for cause in self.causes:
            yield f"  cause: {cause.words}" + (f"\n  fix:   {cause.fix}" if cause.fix else "")
        if self.pairing:
            yield self.pairing


@dataclass(frozen=True)
class PairedLayer:
    """A layer's neutral name, and its name and settings on each side."""

    name: str
    title: str
    own_names: list[str]
    settings: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The outcome of a check for one candidate. docs/run-folders.md explains the fields."""

    verdict: Literal["pass", "fail", "inconclusive"]
    divergence: Divergence | None
    reason: str | None
    accepted: list[Accepted]
    warnings: list[str]
    notes: list[str]
    worst_ratio: float
    measures: list[Measure]
    layers: list[PairedLayer]


def judge(sides: Sides, workers: list[Evidence]) -> Verdict:
    wording = Wording(sides)
    measures = _worst(workers)
    differing = [measure for measure in measures if measure.differs]
    failing = [measure for measure in differing if measure.stage not in workers[0].excused]
    doubts = workers[0].doubts.copy()
    warnings = workers[0].warnings.copy()
    if differing:
        doubts.append(_excuse(differing[0].stage, workers, wording))
    else:
        doubts += _doubts(measures, workers)
        warnings += _unseen(sides, measures)
    return Verdict(
        verdict="fail" if failing else "inconclusive" if doubts else "pass",
        divergence=_divergence(sides, failing, workers) if failing else None,
        reason=" ".join(wording.texts(doubts)) if doubts and not failing else None,
        accepted=wording.accepted(each for worker in workers for each in worker.accepted),
        warnings=wording.texts(warnings),
        notes=wording.texts(_notes(sides, workers[0], measures)),
        worst_ratio=max(measure.ratio for measure in measures),
        measures=measures,
        layers=[
            PairedLayer(
                a.name, sides.title(a.name), [a.own_name, b.own_name], [a.settings, b.settings]
            )
            for a, b in sides.layers
        ],
    )


def _worst(workers: list[Evidence]) -> list[Measure]:
    """Each tensor's worst over the workers, in the order in which training meets them."""
    every = (measure for worker in workers for measure in worker.measures)
    worst = worst_by(every, lambda measure: (measure.step, measure.stage, measure.name))
    return sorted(worst, key=lambda measure: (measure.step, STAGES.index(measure.stage)))


def _causes_in(stage: Stage, workers: list[Evidence]) -> list[Finding]:
    return [cause for worker in workers for cause in worker.causes.get(stage, [])]


def _excuse(stage: Stage, workers: list[Evidence], wording: Wording) -> Finding:
    known = "; ".join(dict.fromkeys(wording.cause(c).words for c in _causes_in(stage, workers)))
    words = (
        "The sides differ in the {stage} stage{causes:verbatim}, but a stand-in of twinrun's took "
        "part in it."
    )
    return Finding("excused", words, stage=stage, causes=known and f" ({known})")


def _divergence(sides: Sides, failing: list[Measure], workers: list[Evidence]) -> Divergence:
    first = failing[0]
    causes = list(dict.fromkeys(map(Wording(sides).cause, _causes(failing, workers))))
    models = dict(zip(sides.names, sides.models, strict=True))
    layers = {side: layer for side, model in models.items() if (layer := model.layer(first.layer))}
    unexplained = any(cause.kind in ("unknown", "connections", "activation") for cause in causes)
    unexplained |= any(x.interchangeable for x in sides.reference.layers if x.name == first.layer)
    amount = f"{first.difference:.2g}, against a tolerance of {first.tolerance:.2g}"
    if first.stage == "settings":
        amount = "nothing that these steps measure, but the settings differ"
    return Divergence(
        framework=sides.names.candidate,
        step=first.step,
        stage=first.stage,
        layer=first.layer,
        own_names={side: layer.own_name for side, layer in layers.items()},
        tensor=first.tensor,
        difference=first.difference,
        tolerance=first.tolerance,
        amount=amount,
        cause="; ".join(dict.fromkeys(cause.words for cause in causes)),
        fix=" ".join(dict.fromkeys(cause.fix for cause in causes if cause.fix)),
        causes=causes,
        pairing=ambiguity_note(models) if unexplained and first.stage == "forward" else None,
    )


def _causes(failing: list[Measure], workers: list[Evidence]) -> Iterator[Finding]:
    if not (first := failing[0]).finite:
        words = "NaN or infinity in the {at.stage} stage of {at.layer}"
        fix = "Lower the rate, or look for a division by zero."
        yield Finding("not_finite", words, fix, at=first)
        return
    begun = {stage for worker in workers for stage in worker.causes} - workers[0].excused
    for stage in sorted(begun, key=STAGES.index) or [first.stage]:
        layer = next((each for each in failing if each.stage == stage), first).layer
        words = "unknown (in the {stage} stage, at {layer})"
        unknown = Finding("unknown", words, _UNKNOWN_FIXES.get(stage, ""), stage=stage, layer=layer)
        yield from _causes_in(stage, workers) or [unknown]


def _doubts(measures: list[Measure], workers: list[Evidence]) -> Iterator[Finding]:
    """Reasons why agreement proves nothing."""
    outputs = [each for each in measures if each.stage in ("forward", "evaluation") and each.size]
    if random := next(filter(Measure.is_loose, outputs), None):
        words = "The reference does not repeat its own {at.stage} pass at {at.layer}."
        fix = (
            "Take out random layers whose draws cannot be shared, such as augmentation, and "
            "dropout that stays on in evaluation."
        )
        yield Finding("random", words, fix, at=random)
        return
    largest = max((each.size for each in measures if each.stage == "gradient"), default=0.0)
    moved = any(each.stage == "update" and each.size and not each.is_loose() for each in measures)
    if not (largest and moved):
        words = "Nothing was learned: the gradients or the updates are zero."
        yield Finding("nothing_learned", words, "Check the rate and data.")
        return
    for name, steps in _gradients(measures).items():
        if all(each.at_kink or each.is_loose(largest) for each in steps):
            words = (
                "The gradient of {name} was too sensitive to rounding to be compared at any step."
            )
            yield Finding("sensitive", words, "Try more steps or a smaller batch.", name=name)
            break
    if any(worker.workers_disagree for worker in workers):
        words = "The tested side's workers hold slightly different weights after an update."
        yield Finding("workers_disagree", words)


def _unseen(sides: Sides, measures: list[Measure]) -> Iterator[Finding]:
    """Warnings of what agreement in these steps says little about."""
    gradients = _gradients(measures).items()
    if idle := [name for name, steps in gradients if not any(each.size for each in steps)]:
        words = "{tensors} had no gradient at any step, so little was checked there."
        yield Finding("no_gradient", words, tensors=idle)
    waived = {f"batchnorm_{name}": name for name in ("epsilon", "momentum", "variance")}
    waived |= {"layernorm_epsilon": "epsilon"}
    ignored = {"padding", "backwards", "own dropout", "recurrent dropout", "masked", "batch_first"}
    ignored |= {waived[kind] for kind in sides.accepted if kind in waived}
    words = (
        "The setting '{setting}' of {layer} is {values}, which made no measurable difference in "
        "these steps."
    )
    for layer in sides.reference.layers:
        unused = ("momentum", "variance") if "moving_mean" in layer.frozen else ()
        for name, values in sides.differing_settings(layer.name).items():
            if name not in ignored and name not in unused:
                yield Finding("setting", words, setting=name, layer=layer.name, values=values)


def _notes(sides: Sides, evidence: Evidence, measures: list[Measure]) -> Iterator[Finding]:
    for info in sides.infos:
        yield from (
            Finding("model", "{text}", text=n) for n in info.description.notes + info.run_notes
        )
    yield from evidence.notes.values()
    if steps := sorted({each.step for each in measures if each.at_kink}):
        words = (
            "At step {steps}, rounding put a value on either side of a kink, such as a ReLU's. "
            "The gradients' tolerance there is the measured jump."
        )
        yield Finding("kink", words, steps=steps)
    if not any(each.stage == "state" for each in measures):
        words = "There was no optimizer state to compare; the updates stand for it."
        yield Finding("no_state", words)


def _gradients(measures: list[Measure]) -> dict[str, list[Measure]]:
    by_tensor = defaultdict(list)
    for measure in (each for each in measures if each.stage == "gradient"):
        by_tensor[measure.name].append(measure)
    return by_tensor
