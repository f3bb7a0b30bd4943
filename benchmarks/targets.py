"""Prints the tables of docs/performance.md: twinrun against the stock scripts, side by side.

usage: python -m benchmarks.targets [frameworks=[tf,torch]] [layout.device=gpu] [bench.repeats=N]
"""

import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import geometric_mean, median

from benchmarks.measuring import import_seconds, measure_stock, measure_twinrun, output_of
from benchmarks.stock import StockPerformance
from runners.bench.estimates import Estimate
from runners.experiment import cpu_has_bfloat16
from twinrun.shared.config.loading import load
from twinrun.shared.train.results import Performance

MODELS = ("mnist_cnn", "fashion_cnn", "alexnet")
DEFAULTS = ("layout.device=cpu", "bench.repeats=5", "bench.seconds=2", "bench.warmup_seconds=0.5")
ONE_CORE = ("layout.threads=1",)
TWO_WORKERS = (*ONE_CORE, "layout.workers=2")
# The cluster for which scaling is estimated.
SCALED_TO = 512
LINK_BYTES_PER_SECOND = 12.5e9
HOP_SECONDS = 5e-6

Figures = Performance | StockPerformance


class Trials:
    """Repeated measurements, by model, framework and variant."""

    def __init__(self, arguments: list[str]) -> None:
        self.keys = *DEFAULTS, *arguments
        self.config = load(self.keys)
        self.frameworks: Sequence[str] = self.config.frameworks or ("tf", "torch", "lightning")
        self.on_gpu = self.config.layout.device == "gpu"
        self._found: dict[tuple[str, str, str], list[Figures]] = defaultdict(list)

    def measure(self, models: Iterable[str], variants: dict[str, tuple[str, ...]]) -> None:
        """Alternates the variants' order. A stock script takes as many steps as twinrun did."""
        for model, framework in itertools.product(models, self.frameworks):
            names = list(variants)
            steps = 0
            for _ in range(self.config.bench.repeats):
                for name in names:
                    keys = (
                        *self.keys,
                        f"experiment={model}",
                        f"framework={framework}",
                        *variants[name],
                    )
                    figures: Figures
                    if name.startswith("stock"):
                        figures = measure_stock(*keys, f"train.max_steps={steps}")
                    else:
                        figures = measure_twinrun(*keys)
                        steps = steps or max(figures.steps, 4)
                        if name == "twinrun":
                            startup = figures.startup_seconds - import_seconds(framework)
                            figures = replace(figures, startup_seconds=startup)
                    self._found[model, framework, name].append(figures)
                    rate = figures.samples_per_second
                    print(f"{model}, {framework}, {name}: {rate:,.0f}/s", file=sys.stderr)
                names.reverse()

    def values(
        self, case: tuple[str, str], name: str, field: str = "samples_per_second"
    ) -> list[float]:
        return [getattr(figures, field) for figures in self._found[*case, name]]

    def ratio(self, case: tuple[str, str], name: str, base: str, *field: str) -> Estimate:
        return Estimate.of_ratios(self.values(case, name, *field), self.values(case, base, *field))

    def cases(self, models: Iterable[str] = MODELS) -> list[tuple[str, str]]:
        return list(itertools.product(models, self.frameworks))


def print_table(header: str, rows: Iterable[Iterable[str]]) -> None:
    lines = [header, " | ".join(["---"] * len(header.split("|"))), *map(" | ".join, rows)]
    print("\n".join(f"| {line} |" for line in lines), end="\n\n", flush=True)


def times(ratio: Estimate) -> str:
    return f"{ratio.median:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})"


def against_stock(trials: Trials) -> None:
    variants: dict[str, tuple[str, ...]] = {"twinrun": (), "stock": ()}
    if trials.on_gpu or cpu_has_bfloat16():
        variants["mixed"] = ("precision=bfloat16",)
    trials.measure(MODELS, variants)
    print_table(
        "model | framework | samples/s | against stock | bfloat16 against stock | runner's share | "
        "memory against stock | to the first step",
        (
            (
                *case,
                f"{median(trials.values(case, 'twinrun')):,.0f}",
                *(
                    times(trials.ratio(case, name, "stock")) if name in variants else "-"
                    for name in ("twinrun", "mixed")
                ),
                f"{median(trials.values(case, 'twinrun', 'input_share')):.1%}",
                f"{trials.ratio(case, 'twinrun', 'stock', 'peak_memory_bytes').median:.2f}x",
                f"{median(trials.values(case, 'twinrun', 'startup_seconds')):.1f} s",
            )
            for case in trials.cases()
        ),
    )

    def mean(framework: str, name: str) -> str:
        ratios = (trials.ratio((model, framework), name, "stock").median for model in MODELS)
        return f"{geometric_mean(ratios):.2f}x" if name in variants else "-"

    def growth(framework: str) -> str:
        keys = *trials.keys, "experiment=mnist_cnn", f"framework={framework}"
        long = measure_twinrun(*keys, f"bench.seconds={10 * trials.config.bench.seconds}")
        short = median(trials.values(("mnist_cnn", framework), "twinrun", "peak_memory_bytes"))
        return f"{long.peak_memory_bytes / short:.2f}x"

    print_table(
        "framework | geometric mean | in bfloat16 | memory over a ten times longer run",
        (
            (name, mean(name, "twinrun"), mean(name, "mixed"), growth(name))
            for name in trials.frameworks
        ),
    )


def scaling(trials: Trials) -> None:
    trials.measure(MODELS[:2], {"one": ONE_CORE, "two": TWO_WORKERS, "stock two": TWO_WORKERS})
    print_table(
        "model | framework | weak scaling | communication | two workers against stock",
        (
            (
                *case,
                f"{trials.ratio(case, 'two', 'one').median / 2:.0%}",
                f"{median(trials.values(case, 'two', 'communication_share')):.0%}",
                times(trials.ratio(case, "two", "stock two")),
            )
            for case in trials.cases(MODELS[:2])
        ),
    )


def limits(trials: Trials) -> None:
    """Prints the share of peak FLOP/s reached, and scaling estimated for a ring all-reduce."""
    device = "cuda" if trials.on_gpu else "cpu"
    work = json.loads(output_of([sys.executable, "-m", "benchmarks.work", device, *MODELS]))

    def row(model: str) -> tuple[str, ...]:
        rate = max(median(trials.values(case, "twinrun")) for case in trials.cases([model]))
        step = load([f"experiment={model}"]).train.batch_size / rate
        flops = work[model]["flops"]
        hop = work[model]["bytes"] / SCALED_TO / LINK_BYTES_PER_SECOND + HOP_SECONDS
        ring = 2 * (SCALED_TO - 1) * hop
        reached = f"{rate * flops / 1e9:,.0f}", f"{rate * flops / work['peak']:.0%}"
        return model, f"{flops / 1e6:,.0f}", *reached, f"{step / (step + ring):.0%}"

    print_table(
        f"model | MFLOP a sample | best GFLOP/s | of the {work['peak'] / 1e9:,.0f} GFLOP/s peak | "
        f"weak scaling to {SCALED_TO}, estimated on paper",
        map(row, MODELS),
    )


def main() -> None:
    trials = Trials(sys.argv[1:])
    against_stock(trials)
    limits(trials)
    if not trials.on_gpu:
        scaling(trials)


if __name__ == "__main__":
    main()
