"""Repeated measurements of twinrun and the stock scripts, which take turns."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from benchmarks.measuring import import_seconds, measure_stock, measure_twinrun
from benchmarks.stock import StockPerformance
from runners.bench.estimates import Estimate
from twinrun.shared.config.loading import load
from twinrun.shared.train.results import Performance

MODELS = ("mnist_cnn", "fashion_cnn", "alexnet")
DEFAULTS = ("layout.device=cpu", "bench.repeats=5", "bench.seconds=2", "bench.warmup_seconds=0.5")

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
