"""What is found in the logs of one or two scripts."""

from dataclasses import dataclass, field

from twinrun.shared.config.schema import Side
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, Stage
from twinrun.shared.script.log import ScriptLog

Logs = dict[Side, list[ScriptLog]]
"""Each side's logs, by rank. Keras's come first."""


@dataclass
class ScriptEvidence(Evidence):
    """Evidence that also says what the scripts left unseen."""

    not_looked_at: list[str] = field(default_factory=list)

    def fail(self, stage: Stage, cause: Finding, step: int = 1) -> None:
        """Records a fault that is there or not, and has no size."""
        self.measures.append(Measure(step, stage, "script", cause.kind, 1, 0, 1))
        self.causes.setdefault(stage, []).append(cause)

    def has(self, *kinds: str) -> bool:
        return any(cause.kind in kinds for causes in self.causes.values() for cause in causes)
