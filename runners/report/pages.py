"""Fills the reports' templates. Everything but the charts' SVG is escaped."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import jinja2

from runners.bench.summary import BenchResult
from runners.bench.summary import table as bench_table
from runners.check.result import CheckedPort, CheckResult
from runners.compare.criteria import Runs
from runners.compare.result import CompareResult
from runners.compare.summary import table
from runners.report import charts
from runners.report.samples import first_samples
from twinrun.shared.config.loading import title, to_yaml
from twinrun.shared.config.schema import Config
from twinrun.shared.files import write_text
from twinrun.shared.parity.measures import Measure, worst_by
from twinrun.shared.parity.scripts.pools import Pool
from twinrun.shared.parity.sides import Pair
from twinrun.shared.parity.tolerances import NOISE_FACTOR
from twinrun.shared.parity.tracing.tracer import GRADIENT_SCALE
from twinrun.shared.train import run_folder
from twinrun.shared.train.results import Layout, Performance, Provenance, ResultHeader

_Sides = Mapping[str, Provenance]
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("runners.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_compare_report(folder: Path, config: Config, runs: Runs, result: CompareResult) -> None:
    sides = {label: each[0].result for label, each in runs.items()}
    notes = dict.fromkeys(note for side in sides.values() for note in side.notes)
    plots = {"curves": charts.convergence(runs), "speed": charts.speed(result)}
    _write(folder, config, result, sides, table=table(result), notes=notes, **plots)


def write_check_report(
    folder: Path, config: Config, result: CheckResult, samples: Pair[Pool] | None = None
) -> None:
    measures = {name: _in_users_names(port) for name, port in result.ports.items()}
    maps = {name: charts.ratios(each, result.steps) for name, each in measures.items()}
    worst = {name: worst_by(each, lambda m: (m.stage, m.name)) for name, each in measures.items()}
    sides: _Sides = {result.frameworks[0]: result.reference} | dict(result.ports)
    shown = first_samples(samples) if samples else None
    method = {"noise_factor": NOISE_FACTOR, "scale": GRADIENT_SCALE}
    _write(folder, config, result, sides, maps=maps, worst=worst, samples=shown, **method)


def write_bench_report(folder: Path, config: Config, result: BenchResult) -> None:
    plots = charts.benchmark(result.rows)
    _write(folder, config, result, result.environments, table=bench_table(result), plots=plots)


def _in_users_names(port: CheckedPort) -> list[Measure]:
    titles = {layer.name: layer.title for layer in port.layers}
    return [replace(each, layer=titles.get(each.layer, each.layer)) for each in port.measures]


def _write(
    folder: Path, config: Config, result: ResultHeader, sides: _Sides, **values: object
) -> None:
    """Renders the command's template, which may use `values`."""
    facts = {label: _facts(side) for label, side in sides.items()}
    names = dict.fromkeys(name for each in facts.values() for name in each)
    rows = [[name, *(each.get(name, "-") for each in facts.values())] for name in names]
    page = _TEMPLATES.get_template(f"{result.command}.html").render(
        config=config,
        title=title(config),
        yaml=to_yaml(config),
        result=result,
        environment=[["", *facts], *rows],
        **values,
    )
    write_text(folder / run_folder.REPORT, page)


def _facts(side: Provenance) -> dict[str, object]:
    """One framework's column of the table of layout and versions."""
    layout = ("workers", "threads", "launcher", "transport")
    facts = {name: getattr(side, name) for name in layout if hasattr(side, name)}
    facts["cpu"] = f"{side.hardware.cpu}, {side.hardware.cores} cores"
    if isinstance(side, Layout) and side.gpu:
        facts["gpu"] = side.gpu.name + (", shared" if side.gpu.shared else "")
    if isinstance(side, Performance):
        facts["batches and masks made on"] = side.batches_made_on
        facts["step"] = side.execution or "not recorded"
    return facts | side.versions | {"data": side.data_sha256[:16]}
