"""The reports' charts, as SVG to be set inline."""

import io
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runners.compare.criteria import Runs, step_losses
from runners.compare.summary import step_differences
from twinrun.shared.parity.measures import Measure

COLORS = ("#e8710a", "#1a73e8", "#8e44ad", "#0b8043", "#5f6368")
_DASHES = ("-", (0, (5, 2)), (0, (1.2, 1.8)))
"""A correct port's curve covers the reference's, so colour alone would show only one."""
_MAX_POINTS = 400
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a6",
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}


class Chart:
    """A Matplotlib figure with one pair of axes."""

    def __init__(self, width: float = 5.4, height: float = 3.2) -> None:
        self.figure = Figure((width, height), layout="constrained")
        self.axes: Axes = self.figure.subplots()

    def svg(self) -> Markup:
        text = io.StringIO()
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        self.figure.savefig(text, format="svg", metadata=nothing)
        return Markup("<svg" + text.getvalue().partition("<svg")[2])

    def line(self, index: int, label: str, x: np.ndarray, seeds: np.ndarray, **more: Any) -> None:
        """The mean over the seeds, and a band from their lowest to their highest."""
        color = COLORS[index % len(COLORS)]
        dashes = _DASHES[index % len(_DASHES)]
        self.axes.plot(x, seeds.mean(0), label=label, color=color, linestyle=dashes, **more)
        if len(seeds) > 1:
            self.axes.fill_between(x, seeds.min(0), seeds.max(0), color=color, alpha=0.14, lw=0)

    def finish(self, x: str, y: str, *, log: bool = False) -> Markup:
        self.axes.set(xlabel=x, ylabel=y)
        if log:
            self.axes.set_yscale("log")
            self.axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            low, high = self.axes.get_ylim()
            wide = high / low > 30
            self.axes.yaxis.set_minor_locator(ticker.LogLocator(subs=() if wide else (2, 5)))
            self.axes.yaxis.set_minor_formatter(ticker.FormatStrFormatter("%g"))
        self.axes.grid(axis="y")
        self.axes.legend()
        return self.svg()


def _downsampled(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Averages consecutive steps into bins. Returns each bin's last step, and its means."""
    count = values.shape[1]
    edges = np.unique(np.linspace(0, count, _MAX_POINTS + 1).astype(int))
    return edges[1:], np.add.reduceat(values, edges[:-1], axis=1) / np.diff(edges)


def training_loss(runs: Runs) -> Markup:
    chart = Chart()
    losses = {label: step_losses(each) for label, each in runs.items()}
    for index, label in enumerate(runs):
        chart.line(index, label, *_downsampled(losses[label]))
    return chart.finish("step", "loss", log=all(each.min() > 0 for each in losses.values()))


def loss_difference(runs: Runs) -> Markup:
    chart = Chart()
    reference, *others = runs
    for index, label in enumerate(others, start=1):
        steps, difference = _downsampled(step_differences(runs[reference], runs[label]))
        chart.line(index, f"{label} against {reference}", steps, np.maximum(difference, 1e-17))
    return chart.finish("step", "relative difference", log=True)


def training_accuracy(runs: Runs) -> Markup:
    chart = Chart()
    for index, (label, each) in enumerate(runs.items()):
        values = 100 * np.array([[row.accuracy for row in run.steps] for run in each])
        chart.line(index, label, *_downsampled(values))
    return chart.finish("step", "accuracy, %")


def evaluation(runs: Runs, measure: str, against: str, *, relative: bool = False) -> Markup:
    """Plots `accuracy` or `loss` against `step` or `seconds`, if `relative` as differences."""
    chart = Chart()
    factor = 100 if measure == "accuracy" else 1
    markers = {"marker": "o", "markersize": 4}
    values = {}
    reference = next(iter(runs))
    for index, (label, each) in enumerate(runs.items()):
        rows = [run.evaluations for run in each]
        values[label] = factor * np.array([[getattr(r.eval, measure) for r in run] for run in rows])
        x = np.mean([[getattr(row, against) for row in run] for run in rows], axis=0)
        if not relative:
            chart.line(index, label, x, values[label], **markers)
        elif index:
            difference = values[label] - values[reference]
            chart.line(index, f"{label} minus {reference}", x, difference, **markers)
    if relative:
        chart.axes.axhline(0, color="#9aa0a6", linewidth=0.8)
    unit = "loss" if measure == "loss" else "points" if relative else "accuracy, %"
    return chart.finish("step" if against == "step" else "seconds of training", unit)


def bars(values: dict[str, float], unit: str, form: str) -> Markup:
    chart = Chart(height=0.9 + 0.4 * len(values))
    drawn = chart.axes.barh(list(values), list(values.values()), height=0.6, color=COLORS)
    chart.axes.bar_label(drawn, fmt=form, padding=4)
    chart.axes.set(xlabel=unit, xmargin=0.15)
    chart.axes.invert_yaxis()
    return chart.svg()


def ratios(measures: list[Measure], steps: int) -> Markup:
    """Difference over tolerance: a row for each layer, a column for each step of each stage."""
    once = ("weights", "batch", "schedule", "settings", "probe")
    measures = [each for each in measures if each.stage not in once]
    layers = list(dict.fromkeys(each.layer for each in measures))
    stages = list(dict.fromkeys(each.stage for each in measures))
    grid = np.full((len(layers), len(stages) * (steps + 1) - 1), np.nan)
    for each in measures:
        column = stages.index(each.stage) * (steps + 1) + each.step - 1
        at = layers.index(each.layer), column
        grid[at] = np.fmax(grid[at], np.log10(np.clip(each.ratio, 1e-10, 1e6)))
    chart = Chart(11, 1.3 + 0.28 * len(layers))
    # The break at 1 is sharp, so that passing and failing cannot be mistaken for each other.
    shades = [(0, "#eef7f0"), (0.5, "#3f9f62"), (0.5, "#f6a49b"), (1, "#a50e0e")]
    mesh = chart.axes.pcolormesh(
        np.ma.masked_invalid(grid),
        cmap=colors.LinearSegmentedColormap.from_list("ratio", shades),
        norm=colors.TwoSlopeNorm(0, -10, 6),
        edgecolors="white",
        linewidth=0.6,
    )
    if first := next((each for each in measures if each.ratio > 1), None):
        x = stages.index(first.stage) * (steps + 1) + first.step - 0.5
        chart.axes.plot(x, layers.index(first.layer) + 0.5, "o", mfc="white", mec="black")
    starts = np.arange(len(stages)) * (steps + 1)
    shown = np.unique(np.linspace(1, steps, min(steps, 5)).astype(int))
    columns = [start + step - 0.5 for start in starts for step in shown]
    chart.axes.set_xticks(columns, [str(step) for step in shown] * len(stages))
    chart.axes.set_yticks(np.arange(len(layers)) + 0.5, layers, parse_math=False)
    top = chart.axes.secondary_xaxis("top")
    top.set_xticks(starts + steps / 2, stages)
    for axes in (chart.axes, top):
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    chart.axes.set_xlabel("step")
    chart.axes.invert_yaxis()
    scale = chart.figure.colorbar(mesh, label="difference / tolerance", pad=0.02, aspect=14)
    scale.set_ticks([-10, -5, 0, 3, 6], labels=["1e-10", "1e-5", "1", "1e3", "1e6"])
    return chart.svg()
