"""What a benchmark's measurements say: a row for each framework and configuration."""

import csv
import io
from dataclasses import asdict
from statistics import median
from typing import Any

from runners.bench.estimates import Estimate
from runners.bench.sweep import Case
from twinrun.shared.config.schema import Framework

Measurements = dict[tuple[Case, Framework], list[dict[str, Any]]]
Row = dict[str, Any]
_MEDIANS = ("startup_seconds", "first_step_seconds", "peak_memory_bytes", "peak_device_bytes")
_SETTINGS = ("threads", "cores_bound", "device", "transport", "batches_made_on")


def rows_of(
    measurements: Measurements,
    parity: dict[tuple[Case, Framework], str],
    reference: Framework,
    backward_passes: int,
) -> list[Row]:
    rates = {key: [m["samples_per_second"] for m in each] for key, each in measurements.items()}
    fewest = min(case.workers for case, _ in measurements)
    rows = []
    for (case, framework), each in measurements.items():
        own, verdict = rates[case, framework], parity[case, framework]
        rate = Estimate.of(own)
        step_ms = 1000 * case.workers * case.batch_size * backward_passes / rate.median
        fed, waited = (median(m[f"{p}_share"] for m in each) for p in ("input", "communication"))
        row = {"framework": framework, **case._asdict(), "parity": verdict, "repeats": len(own)}
        row |= {f"samples_per_second_{name}": value for name, value in asdict(rate).items()}
        row |= dict.fromkeys(("ratio", "ratio_low", "ratio_high", "comparison"))
        if verdict == "fail":
            row["comparison"] = "not ranked"
        elif framework != reference and (case, reference) in rates:
            ratio = Estimate.of_ratios(own, rates[case, reference])
            row |= {"ratio": ratio.median, "ratio_low": ratio.low, "ratio_high": ratio.high}
            row["comparison"] = ratio.against_one()
        row |= {
            "input_ms": step_ms * fed,
            "compute_ms": step_ms * (1 - fed - waited),
            "communication_ms": step_ms * waited,
        }
        for kind, base in (("weak", case.weak_base(fewest)), ("strong", case.strong_base(fewest))):
            theirs = rates.get((base, framework)) if base and case.workers > fewest else None
            speedup = Estimate.of_ratios(own, theirs).median if theirs else None
            row[f"{kind}_scaling"] = speedup and speedup * fewest / case.workers
        row |= {name: each[0][name] and median(m[name] for m in each) for name in _MEDIANS}
        rows.append(row | {name: each[0][name] for name in _SETTINGS})
    return rows


def table(rows: list[Row], reference: Framework) -> list[list[str]]:
    def shown(row: Row) -> dict[str, str]:
        low, high = row["samples_per_second_low"], row["samples_per_second_high"]
        ratio = f"{row['ratio']:.2f}x, " if row["ratio"] else ""
        parts = (row[f"{part}_ms"] for part in ("input", "compute", "communication"))
        scaling = (row[f"{kind}_scaling"] for kind in ("weak", "strong"))
        memory = row["peak_device_bytes"] or row["peak_memory_bytes"]
        return {
            "framework": row["framework"],
            "layout": case_label(row),
            "parity": "FAILED" if row["parity"] == "fail" else row["parity"],
            "samples/s": f"{row['samples_per_second_median']:,.0f} ({low:,.0f}-{high:,.0f})",
            f"against {reference}": ratio + (row["comparison"] or "-"),
            "in+compute+comm., ms": " + ".join(f"{part:.1f}" for part in parts),
            "weak/strong": "/".join(f"{each:.0%}" if each else "-" for each in scaling),
            "start-up": f"{row['startup_seconds'] - row['first_step_seconds']:.1f} s",
            "1st step": f"{row['first_step_seconds']:.1f} s",
            "memory": f"{memory / 2**20:,.0f} MiB",
        }

    return [list(shown(rows[0])), *(list(shown(row).values()) for row in rows)]


def case_label(row: Row) -> str:
    return f"{row['workers']} x {row['batch_size']}, {row['precision']}"


def unequal_settings(rows: list[Row]) -> list[str]:
    warnings = []
    for name in ("threads", "cores_bound", "device", "batches_made_on"):
        for label in dict.fromkeys(map(case_label, rows)):
            values = {row["framework"]: row[name] for row in rows if case_label(row) == label}
            if len(set(values.values())) > 1:
                each = ", ".join(f"{value} for {framework}" for framework, value in values.items())
                warnings.append(f"At {label}, {name} differs: {each}.")
    return warnings


def as_csv(rows: list[Row]) -> str:
    """No text of the user's is in it, so none can become a spreadsheet's formula."""
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
