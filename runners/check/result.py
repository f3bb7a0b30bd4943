"""The `result.json` of `twinrun check`, and its summary."""

from collections.abc import Iterator
from dataclasses import dataclass

from twinrun.shared.config.schema import Framework
from twinrun.shared.parity.findings import Accepted
from twinrun.shared.parity.scope import Scope
from twinrun.shared.parity.verdict import Divergence, Verdict
from twinrun.shared.train.results import Layout, Omittable, Provenance, ResultHeader


@dataclass(frozen=True, kw_only=True)
class CheckedSide(Provenance, Layout):
    """The code that one framework ran, and where."""

    code_sha256: dict[str, str]
    transport: str
    lost: list[str]


@dataclass(frozen=True, kw_only=True)
class CheckedPort(CheckedSide, Verdict):
    """One candidate, with its verdict."""


@dataclass(frozen=True, kw_only=True)
class CheckResult(ResultHeader):
    """A finished check. `verdict` is the worst of the ports', and `divergence` their first."""

    verdict: str
    divergence: Divergence | None
    frameworks: list[str]
    workers: int
    steps: int
    precision: str
    tolerance_floor: float
    scope: Scope
    accepted: list[Accepted]
    warnings: list[str]
    notes: list[str]
    reference: CheckedSide
    ports: dict[Framework, CheckedPort]
    scripts: Omittable[dict[str, str]] = None
    """By side, the command line of each script that was checked."""
    summary: str = ""

    @property
    def is_alone(self) -> bool:
        """One script was checked, with no twin."""
        return len(self.frameworks) == 1


def summary_lines(result: CheckResult) -> Iterator[str]:
    reference = result.frameworks[0]
    for name, port in result.ports.items():
        if found := port.divergence:
            names = ", ".join(f"{layer} in {side}" for side, layer in found.own_names.items())
            layer = f"{names} (twinrun's {found.layer})" if names else found.layer
            place = ", ".join(dict.fromkeys((found.stage, layer, found.tensor)))
            if result.is_alone:
                yield f"FAIL: the {name} script has a fault. Parity was not judged."
            else:
                yield f"FAIL: {name} does not train like {reference}."
            if found.amount:  # A script's own faults have neither a tensor nor a size.
                yield f"  where: step {found.step}, {place}"
                yield f"  by:    {found.amount}"
            yield from found.explanation()
        elif port.reason:
            against = "" if result.is_alone else f" against {reference}"
            yield f"INCONCLUSIVE for {name}{against}. {port.reason}"
        else:
            yield (
                f"PASS: {name} trains like {reference}. {len(port.measures):,} comparisons over "
                f"{result.steps} step{'s' * (result.steps > 1)} in {result.precision}; the largest "
                f"difference is {port.worst_ratio:.2g} of its tolerance."
            )
        yield from (f"  accepted: {each.name}: {each.difference}" for each in port.accepted)
    yield from result.scope.lines()
