"""The configurations of a benchmark, and the order in which they are measured."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from twinrun.shared.config.schema import Config, Framework, Precision


class Case(NamedTuple):
    """One configuration in which each framework is timed."""

    workers: int
    batch_size: int
    precision: Precision

    def config(self, base: Config, framework: Framework) -> Config:
        config = base.on(framework, workers=self.workers)
        train = replace(base.train, batch_size=self.batch_size)
        return replace(config, train=train, precision=self.precision)

    def strong_base(self, fewest: int) -> "Case | None":
        """The case with the same global batch on `fewest` workers, if it divides evenly."""
        size, remainder = divmod(self.batch_size * self.workers, fewest)
        return None if remainder else self._replace(workers=fewest, batch_size=size)


def cases_of(config: Config) -> list[Case]:
    """The cases asked for, and those that their strong scaling is measured against."""
    bench = config.bench
    workers = bench.workers or (config.layout.workers,)
    sizes = bench.batch_sizes or (config.train.batch_size,)
    precisions = bench.precisions or (config.precision,)
    asked = list(itertools.starmap(Case, itertools.product(workers, sizes, precisions)))
    return sorted({*asked, *filter(None, (case.strong_base(min(workers)) for case in asked))})


def in_order(
    cases: Sequence[Case], frameworks: Sequence[Framework], repeats: int
) -> Iterator[tuple[Case, Framework]]:
    """Frameworks take turns, and take turns at going first, so that drift favours none."""
    for repeat, case in itertools.product(range(repeats), cases):
        first = repeat % len(frameworks)
        yield from ((case, name) for name in (*frameworks[first:], *frameworks[:first]))
