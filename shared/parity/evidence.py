"""What one worker finds in a check, and which differences are mere consequences of others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, Stage, first_differing


@dataclass
class Evidence:
    """One worker's measures and findings, from which the verdict is made."""

    acceptable: tuple[str, ...]
    """The kinds of finding in `parity.accept`."""
    measures: list[Measure] = field(default_factory=list)
    causes: dict[Stage, list[Finding]] = field(default_factory=dict)
    """For each stage in which a difference begins. An empty list: nothing explains it."""
    accepted: list[Finding] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)
    """Reasons why the verdict cannot be a pass, though nothing may differ."""
    excused: set[Stage] = field(default_factory=set)
    """The stages in which a stand-in of twinrun's could be the reason for a difference."""
    warnings: list[Finding] = field(default_factory=list)
    notes: dict[str, Finding] = field(default_factory=dict)
    """The latest of each kind."""
    workers_disagree: bool = False

    def add(
        self,
        measures: Iterable[Measure],
        diagnose: Callable[[], list[Finding]] = list,
        *,
        downstream: bool = False,
    ) -> bool:
        """Adds measures, diagnoses a stage's first difference, and says whether any differs.

        `downstream` of an earlier difference, one counts as new only if it has a cause.
        """
        measures = list(measures)
        self.measures += measures
        first = first_differing(measures)
        if first and first.stage not in self.causes:
            causes = self.take_accepted(diagnose())
            if causes or not downstream:
                self.causes[first.stage] = causes
        return first is not None

    def take_accepted(self, findings: Iterable[Finding]) -> list[Finding]:
        """Records the findings that the user accepts, and returns the others."""
        findings = list(findings)
        self.accepted += [each for each in findings if each.kind in self.acceptable]
        return [each for each in findings if each.kind not in self.acceptable]

    def doubt_unless_accepted(self, findings: Iterable[Finding]) -> None:
        for each in self.take_accepted(findings):
            fix = f"{each.fix} If it is as you mean it, say so with parity.accept=[{each.kind}]."
            self.doubts.append(Finding(each.kind, f"{each.words}.", fix.lstrip(), **each.fields))

    def note(self, finding: Finding) -> None:
        self.notes[finding.kind] = finding
