"""Prints the tables of docs/performance.md: twinrun against the stock scripts, side by side.

usage: python -m benchmarks.targets [frameworks=[tf,torch]] [layout.device=gpu] [bench.repeats=N]
"""

import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median

from benchmarks.measuring import Figures, import_seconds, ours, output_of, stock
from runners.bench.estimates import Estimate
from runners.experiment import cpu_has_bfloat16
from twinrun.shared.config.loading import load

MODELS = ("mnist_cnn", "fashion_cnn", "alexnet")
DEFAULTS = ("layout.device=cpu", "bench.repeats=5", "bench.seconds=2", "bench.warmup_seconds=0.5")
ONE_CORE, TWO_WORKERS = ("layout.threads=1",), ("layout.threads=1", "layout.workers=2")
SCALED_TO, LINK_BYTES_PER_SECOND, HOP_SECONDS = 512, 12.5e9, 5e-6


class Trials:
    def __init__(self, arguments: list[str]) -> None:
        self.keys = *DEFAULTS, *arguments
        self.config = load(self.keys)
        self.frameworks: Sequence[str] = self.config.frameworks or ("tf", "torch", "lightning")
        self.on_gpu = self.config.layout.device == "gpu"
        self._found: dict[tuple[str, str, str], list[Figures]] = defaultdict(list)

    def measure(self, models: Iterable[str], variants: dict[str, tuple[str, ...]]) -> None:
        """The order turns round at each repeat. A stock script takes as many steps as we did."""
        for model, framework in itertools.product(models, self.frameworks):
            names, steps = list(variants), 0
            for _ in range(self.config.bench.repeats):
                for name in names:
                    keys = (
                        *self.keys,
                        f"experiment={model}",
                        f"framework={framework}",
                        *variants[name],
                    )
                    if name.startswith("stock"):
                        figures = stock(*keys, f"train.max_steps={steps}")
                    else:
                        figures = ours(*keys)
                        steps = steps or max(figures["steps"], 4)
                    if name == "ours":
                        figures["startup_seconds"] -= import_seconds(framework)
                    self._found[model, framework, name].append(figures)
                    rate = figures["samples_per_second"]
                    print(f"{model}, {framework}, {name}: {rate:,.0f}/s", file=sys.stderr)
                names.reverse()

    def values(
        self, at: tuple[str, str], name: str, field: str = "samples_per_second"
    ) -> list[float]:
        return [figures[field] for figures in self._found[*at, name]]

    def ratio(self, at: tuple[str, str], name: str, base: str, *field: str) -> Estimate:
        return Estimate.of_ratios(self.values(at, name, *field), self.values(at, base, *field))

    def cases(self, models: Iterable[str] = MODELS) -> list[tuple[str, str]]:
        return list(itertools.product(models, self.frameworks))


def print_table(header: str, rows: Iterable[Iterable[str]]) -> None:
    lines = [header, " | ".join(["---"] * len(header.split("|"))), *map(" | ".join, rows)]
    print("\n".join(f"| {line} |" for line in lines), end="\n\n", flush=True)


def times(ratio: Estimate) -> str:
    return f"{ratio.median:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})"


def against_stock(trials: Trials) -> None:
    variants: dict[str, tuple[str, ...]] = {"ours": (), "stock": ()}
    if trials.on_gpu or cpu_has_bfloat16():
        variants["mixed"] = ("precision=bfloat16",)
    trials.measure(MODELS, variants)
    print_table(
        "model | framework | samples/s | against stock | bfloat16 against stock | runner's share | "
        "memory against stock | to the first step",
        (
            (
                *at,
                f"{median(trials.values(at, 'ours')):,.0f}",
                *(
                    times(trials.ratio(at, name, "stock")) if name in variants else "-"
                    for name in ("ours", "mixed")
                ),
                f"{median(trials.values(at, 'ours', 'input_share')):.1%}",
                f"{trials.ratio(at, 'ours', 'stock', 'peak_memory_bytes').median:.2f}x",
                f"{median(trials.values(at, 'ours', 'startup_seconds')):.1f} s",
            )
            for at in trials.cases()
        ),
    )

    def mean(framework: str, name: str) -> str:
        ratios = (trials.ratio((model, framework), name, "stock").median for model in MODELS)
        return f"{geometric_mean(ratios):.2f}x" if name in variants else "-"

    def growth(framework: str) -> str:
        keys = *trials.keys, "experiment=mnist_cnn", f"framework={framework}"
        long = ours(*keys, f"bench.seconds={10 * trials.config.bench.seconds}")
        short = median(trials.values(("mnist_cnn", framework), "ours", "peak_memory_bytes"))
        return f"{long['peak_memory_bytes'] / short:.2f}x"

    print_table(
        "framework | geometric mean | in bfloat16 | memory over a ten times longer run",
        (
            (name, mean(name, "ours"), mean(name, "mixed"), growth(name))
            for name in trials.frameworks
        ),
    )


def scaling(trials: Trials) -> None:
    trials.measure(MODELS[:2], {"one": ONE_CORE, "two": TWO_WORKERS, "stock two": TWO_WORKERS})
    print_table(
        "model | framework | weak scaling | communication | two workers against stock",
        (
            (
                *at,
                f"{trials.ratio(at, 'two', 'one').median / 2:.0%}",
                f"{median(trials.values(at, 'two', 'communication_share')):.0%}",
                times(trials.ratio(at, "two", "stock two")),
            )
            for at in trials.cases(MODELS[:2])
        ),
    )


def limits(trials: Trials) -> None:
    device = "cuda" if trials.on_gpu else "cpu"
    work = json.loads(output_of([sys.executable, "-m", "benchmarks.work", device, *MODELS]))

    def row(model: str) -> tuple[str, ...]:
        rate = max(median(trials.values(at, "ours")) for at in trials.cases([model]))
        step, flops = load([f"experiment={model}"]).train.batch_size / rate, work[model]["flops"]
        ring = (
            2
            * (SCALED_TO - 1)
            * (work[model]["bytes"] / SCALED_TO / LINK_BYTES_PER_SECOND + HOP_SECONDS)
        )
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
