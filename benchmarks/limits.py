"""What limits `mnist_cnn` on the CPU: TensorFlow's kernels, and Horovod's allreduce."""

import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from benchmarks.measuring import output_of
from benchmarks.release import twinrun
from benchmarks.tables import Target, print_table
from benchmarks.trials import Trials
from runners.experiment import cpu_has_bfloat16

_TRACED_STEPS = 30
_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def print_limits(trials: Trials) -> Iterable[Target]:
    precisions = ["float32", "bfloat16"] if cpu_has_bfloat16() else ["float32"]
    print_table(
        "tf's kernels in | ms a step | convolutions | matrix products | the rest",
        ((precision, *_kernels(precision)) for precision in precisions),
    )
    horovodrun = [sys.executable, "-m", "runners.launch.horovodrun", "--gloo"]
    launchers = {"Gloo": [*horovodrun, "--network-interface", "lo"]}
    if mpirun := shutil.which("mpirun.openmpi"):
        launchers["Open MPI"] = [mpirun]
    print_table(
        "transport | Horovod's cycle | to sum 4.8 MB | to sum one number",
        (
            (name, f"{cycle} ms", *_allreduce(launcher, cycle))
            for name, launcher in launchers.items()
            for cycle in (5, 1)
        ),
    )
    return ()


def _kernels(precision: str) -> list[str]:
    keys = "experiment=mnist_cnn", "framework=tf", f"precision={precision}", "layout.device=cpu"
    # With one thread no two kernels overlap, so their times add up.
    brief = "layout.threads=1", f"train.max_steps={_TRACED_STEPS + 4}", "eval.max_samples=1"
    with tempfile.TemporaryDirectory() as out:
        output_of(twinrun("run", *keys, *brief, "timeline=true", f"out={out}"))
        events = json.loads(Path(out, "timeline.json").read_text())["traceEvents"]
    microseconds = Counter[str]()
    for event in events:
        if event["ph"] == "X" and (kernel := re.fullmatch(r"[^:\s]+:(\w+)", event["name"])):
            op = kernel[1]
            microseconds[next((k for k in ("Conv2D", "MatMul") if k in op), "rest")] += event["dur"]
    total = microseconds.total()
    shares = (f"{microseconds[kind] / total:.0%}" for kind in ("Conv2D", "MatMul", "rest"))
    return [f"{total / _TRACED_STEPS / 1000:.0f}", *shares]


def _allreduce(launcher: list[str], cycle: int) -> list[str]:
    command = [*launcher, "-np", "2", sys.executable, "-m", "benchmarks.allreduce"]
    said = output_of(command, _AS_ROOT | {"HOROVOD_CYCLE_TIME": str(cycle)})
    return [f"{1000 * each:.1f} ms" for each in json.loads(said[said.rindex("[") :])]
