"""What `compare` looks at before it trains: all that training from the seed would cover up."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runners import output
from runners.experiment import Experiment
from twinrun.shared.config.schema import is_asynchronous
from twinrun.shared.model.pairing import require_paired
from twinrun.shared.parity import inspections, latent
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.measures import Cause
from twinrun.shared.parity.scope import Scope, scope_of
from twinrun.shared.parity.sides import Sides
from twinrun.shared.parity.stepping import TensorFile
from twinrun.shared.parity.weights import OwnWeights


@dataclass(frozen=True)
class Inspection:
    scope: Scope
    tests: list[dict[str, Any]] = field(default_factory=list)
    """Those that are no pass."""
    accepted: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_stand_ins: bool = False
    """If so, runs that end apart show nothing against the port."""


def inspect(experiment: Experiment, folder: Path) -> Inspection:
    config, scratch = experiment.config, folder / output.REFERENCE
    if config.model.built_in and not config.optimizer.tf:  # A factory's may average weights.
        return Inspection(scope_of(config, dict.fromkeys(experiment.sides), config.precision))
    first, last = experiment.sides[0], experiment.sides[-1]
    try:
        for side in sorted(experiment.sides):
            experiment.info(side, folder, weights_to=scratch / side)
        infos = {side: experiment.infos[side] for side in experiment.sides}
        require_paired({side: info.description for side, info in infos.items()})
        sides = Sides(first, last, infos[first], infos[last], config)
        evidence = Evidence(config.parity.accept)
        own = OwnWeights(sides, TensorFile(scratch / first), TensorFile(scratch / last))
        own.compare(evidence, checking=False)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    inspections.inspect(sides, evidence)
    if cause := latent.precision_cause(sides):
        evidence.doubts.append(_sentence(cause))
    if inspections.averages_gradients(config) and any(s.gradient_hooks for s in infos.values()):
        evidence.doubts.append(inspections.LOCAL_HOOKS)
    squared = any(info.squares_each_row for info in infos.values())
    if any(map(is_asynchronous, experiment.frameworks)) and squared:
        words = "Parameter servers sum an embedding's gradient first, which Keras's fit does not"
        evidence.doubt([Cause("sparse_updates", words)])
    findings = [
        *(("fail", _sentence(cause)) for cause in evidence.causes.get("weights", [])),
        *(("inconclusive", doubt) for doubt in dict.fromkeys(evidence.doubts)),
    ]
    about = {"test": "inspection", "framework": experiment.frameworks[-1]}
    return Inspection(
        scope_of(config, dict(infos), config.precision),
        [about | {"verdict": verdict, "words": sides.in_users_names(w)} for verdict, w in findings],
        [{"name": c.kind, "difference": sides.in_users_names(c.words)} for c in evidence.accepted],
        list(dict.fromkeys(evidence.warnings)),
        bool(evidence.excused),
    )


def _sentence(cause: Cause) -> str:
    return f"{cause.words[0].upper()}{cause.words[1:]}. {cause.fix}"
