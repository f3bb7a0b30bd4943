"""Prints the tables of docs/writing-ports.md: the applications' ports, and a port's speed.

usage: python -m benchmarks.ports [speed] [APPLICATION ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import applications
from benchmarks.measuring import output_of

_PORT = sys.executable, "-m", "runners.port"
_SMALL = "train.batch_size=8", "train.max_steps=2"


def port_applications(names: list[str]) -> bool:
    """Says whether all passed."""
    print("| application | verdict | lines | seconds |\n| --- | --- | --- | --- |")
    verdicts = set()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            command = [*_PORT, f"model.tf={applications.__name__}:{name}", *_SMALL, f"out={folder}"]
            done = subprocess.run(command, capture_output=True, text=True)
            seconds = time.perf_counter() - began
            file = Path(folder, "result.json")
            result = json.loads(file.read_text()) if file.exists() else {}
        verdicts.add(verdict := result.get("verdict", "error"))
        print(f"| {name} | {verdict} | {result.get('lines', '')} | {seconds:.0f} |", flush=True)
        if done.returncode:
            print(done.stdout, done.stderr, file=sys.stderr)
    return verdicts <= {"pass"}


def time_the_cnn() -> None:
    with tempfile.TemporaryDirectory() as folder:
        output_of([*_PORT, "experiment=quickstart", f"out={folder}"])
        ratios = json.loads(output_of([sys.executable, "-m", "benchmarks.ported_cnn", folder]))
    print(
        f"The ported mnist_cnn trains at {median(ratios):.2f}x the speed of one written by hand "
        f"({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} pairs)."
    )


def main(arguments: list[str]) -> int:
    if not arguments or "speed" in arguments:
        time_the_cnn()
    names = [name for name in arguments or applications.SIZES if name != "speed"]
    return int(bool(names) and not port_applications(names))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
