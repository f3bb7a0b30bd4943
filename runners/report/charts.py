"""The reports' charts, as SVG to be set inline."""

import io
from typing import Any, Literal

import numpy as np
from markupsafe import Markup
from matplotlib import colors, rcParams, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runners.bench.summary import Row, case_label
from runners.compare.criteria import Runs, step_losses
from runners.compare.result import CompareResult
from runners.compare.summary import same_steps, step_differences
from twinrun.shared.parity.measures import Measure, first_differing
from twinrun.shared.train.run_folder import Run

Curve = tuple[np.ndarray, np.ndarray]
"""The x values, and a row of y values for each seed."""
_COLORS = ("#e8710a", "#1a73e8", "#8e44ad", "#0b8043", "#5f6368")
_DASHES = ("-", (0, (5, 2)), (0, (1.2, 1.8)))
"""A correct port's curve covers the reference's, so colour alone would show only one."""
_MAX_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a6",
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}
rcParams.update(_STYLE)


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


def convergence(runs: Runs) -> dict[str, Markup]:
    """The charts of a comparison's losses and accuracies, by title."""
    reference, *others = runs
    others = others if same_steps(*runs.values()) else []
    classifies = runs[reference][0].result.eval.accuracy is not None
    metric, unit = ("accuracy", "accuracy, %") if classifies else ("loss", "loss")
    losses = {label: _binned(step_losses(each)) for label, each in runs.items()}
    positive = all(step_losses(each).min() > 0 for each in runs.values())
    charts = {"Training loss": _lines(losses, "loss", log=positive)}
    if others:
        gaps = {label: _binned(step_differences(runs[reference], runs[label])) for label in others}
        curves = {f"{k} against {reference}": (x, y.clip(min=1e-17)) for k, (x, y) in gaps.items()}
        chart = _lines(curves, "relative difference", first=1, log=True)
        charts["Difference in training loss"] = chart
    scores = {label: _evaluations(each, "step") for label, each in runs.items()}
    charts[f"Evaluation {metric}"] = _lines(scores, unit, marker="o")
    if others:
        steps, base = scores[reference]
        curves = {f"{k} minus {reference}": (steps, scores[k][1] - base) for k in others}
        chart = _lines(curves, "points" if classifies else "loss", first=1, marker="o")
        chart.axes.axhline(0, color="#9aa0a6", linewidth=0.8)
        charts[f"Difference in evaluation {metric}"] = chart
    if classifies:
        accuracies = {k: [[row.accuracy for row in run.steps] for run in runs[k]] for k in runs}
        curves = {label: _binned(100 * np.array(each)) for label, each in accuracies.items()}
        charts["Training accuracy"] = _lines(curves, unit)
    scores = {label: _evaluations(each, "seconds") for label, each in runs.items()}
    chart = charts[f"Evaluation {metric} against time"] = _lines(scores, unit, marker="o")
    chart.axes.set_xlabel("seconds of training")
    return {title: chart.svg() for title, chart in charts.items()}


def _binned(values: np.ndarray) -> Curve:
    """Averages consecutive steps into bins, each drawn at its last step."""
    edges = np.unique(np.linspace(0, values.shape[1], _MAX_POINTS + 1).astype(int))
    return edges[1:], np.add.reduceat(values, edges[:-1], axis=1) / np.diff(edges)


def _evaluations(runs: list[Run], against: Literal["step", "seconds"]) -> Curve:
    """Accuracy in percent, or a regression's loss."""
    x = np.mean([[getattr(row, against) for row in run.evaluations] for run in runs], axis=0)
    seeds = [[row.eval for row in run.evaluations] for run in runs]
    y = [[e.loss if e.accuracy is None else 100 * e.accuracy for e in each] for each in seeds]
    return x, np.array(y)


def _lines(
    curves: dict[str, Curve], unit: str, *, first: int = 0, log: bool = False, marker: str = ""
) -> Chart:
    """Draws each mean over the seeds in a band of their range. Styles start at number `first`."""
    chart = Chart()
    for index, (label, (x, seeds)) in enumerate(curves.items(), first):
        color = _COLORS[index % len(_COLORS)]
        dashes = _DASHES[index % len(_DASHES)]
        chart.axes.plot(x, seeds.mean(0), label=label, color=color, ls=dashes, marker=marker, ms=4)
        if len(seeds) > 1:
            chart.axes.fill_between(x, seeds.min(0), seeds.max(0), color=color, alpha=0.14, lw=0)
    chart.axes.set(xlabel="step", ylabel=unit)
    if log:
        chart.axes.set_yscale("log")
        low, high = chart.axes.get_ylim()
        minor = ticker.LogLocator(subs=() if high / low > 30 else (2, 5))
        plain = ticker.FormatStrFormatter("%g")
        chart.axes.yaxis.set(major_formatter=plain, minor_formatter=plain, minor_locator=minor)
    chart.axes.grid(axis="y")
    chart.axes.legend()
    return chart


def speed(result: CompareResult) -> dict[str, Markup]:
    """The charts of a comparison's throughput and waiting times, by title."""
    rates = {label: each.samples_per_second for label, each in result.runs.items()}
    waits = {label: each.startup_seconds for label, each in result.runs.items()}
    charts = {
        "Steady throughput": _bars(rates, "samples a second", "{:,.0f}"),
        "Start-up, to the end of the first step": _bars(waits, "seconds", "{:.1f}"),
    }
    shares = {label: each.communication_share for label, each in result.runs.items()}
    if waiting := {label: 100 * share for label, share in shares.items() if share}:
        charts["Communication"] = _bars(waiting, "% of a step spent waiting", "{:.1f}")
    return charts


