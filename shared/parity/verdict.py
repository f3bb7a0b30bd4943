"""From every worker's evidence to one verdict."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from twinrun.shared.model.pairing import ambiguity_note
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.measures import STAGES, Cause, Measure, Stage
from twinrun.shared.parity.sides import Sides

_UNKNOWN_FIXES: dict[Stage, str] = {
    "forward": "Compare the code of that layer, and of what lies between it and the one before.",
    "loss": "The models' outputs agree, so compare the code of the losses.",
    "gradient": "The forward pass agrees, so look at the backward pass from that layer on.",
    "update": "The optimizers were given the same gradients, so compare their code.",
    "evaluation": "Training mode agrees, so look at what the models do with the training flag.",
}


def judge(sides: Sides, workers: list[Evidence]) -> dict[str, Any]:
    measures, first, named = _worst(workers), workers[0], sides.in_users_names
    every = [measure for measure in measures if measure.differs]
    differing = [measure for measure in every if measure.stage not in first.excused]
    doubts = [] if differing else [*first.doubts, *_excuse(every, workers)]
    doubts += [] if every else _doubts(measures, workers)
    accepted = dict.fromkeys(cause for worker in workers for cause in worker.accepted)
    return {
        "verdict": "fail" if differing else "inconclusive" if doubts else "pass",
        "divergence": _divergence(sides, differing, workers) if differing else None,
        "reason": named(" ".join(dict.fromkeys(doubts))) or None,
        "accepted": [{"name": cause.kind, "difference": named(cause.words)} for cause in accepted],
        "warnings": first.warnings + ([] if every else list(map(named, _unseen(sides, measures)))),
        "notes": list(
            map(named, [*sides.theirs.notes, *sides.ours.notes, *_notes(first, measures)])
        ),
        "worst_ratio": max(measure.ratio for measure in measures),
        "measures": [dataclasses.asdict(each) | {"ratio": each.ratio} for each in measures],
        "layers": [
            {"name": layer.name, "title": sides.title(layer.name)}
            | {"own_names": [layer.own_name, partner.own_name]}
            | {"settings": [layer.settings, partner.settings]}
            for layer in sides.theirs.layers
            if (partner := sides.ours.layer(layer.name))
        ],
    }


def _excuse(excused: list[Measure], workers: list[Evidence]) -> Iterator[str]:
    if excused:
        stage = excused[0].stage
        causes = (cause.words for worker in workers for cause in worker.causes.get(stage, []))
        known = "; ".join(dict.fromkeys(causes))
        yield (
            f"The sides differ in the {stage} stage{known and f' ({known})'}, but a stand-in of "
            "twinrun's took part in it."
        )


def _worst(workers: list[Evidence]) -> list[Measure]:
    """Each tensor's worst over the workers, in the order in which training meets them."""
    worst: dict[tuple[int, Stage, str, str], Measure] = {}
    for each in (measure for worker in workers for measure in worker.measures):
        key = each.step, each.stage, each.layer, each.tensor
        worst[key] = max(worst.get(key, each), each, key=lambda measure: measure.ratio)
    return sorted(worst.values(), key=lambda measure: (measure.step, STAGES.index(measure.stage)))


def _divergence(sides: Sides, differing: list[Measure], workers: list[Evidence]) -> dict[str, Any]:
    first = differing[0]
    causes = [
        dataclasses.replace(c, words=sides.in_users_names(c.words), fix=sides.in_users_names(c.fix))
        for c in dict.fromkeys(_causes(differing, workers))
    ]
    unexplained = any(cause.kind in ("unknown", "connections", "activation") for cause in causes)
    unexplained |= any(x.interchangeable for x in sides.theirs.layers if x.name == first.layer)
    models = {sides.their_name: sides.theirs, sides.our_name: sides.ours}
    return {
        "framework": sides.our_name,
        "step": first.step,
        "stage": first.stage,
        "layer": first.layer,
        "own_names": {
            n: x.own_name for n, model in models.items() if (x := model.layer(first.layer))
        },
        "tensor": first.tensor,
        "difference": first.difference,
        "tolerance": first.tolerance,
        "amount": _amount(first),
        "cause": "; ".join(dict.fromkeys(cause.words for cause in causes)),
        "fix": " ".join(dict.fromkeys(cause.fix for cause in causes if cause.fix)),
        "causes": [dataclasses.asdict(cause) for cause in causes],
        "pairing": ambiguity_note(models) if unexplained and first.stage == "forward" else None,
    }


