"""Throughput: against the stock scripts, against the machine's peak, and on two workers."""

import json
import sys
from collections.abc import Iterator
from statistics import geometric_mean, median

from benchmarks.measuring import measure_twinrun, output_of
from benchmarks.tables import Target, print_table, times
from benchmarks.trials import MODELS, Trials
from runners.experiment import cpu_has_bfloat16
from twinrun.shared.config.loading import load

ONE_CORE = ("layout.threads=1",)
TWO_WORKERS = (*ONE_CORE, "layout.workers=2")
# The cluster for which scaling is estimated.
SCALED_TO = 512
LINK_BYTES_PER_SECOND = 12.5e9
HOP_SECONDS = 5e-6


def against_stock(trials: Trials) -> Iterator[Target]:
    variants: dict[str, tuple[str, ...]] = {"twinrun": (), "stock": ()}
    if trials.on_gpu or cpu_has_bfloat16():
        variants["mixed"] = ("precision=bfloat16",)
    if trials.on_gpu:
        variants["captured"] = ("capture=true",)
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
    _print_peak(trials)
    yield from _gpu_targets(trials) if trials.on_gpu else _cpu_targets(trials, "mixed" in variants)


def _gpu_targets(trials: Trials) -> Iterator[Target]:
    for model, framework in trials.cases():
        wanted = 3 if framework == "torch" and model != "alexnet" else 1
        ran_as = " and ".join(
            map(str, set(trials.values((model, framework), "captured", "execution")))
        )
        ratio = trials.ratio((model, framework), "captured", "stock").median
        yield Target(f"{model}, {framework} as {ran_as}, against stock", ratio, least=wanted)


def _cpu_targets(trials: Trials, has_bfloat16: bool) -> Iterator[Target]:
    yield Target("mnist_cnn and fashion_cnn, torch captured on a GPU, against stock", None, least=3)
    yield Target("alexnet, torch captured on a GPU, against stock", None, least=1)
    for name in trials.frameworks:
        ratios = [trials.ratio((model, name), "twinrun", "stock").median for model in MODELS]
        yield Target(f"{name} against stock, geometric mean", geometric_mean(ratios), least=1.4)
    for case in trials.cases(["mnist_cnn"]):
        ratio = trials.ratio(case, "mixed", "twinrun").median if has_bfloat16 else None
        yield Target(f"{', '.join(case)}, bfloat16 against float32", ratio, least=3)
    for case in trials.cases(["alexnet"]):
        seconds = median(trials.values(case, "twinrun", "startup_seconds"))
        yield Target(f"{', '.join(case)}, to the first step", seconds, most=2, shown="{:.1f} s")


def scaling(trials: Trials) -> Iterator[Target]:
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
    for case in trials.cases(["mnist_cnn"]):
        efficiency = trials.ratio(case, "two", "one").median / 2
        yield Target(f"{', '.join(case)}, on two workers", efficiency, least=0.9, shown="{:.0%}")


def _print_peak(trials: Trials) -> None:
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
