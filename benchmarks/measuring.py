"""One measurement of twinrun or of a stock script, each in a fresh process."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.stock import StockPerformance
from runners.experiment import Experiment
from runners.launch.launcher import Launcher
from twinrun.shared.config.loading import load
from twinrun.shared.distributed.rank import RankInfo
from twinrun.shared.records import from_json
from twinrun.shared.train.results import Performance

_SCRIPTS = {"tf": "keras", "torch": "torch", "lightning": "lightning"}
_IMPORTS = {"tf": "tensorflow, keras", "torch": "torch", "lightning": "lightning"}


def measure_twinrun(*keys: str) -> Performance:
    config = load(keys)
    launcher = Launcher(RankInfo())
    experiment = Experiment.ready(config, [config.framework], launcher)
    with tempfile.TemporaryDirectory() as folder:
        return launcher.run(experiment.job("time", config, Path(folder)), Performance).reply


def measure_stock(*keys: str) -> StockPerformance:
    """Runs the framework's stock script, and returns its slowest worker's figures."""
    config = load(keys)
    workers = config.layout.workers
    variables = {}
    command = [sys.executable, "-m", f"benchmarks.stock_{_SCRIPTS[config.framework]}", *keys]
    if workers > 1 and config.framework != "lightning":
        layout = ["--gloo", "-np", str(workers), "--network-interface", "lo"]
        command = [sys.executable, "-m", "runners.launch.horovodrun", *layout, *command]
    if config.layout.threads:
        variables["OMP_NUM_THREADS"] = str(config.layout.threads)
    if config.layout.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    lines = re.findall(r'\{"samples.*?\}', output_of(command, variables))
    reports = (from_json(StockPerformance, json.loads(line)) for line in lines)
    return min(reports, key=lambda each: each.samples_per_second)


def import_seconds(framework: str) -> float:
    script = f"import os, {_IMPORTS[framework]}; os._exit(0)"
    began = time.perf_counter()
    output_of([sys.executable, "-c", script])
    return time.perf_counter() - began


def output_of(command: list[str], variables: dict[str, str] | None = None) -> str:
    ended = subprocess.run(
        command, env=os.environ | (variables or {}), capture_output=True, text=True
    )
    if ended.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{ended.stderr[-3000:]}")
    return ended.stdout
