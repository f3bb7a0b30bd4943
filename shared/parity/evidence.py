"""What one worker finds in a check, and which differences are mere consequences of others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from twinrun.shared.parity.measures import Cause, Measure, Stage


@dataclass
class Evidence:
    acceptable: tuple[str, ...]
    measures: list[Measure] = field(default_factory=list)
    causes: dict[Stage, list[Cause]] = field(default_factory=dict)
    """For each stage in which a difference begins. An empty list: nothing explains it."""
    accepted: list[Cause] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    excused: set[Stage] = field(default_factory=set)
    """The stages in which a stand-in of ours could be the reason for a difference."""
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    not_compared: list[str] = field(default_factory=list)
    workers_disagree: bool = False

    def enter(
        self,
        measures: Iterable[Measure],
        explain: Callable[[], list[Cause]] = list,
        *,
        downstream: bool = False,
    ) -> bool:
        """Whether any differs. A stage's first difference is explained; `downstream` of another,
        it counts as a difference of its own only if it has a cause of its own."""
        measures = list(measures)
        self.measures += measures
        first = next((each for each in measures if each.differs), None)
        if first and first.stage not in self.causes:
            causes = self.unaccepted(explain())
            if causes or not downstream:
                self.causes[first.stage] = causes
        return first is not None

    def unaccepted(self, causes: Iterable[Cause]) -> list[Cause]:
        """The others are noted as accepted."""
        causes = list(causes)
        self.accepted += [cause for cause in causes if cause.kind in self.acceptable]
        return [cause for cause in causes if cause.kind not in self.acceptable]

    def doubt(self, causes: Iterable[Cause]) -> None:
        """Each keeps the verdict from being a pass, unless the user accepts it."""
        for cause in self.unaccepted(causes):
            vouch = f"If it is as you mean it, say so with parity.accept=[{cause.kind}]."
            self.doubts.append(" ".join(filter(None, (f"{cause.words}.", cause.fix, vouch))))