def _bars(values: dict[str, float], unit: str, form: str) -> Markup:
    chart = Chart(height=0.9 + 0.4 * len(values))
    drawn = chart.axes.barh(list(values), list(values.values()), height=0.6, color=_COLORS)
    chart.axes.bar_label(drawn, fmt=form, padding=4)
    chart.axes.set(xlabel=unit, xmargin=0.15)
    chart.axes.invert_yaxis()
    return chart.svg()


def ratios(measures: list[Measure], steps: int) -> Markup:
    """Difference over tolerance: a row for each layer, a column for each step of each stage."""
    once = ("workers", "data", "loop", "weights", "batch", "schedule", "settings", "probe")
    measures = [each for each in measures if each.stage not in once]
    if not measures:  # The models could not take a step from the same weights.
        return Markup()
    layers = list(dict.fromkeys(each.layer for each in measures))
    stages = list(dict.fromkeys(each.stage for each in measures))
    starts = {stage: index * (steps + 1) for index, stage in enumerate(stages)}
    grid = np.full((len(layers), len(stages) * (steps + 1) - 1), np.nan)
    for each in measures:
        at = layers.index(each.layer), starts[each.stage] + each.step - 1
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
    if first := first_differing(measures):
        x = starts[first.stage] + first.step - 0.5
        chart.axes.plot(x, layers.index(first.layer) + 0.5, "o", mfc="white", mec="black")
    shown = np.unique(np.linspace(1, steps, min(steps, 5)).astype(int))
    columns = [start + step - 0.5 for start in starts.values() for step in shown]
    chart.axes.set_xticks(columns, [str(step) for step in shown] * len(stages))
    chart.axes.set_yticks(np.arange(len(layers)) + 0.5, layers)
    top = chart.axes.secondary_xaxis("top")
    top.set_xticks([start + steps / 2 for start in starts.values()], stages)
    for axes in (chart.axes, top):
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    chart.axes.set_xlabel("step")
    chart.axes.invert_yaxis()
    scale = chart.figure.colorbar(mesh, label="difference / tolerance", pad=0.02, aspect=14)
    scale.set_ticks([-10, -5, 0, 3, 6], labels=["1e-10", "1e-5", "1", "1e3", "1e6"])
    return chart.svg()


def benchmark(rows: list[Row]) -> dict[str, Markup]:
    """The charts of a benchmark, by title. They leave out what failed its parity check."""
    rows = [row for row in rows if row.parity != "fail"]
    if not rows:
        return {}
    memory = "peak_device_bytes" if rows[0].peak_device_bytes else "peak_memory_bytes"
    found = {
        "Throughput": _grouped(rows, "samples_per_second_median", "samples a second"),
        "A step's time": _step_times(rows),
        "Start-up, to the end of the first step": _grouped(rows, "startup_seconds", "seconds"),
        "A worker's peak memory": _grouped(rows, memory, "MiB", 2**-20),
    }
    for kind in ("weak", "strong"):
        if scaled := [row for row in rows if getattr(row, f"{kind}_scaling")]:
            chart = _grouped(scaled, f"{kind}_scaling", "efficiency, %", 100)
            found[f"{kind.title()} scaling"] = chart
    return found


def _grouped(rows: list[Row], field: str, unit: str, factor: float = 1) -> Markup:
    labels = list(dict.fromkeys(map(case_label, rows)))
    frameworks = list(dict.fromkeys(row.framework for row in rows))
    chart = Chart(height=1.3 + 0.26 * len(rows))
    height = 0.8 / len(frameworks)
    for index, framework in enumerate(frameworks):
        group = [row for row in rows if row.framework == framework]
        positions = [labels.index(case_label(row)) - 0.4 + (index + 0.5) * height for row in group]
        values = factor * np.array([getattr(row, field) for row in group])
        errors = None
        if field == "samples_per_second_median":
            bounds = [(row.samples_per_second_low, row.samples_per_second_high) for row in group]
            errors = abs(np.transpose(bounds) - values)
        color = _COLORS[index % len(_COLORS)]
        chart.axes.barh(positions, values, height, xerr=errors, label=framework, color=color)
    chart.axes.set_yticks(range(len(labels)), labels)
    return _finished(chart, unit)


def _step_times(rows: list[Row]) -> Markup:
    chart = Chart(height=1.3 + 0.26 * len(rows))
    left = np.zeros(len(rows))
    labels = [f"{row.framework}, {case_label(row)}" for row in rows]
    for part, color in (("input", "#f9ab00"), ("compute", "#9aa0a6"), ("communication", "#c5221f")):
        times = [getattr(row, f"{part}_ms") for row in rows]
        chart.axes.barh(labels, times, 0.7, left, label=part, color=color)
        left = left + times
    return _finished(chart, "ms")


def _finished(chart: Chart, unit: str) -> Markup:
    chart.axes.set_xlabel(unit)
    chart.axes.invert_yaxis()
    chart.figure.legend(loc="outside upper center", ncols=3)
    return chart.svg()
