"""The first release beside this checkout, and what the features since have cost a step."""

import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np

from benchmarks.measuring import output_of
from benchmarks.tables import Target, print_table, times
from benchmarks.trials import Trials
from runners.bench.estimates import Estimate

RELEASE = "ffcb931"
ROOT = Path(__file__).parents[1]
_STEPS = {"mnist_cnn": 45, "fashion_cnn": 25, "alexnet": 6}


@contextmanager
def checkouts() -> Iterator[dict[str, dict[str, str]]]:
    """For `then` and `now`, the variables under which Python imports that twinrun."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        roots = {"then": folder, "now": str(ROOT)}
        # As an installed package, each keeps its bytecode.
        yield {when: {"PYTHONPATH": roots[when], "PYTHONDONTWRITEBYTECODE": ""} for when in roots}


def twinrun(command: str, *keys: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"runners.{command}", *keys]


def cost_of_features(trials: Trials) -> Iterator[Target]:
    """Compares each run's quickest steps, since a busy host only ever adds to a step's time."""
    ratios: dict[tuple[str, str], list[float]] = {case: [] for case in trials.cases()}
    with checkouts() as variables:
        for case, found in ratios.items():
            for repeat in range(trials.config.bench.repeats):
                order = sorted(variables, reverse=repeat % 2 == 1)
                seconds = {when: _step_seconds(*case, variables[when]) for when in order}
                found.append(seconds["now"] / seconds["then"])
    pooled = Estimate.of([ratio for found in ratios.values() for ratio in found])
    rows = [(*case, times(Estimate.of(found))) for case, found in ratios.items()]
    print_table(
        f"model | framework | a step's time against {RELEASE}", [*rows, ("all", "", times(pooled))]
    )
    yield Target(f"a built-in experiment's step against {RELEASE}", pooled.median, most=1.03)


def _step_seconds(model: str, framework: str, variables: dict[str, str]) -> float:
    keys = f"experiment={model}", f"framework={framework}", f"train.max_steps={_STEPS[model]}"
    with tempfile.TemporaryDirectory() as out:
        rest = "layout.device=cpu", "eval.max_samples=1", f"out={out}"
        output_of(twinrun("run", *keys, *rest), variables)
        rows = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        elapsed = [row["seconds"] for row in rows if "eval" not in row]
    return float(np.quantile(np.diff(elapsed), 0.1))
