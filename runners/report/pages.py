"""Fills the reports' templates. Everything but the charts' SVG is escaped."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib import rc_context

from runners.bench.summary import BenchResult
from runners.bench.summary import table as bench_table
from runners.check.result import CheckedPort, CheckResult
from runners.compare.criteria import Runs
from runners.compare.result import CompareResult
from runners.compare.summary import same_steps, table
from runners.report import bench_charts, charts
from twinrun.shared.config.loading import title, to_yaml
from twinrun.shared.config.schema import Config
from twinrun.shared.files import write_text
from twinrun.shared.parity.measures import Measure, worst_by
from twinrun.shared.parity.tolerances import SAFETY
from twinrun.shared.parity.tracer import GRADIENT_SCALE
from twinrun.shared.records import to_json
from twinrun.shared.train import run_folder

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("runners.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_compare_report(folder: Path, config: Config, runs: Runs, result: CompareResult) -> None:
    with rc_context(charts.STYLE):
        curves = _curves(runs)
        rates = {label: each.samples_per_second for label, each in result.runs.items()}
        waits = {label: each.startup_seconds for label, each in result.runs.items()}
        speed = {
            "Steady throughput": charts.bars(rates, "samples a second", "{:,.0f}"),
            "Start-up, to the end of the first step": charts.bars(waits, "seconds", "{:.1f}"),
        }
        shares = {label: each.communication_share for label, each in result.runs.items()}
        if waiting := {label: 100 * share for label, share in shares.items() if share}:
            speed["Communication"] = charts.bars(waiting, "% of a step spent waiting", "{:.1f}")
    sides = {label: to_json(each[0].result) for label, each in runs.items()}
    notes = dict.fromkeys(note for each in runs.values() for note in each[0].result.notes)
    values = {"table": table(result), "curves": curves, "speed": speed, "notes": notes}
    _write(folder, config, to_json(result), sides, **values)


def write_check_report(folder: Path, config: Config, result: CheckResult) -> None:
    measures = {name: _in_users_names(port) for name, port in result.ports.items()}
    with rc_context(charts.STYLE):
        maps = {name: charts.ratios(each, result.steps) for name, each in measures.items()}
    worst = {name: worst_by(each, lambda m: (m.stage, m.name)) for name, each in measures.items()}
    saved = to_json(result)
    sides = {result.frameworks[0]: saved["reference"], **saved["ports"]}
    _write(
        folder, config, saved, sides, maps=maps, worst=worst, safety=SAFETY, scale=GRADIENT_SCALE
    )


def write_bench_report(folder: Path, config: Config, result: BenchResult) -> None:
    with rc_context(charts.STYLE):
        plots = bench_charts.plots(result.rows)
    saved = to_json(result)
    _write(folder, config, saved, saved["environments"], table=bench_table(result), plots=plots)


def _curves(runs: Runs) -> dict[str, Markup]:
    classifies = next(iter(runs.values()))[0].result.eval.accuracy is not None
    measure = "accuracy" if classifies else "loss"
    several = len(runs) > 1 and same_steps(*runs.values())
    curves = {"Training loss": charts.training_loss(runs)}
    if several:
        curves["Difference in training loss"] = charts.loss_difference(runs)
    curves[f"Evaluation {measure}"] = charts.evaluation(runs, measure, "step")
    if several:
        difference = charts.evaluation(runs, measure, "step", relative=True)
        curves[f"Difference in evaluation {measure}"] = difference
    if classifies:
        curves["Training accuracy"] = charts.training_accuracy(runs)
    curves[f"Evaluation {measure} against time"] = charts.evaluation(runs, measure, "seconds")
    return curves


def _in_users_names(port: CheckedPort) -> list[Measure]:
    titles = {layer.name: layer.title for layer in port.layers}
    return [replace(each, layer=titles.get(each.layer, each.layer)) for each in port.measures]


def _write(
    folder: Path, config: Config, result: dict[str, Any], sides: dict[str, Any], **values: Any
) -> None:
    """Renders the command's template. `result` and each framework's entry in `sides` are JSON."""
    facts = {label: _facts(side) for label, side in sides.items()}
    names = dict.fromkeys(name for each in facts.values() for name in each)
    rows = [[name, *(each.get(name, "-") for each in facts.values())] for name in names]
    page = _TEMPLATES.get_template(f"{result['command']}.html").render(
        config=config,
        title=title(config),
        yaml=to_yaml(config),
        result=result,
        environment=[["", *facts], *rows],
        **values,
    )
    write_text(folder / run_folder.REPORT, page)


def _facts(side: dict[str, Any]) -> dict[str, Any]:
    """One framework's column of the table of layout and versions."""
    layout = {k: side[k] for k in ("workers", "threads", "launcher", "transport") if k in side}
    machine = side["hardware"]
    hardware = {"cpu": f"{machine['cpu']}, {machine['cores']} cores"}
    if gpu := side.get("gpu"):
        hardware["gpu"] = gpu["name"] + (", shared" if gpu["shared"] else "")
    if "batches_made_on" in side:
        hardware["batches and masks made on"] = side["batches_made_on"]
    return layout | hardware | side["versions"] | {"data": side["data_sha256"][:16]}