def _amount(measure: Measure) -> str:
    if measure.stage == "settings":
        return "nothing that these steps measure, but the settings differ"
    return f"{measure.difference:.2g}, against a tolerance of {measure.tolerance:.2g}"


def _causes(differing: list[Measure], workers: list[Evidence]) -> Iterator[Cause]:
    if not (first := differing[0]).finite:
        words = f"NaN or infinity in the {first.stage} stage of {first.layer}"
        yield Cause("not_finite", words, "Lower the rate, or look for a division by zero.")
        return
    begun = [stage for stage in STAGES if any(stage in worker.causes for worker in workers)]
    begun = [stage for stage in begun if stage not in workers[0].excused]
    found = {s: [cause for w in workers for cause in w.causes.get(s, [])] for s in begun}
    for stage in begun or [first.stage]:
        if found.get(stage):
            yield from found[stage]
        else:
            place = next((each for each in differing if each.stage == stage), first)
            words = f"unknown (in the {stage} stage, at {place.layer})"
            yield Cause("unknown", words, _UNKNOWN_FIXES.get(stage, ""))


def _doubts(measures: list[Measure], workers: list[Evidence]) -> Iterator[str]:
    """Reasons why agreement proves nothing."""
    outputs = [each for each in measures if each.stage in ("forward", "evaluation") and each.size]
    if random := next(filter(Measure.is_blunt, outputs), None):
        yield (
            f"The reference does not repeat its own {random.stage} pass at {random.layer}. "
            "Take out random layers other than dropout, and dropout that stays on in evaluation."
        )
        return
    gradients = [each for each in measures if each.stage == "gradient"]
    largest = max((each.size for each in gradients), default=0.0)
    moved = any(each.stage == "update" and each.size and not each.is_blunt() for each in measures)
    if not (largest and moved):
        yield "Nothing was learned: the gradients or the updates are zero. Check the rate and data."
        return
    if vague := [
        n
        for n, every in _by_tensor(gradients)
        if all(e.at_kink or e.is_blunt(largest) for e in every)
    ]:
        yield (
            f"The gradient of {vague[0]} was too sensitive to rounding to be compared at any "
            "step. Try more steps or a smaller batch."
        )
    if any(worker.workers_disagree for worker in workers):
        yield "The tested side's workers hold slightly different weights after an update."


def _unseen(sides: Sides, measures: list[Measure]) -> Iterator[str]:
    gradients = _by_tensor(each for each in measures if each.stage == "gradient")
    if idle := [name for name, every in gradients if not any(each.size for each in every)]:
        yield f"{', '.join(idle)} had no gradient at any step, so little was checked there."
    waived = {f"batchnorm_{name}": name for name in ("epsilon", "momentum", "variance")}
    waived |= {"layernorm_epsilon": "epsilon"}
    ignored = {
        "padding",
        "backwards",
        "own dropout",
        "recurrent dropout",
        *(waived.get(kind) for kind in sides.accepted),
    }
    for layer in sides.theirs.layers:
        for name, values in sides.differing_settings(layer.name).items():
            if name not in ignored:
                yield (
                    f"The setting '{name}' of {layer.name} is {sides.both(*values)}, which made "
                    "no measurable difference in these steps."
                )


def _notes(evidence: Evidence, measures: list[Measure]) -> Iterator[str]:
    yield from evidence.notes.values()
    if evidence.not_compared:
        yield (
            f"The outputs of {', '.join(evidence.not_compared)} have another form on each side, "
            "so they were compared only through the layers that follow."
        )
    if kinks := sorted({each.step for each in measures if each.at_kink}):
        yield (
            f"At step {', '.join(map(str, kinks))}, rounding put a value on either side of a kink, "
            "such as a ReLU's. The gradients' tolerance there is the measured jump."
        )
    if not any(each.stage == "state" for each in measures):
        yield "There was no optimizer state to compare; the updates stand for it."


def _by_tensor(measures: Iterable[Measure]) -> Iterable[tuple[str, list[Measure]]]:
    grouped = defaultdict(list)
    for measure in measures:
        grouped[f"{measure.layer}/{measure.tensor}"].append(measure)
    return grouped.items()
