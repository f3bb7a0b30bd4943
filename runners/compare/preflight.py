"""What `compare` looks at before it trains: the differences that training would hide."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from runners import output
from runners.compare.result import Criterion
from runners.experiment import Experiment
from twinrun.shared.config.schema import is_asynchronous
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.parity import substitutions
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Accepted, Cause, Finding, Wording
from twinrun.shared.parity.scope import Scope, scope_of
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.stages.settings import compare_sharing, precision_cause
from twinrun.shared.parity.stages.weights import InitialWeights
from twinrun.shared.parity.trace import TensorFile
from twinrun.shared.train.plan import Plan


@dataclass(frozen=True)
class Preflight:
    """What the two models' declarations and initial weights show, without any training."""

    scope: Scope
    tests: list[Criterion] = field(default_factory=list)
    """Only those that did not pass."""
    accepted: list[Accepted] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    replaced_loss_or_optimizer: bool = False
    """If twinrun did, runs that end apart prove no fault of the port."""


def run_preflight(experiment: Experiment, folder: Path) -> Preflight:
    config = experiment.config
    if config.model.built_in and not config.optimizer.tf:  # A factory's may average weights.
        return Preflight(scope_of(config, dict.fromkeys(experiment.sides), config.precision))
    scratch = folder / output.REFERENCE
    first = experiment.sides[0]
    last = experiment.sides[-1]
    evidence = Evidence(config.parity.accept)
    try:
        for side in sorted(experiment.sides):
            experiment.info(side, folder, weights_to=scratch / side)
        infos = {side: experiment.infos[side] for side in experiment.sides}
        sides = Sides(Pair(first, last), Pair(infos[first], infos[last]), config)
        compare_sharing(sides, evidence)
        if not evidence.causes:
            require_paired({side: info.description for side, info in infos.items()})
            weights = InitialWeights(sides, sides.names.map(lambda s: TensorFile.open(scratch / s)))
            weights.compare(evidence, replays_steps=False)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    wording = Wording(sides)
    plan = Plan(config, len(experiment.data.train))
    # Only a whole run ends with the averaged weights, and evaluates them.
    substitutions.review(sides, evidence, averages_compared=plan.steps == plan.full_steps)
    if cause := precision_cause(sides):
        text = _sentence(wording.cause(cause))
        evidence.doubts.append(Finding(cause.kind, "{text:verbatim}", text=text))
    if substitutions.averages_gradients(config) and any(i.gradient_hooks for i in sides.infos):
        evidence.doubts.append(substitutions.LOCAL_HOOKS)
    squared = any(info.squares_each_row for info in sides.infos)
    if any(map(is_asynchronous, experiment.frameworks)) and squared:
        words = "Parameter servers sum an embedding's gradient first, which Keras's fit does not"
        evidence.doubt_unless_accepted([Finding("sparse_updates", words)])
    failures = [
        _sentence(wording.cause(each)) for found in evidence.causes.values() for each in found
    ]
    framework = experiment.frameworks[-1]
    tests = [
        Criterion(test="inspection", framework=framework, verdict=verdict, words=words)
        for verdict, texts in (("fail", failures), ("inconclusive", wording.texts(evidence.doubts)))
        for words in texts
    ]
    return Preflight(
        scope_of(config, dict(infos), config.precision),
        tests,
        wording.accepted(evidence.accepted),
        wording.texts(evidence.warnings),
        bool(evidence.excused),
    )


def _sentence(cause: Cause) -> str:
    return f"{cause.words[0].upper()}{cause.words[1:]}. {cause.fix}"
