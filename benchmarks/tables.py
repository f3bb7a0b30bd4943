"""The Markdown tables that the benchmarks print."""

from collections.abc import Iterable
from dataclasses import dataclass

from runners.bench.estimates import Estimate


@dataclass(frozen=True)
class Target:
    """A figure, and the bound that it should keep. None if this machine cannot measure it."""

    what: str
    measured: float | None
    least: float | None = None
    most: float | None = None
    shown: str = "{:.2f}x"

    def row(self) -> tuple[str, ...]:
        bound = (
            f"at {'most' if self.most else 'least'} {self.shown.format(self.most or self.least)}"
        )
        if self.measured is None:
            return self.what, bound, "-", "not measured"
        met = (self.least or self.measured) <= self.measured <= (self.most or self.measured)
        return self.what, bound, self.shown.format(self.measured), "met" if met else "**missed**"


def print_table(header: str, rows: Iterable[Iterable[str]]) -> None:
    lines = [header, " | ".join(["---"] * len(header.split("|"))), *map(" | ".join, rows)]
    print("\n".join(f"| {line} |" for line in lines), end="\n\n", flush=True)


def times(ratio: Estimate) -> str:
    return f"{ratio.median:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})"
