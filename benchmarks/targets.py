"""Prints the tables of docs/performance.md, and last each figure beside its target.

usage: python -m benchmarks.targets [PART ...] [frameworks=[tf,torch]] [layout.device=gpu]
                                    [bench.repeats=N]
"""

import sys
from collections.abc import Callable, Iterable

from benchmarks import limits, release, throughput, verdicts
from benchmarks.tables import Target, print_table
from benchmarks.trials import Trials

PARTS: dict[str, Callable[[Trials], Iterable[Target]]] = {
    "stock": throughput.against_stock,
    "scaling": throughput.scaling,
    "limits": limits.print_limits,
    "release": release.cost_of_features,
    "check": verdicts.time_to_a_verdict,
}
"""Only the first runs on a GPU."""


def main() -> None:
    names = [word for word in sys.argv[1:] if "=" not in word]
    if unknown := set(names) - PARTS.keys():
        sys.exit(f"There is no part {unknown.pop()}. The parts are {', '.join(PARTS)}.")
    trials = Trials([word for word in sys.argv[1:] if "=" in word])
    names = names or (["stock"] if trials.on_gpu else list(PARTS))
    targets = [target for name in names for target in PARTS[name](trials)]
    print_table("figure | target | measured | outcome", (target.row() for target in targets))


if __name__ == "__main__":
    main()
