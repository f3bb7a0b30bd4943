"""A benchmark's result, with a row for each framework and configuration."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from runners.bench.estimates import Estimate
from runners.bench.sweep import Case
from runners.launch.launcher import JobResult
from twinrun.shared.config.schema import Framework
from twinrun.shared.train.results import Performance, Provenance, ResultHeader

Key = tuple[Case, Framework]
Measurements = dict[Key, list[JobResult[Performance]]]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One framework in one configuration: a line of `bench.csv`. Figures are medians."""

    framework: str
    workers: int
    batch_size: int
    precision: str
    parity: str
    repeats: int
    samples_per_second_median: float
    samples_per_second_low: float
    samples_per_second_high: float
    samples_per_second_confidence: float
    ratio: float | None
    """Throughput relative to the reference framework's."""
    ratio_low: float | None
    ratio_high: float | None
    comparison: str | None
    input_ms: float
    compute_ms: float
    communication_ms: float
    weak_scaling: float | None
    strong_scaling: float | None
    startup_seconds: float
    first_step_seconds: float
    peak_memory_bytes: int | float
    peak_device_bytes: int | float | None
    threads: int
    cores_bound: bool
    device: str
    transport: str
    batches_made_on: str
    execution: str | None = None


@dataclass(frozen=True, kw_only=True)
class BenchResult(ResultHeader):
    """The `result.json` of `twinrun bench`. `findings` has the checks that did not pass."""

    frameworks: list[Framework]
    rows: list[Row]
    findings: list[str]
    failures: list[str]
    warnings: list[str]
    environments: dict[str, Provenance]


def rows_of(
    measurements: Measurements, parity: dict[Key, str], reference: Framework, backward_passes: int
) -> Iterator[Row]:
    rates = {key: [m.reply.samples_per_second for m in each] for key, each in measurements.items()}
    fewest = min(case.workers for case, _ in measurements)

    def efficiency(case: Case, base: Case | None, framework: Framework) -> float | None:
        if base is None or case.workers == fewest or (base, framework) not in rates:
            return None
        speedup = Estimate.of_ratios(rates[case, framework], rates[base, framework]).median
        return speedup * fewest / case.workers

    for (case, framework), jobs in measurements.items():
        replies = [job.reply for job in jobs]
        rate = Estimate.of(rates[case, framework])
        failed = parity.get((case, framework)) == "fail"
        ratio = None
        if not failed and framework != reference and (case, reference) in rates:
            ratio = Estimate.of_ratios(rates[case, framework], rates[case, reference])
        step_ms = 1000 * case.workers * case.batch_size * backward_passes / rate.median
        input_share = median(each.input_share or 0.0 for each in replies)
        communication_share = median(each.communication_share or 0.0 for each in replies)
        yield Row(
            framework=framework,
            **case._asdict(),
            parity=parity.get((case, framework), "not checked"),
            repeats=len(jobs),
            **{f"samples_per_second_{name}": value for name, value in vars(rate).items()},
            ratio=ratio.median if ratio else None,
            ratio_low=ratio.low if ratio else None,
            ratio_high=ratio.high if ratio else None,
            comparison=ratio.against_one() if ratio else "not ranked" if failed else None,
            input_ms=step_ms * input_share,
            compute_ms=step_ms * (1 - input_share - communication_share),
            communication_ms=step_ms * communication_share,
            weak_scaling=efficiency(case, case._replace(workers=fewest), framework),
            strong_scaling=efficiency(case, case.strong_base(fewest), framework),
            startup_seconds=median(each.startup_seconds for each in replies),
            first_step_seconds=median(each.first_step_seconds for each in replies),
            peak_memory_bytes=median(each.peak_memory_bytes for each in replies),
            peak_device_bytes=median(each.peak_device_bytes or 0 for each in replies) or None,
            threads=jobs[0].layout.threads,
            cores_bound=jobs[0].layout.cores_bound,
            device=jobs[0].layout.device,
            transport=replies[0].transport,
            batches_made_on=replies[0].batches_made_on,
            execution=replies[0].execution,
        )


def table(result: BenchResult) -> list[list[str]]:
    """A header and the rows as text, for the terminal and the report."""

    def cells(row: Row) -> dict[str, str]:
        low, high = row.samples_per_second_low, row.samples_per_second_high
        ratio = f"{row.ratio:.2f}x, " if row.ratio else ""
        parts = row.input_ms, row.compute_ms, row.communication_ms
        scaling = row.weak_scaling, row.strong_scaling
        return {
            "framework": row.framework,
            "layout": case_label(row),
            "step": row.execution or "-",
            "parity": "FAILED" if row.parity == "fail" else row.parity,
            "samples/s": f"{row.samples_per_second_median:,.0f} ({low:,.0f}-{high:,.0f})",
            f"against {result.frameworks[0]}": ratio + (row.comparison or "-"),
            "in+compute+comm., ms": " + ".join(f"{part:.1f}" for part in parts),
            "weak/strong": "/".join(f"{each:.0%}" if each else "-" for each in scaling),
            "start-up": f"{row.startup_seconds - row.first_step_seconds:.1f} s",
            "1st step": f"{row.first_step_seconds:.1f} s",
            "memory": f"{(row.peak_device_bytes or row.peak_memory_bytes) / 2**20:,.0f} MiB",
        }

    return [list(cells(result.rows[0])), *(list(cells(row).values()) for row in result.rows)]


def case_label(case: Case | Row) -> str:
    return f"{case.workers} x {case.batch_size}, {case.precision}"


def unequal_settings(rows: list[Row]) -> list[str]:
    """Warns of whatever differed between the frameworks in one case, and could explain a ratio."""
    warnings = []
    for name in ("threads", "cores_bound", "device", "batches_made_on"):
        for label in dict.fromkeys(map(case_label, rows)):
            values = {row.framework: getattr(row, name) for row in rows if case_label(row) == label}
            if len(set(values.values())) > 1:
                each = ", ".join(f"{value} for {framework}" for framework, value in values.items())
                warnings.append(f"At {label}, {name} differs: {each}.")
    return warnings


def execution_notes(measurements: Measurements) -> list[str]:
    """Says which frameworks did not run as `capture` or `compile` asked."""
    notes = ((name, jobs[0].reply.execution_note) for (_, name), jobs in measurements.items())
    return [f"{name}: {note}" for name, note in dict.fromkeys(notes) if note]


def as_csv(rows: list[Row]) -> str:
    """The rows as CSV. It holds no text from the user, so no cell can be a formula."""
    writer = csv.DictWriter(text := io.StringIO(), vars(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(vars, rows))
    return text.getvalue()
