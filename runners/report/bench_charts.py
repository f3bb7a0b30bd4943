"""A benchmark's charts. They leave out what failed its parity check."""

import numpy as np
from markupsafe import Markup

from runners.bench.summary import Row, case_label
from runners.report.charts import COLORS, Chart


def plots(rows: list[Row]) -> dict[str, Markup]:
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
        color = COLORS[index % len(COLORS)]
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
