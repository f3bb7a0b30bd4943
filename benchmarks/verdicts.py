"""The time and memory of `twinrun check`, against the first release and against plain imports."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.measuring import import_seconds
from benchmarks.release import RELEASE, ROOT, checkouts, twinrun
from benchmarks.tables import Target, print_table
from benchmarks.trials import Trials
from twinrun.shared.errors import ExitStatus

_MEMORY_INTERVAL_SECONDS = 0.2


class Cost(NamedTuple):
    """A command's time, and the most resident memory that its processes had together."""

    seconds: float
    peak_bytes: float


class Case(NamedTuple):
    """The keys of a check, and the status that it must end with."""

    keys: list[str]
    repeats: int = 1
    status: ExitStatus = ExitStatus.OK


def time_to_a_verdict(trials: Trials) -> Iterator[Target]:
    costs: dict[str, dict[str, list[Cost]]] = {}
    imports = []
    with checkouts() as variables, tempfile.TemporaryDirectory() as folder:
        for name, case in _cases(Path(folder), trials.config.bench.repeats).items():
            keys = *case.keys, "layout.device=cpu", f"out={folder}/out", "overwrite=true"
            costs[name] = {when: [] for when in variables}
            if name == "small":  # Once untimed, to prepare the data and the bytecode.
                for each in variables.values():
                    _cost_of(twinrun("check", *keys), each, case.status)
            for repeat in range(case.repeats):
                for when in sorted(variables, reverse=repeat % 2 == 1):
                    cost = _cost_of(twinrun("check", *keys), variables[when], case.status)
                    costs[name][when].append(cost)
                if name == "small":
                    imports.append(import_seconds("tf") + import_seconds("torch"))
    then, now = (
        {name: Cost(*map(median, zip(*each[when], strict=True))) for name, each in costs.items()}
        for when in ("then", "now")
    )
    print_table(
        f"check | time | at {RELEASE} | memory | at {RELEASE}",
        (
            (
                name,
                *(f"{each[name].seconds:.1f} s" for each in (now, then)),
                *(f"{each[name].peak_bytes / 1e9:.1f} GB" for each in (now, then)),
            )
            for name in costs
        ),
    )
    print(f"Importing Keras and then torch takes {median(imports):.1f} s.\n")
    pairs = zip(costs["small"]["now"], imports, strict=True)
    against_imports = median(cost.seconds / seconds for cost, seconds in pairs)
    yield Target("a small model's check, against those imports", against_imports, most=1)
    for name in ("MobileNetV2", "ResNet50, refused"):
        speed_up = then[name].seconds / now[name].seconds
        yield Target(f"the speed of the check of {name}, against {RELEASE}", speed_up, least=3)
    memory = now["alexnet"].peak_bytes / then["alexnet"].peak_bytes
    yield Target(f"the memory of alexnet's check, against {RELEASE}", memory, most=0.5)


def _cases(folder: Path, repeats: int) -> dict[str, Case]:
    with np.load(ROOT / "shared" / "data" / "sample" / "mnist_sample.npz") as digits:
        images = np.pad(digits["x_train"][:1000], ((0, 0), (2, 2), (2, 2)))
        np.savez(folder / "rgb.npz", x=images[..., None].repeat(3, -1), y=digits["y_train"][:1000])
    sample = "data.name=mnist_sample"
    rgb = f"data.path={folder / 'rgb.npz'}"

    def pair(name: str) -> list[str]:
        file = ROOT / "benchmarks" / "pairs.py"
        models = f"model.tf={file}:{name}_keras", f"model.torch={file}:{name}_torch"
        return [*models, "train.batch_size=32"]

    return {
        "small": Case([*pair("small"), sample], repeats),
        "mnist_cnn": Case(["experiment=mnist_cnn", sample]),
        "MobileNetV2": Case([*pair("mobilenet"), rgb]),
        "ResNet50, refused": Case([*pair("resnet"), rgb], status=ExitStatus.BAD_INPUT),
        # Its second step holds all that any later one does.
        "alexnet": Case(["experiment=alexnet", sample, "train.max_steps=2"]),
    }


def _cost_of(command: list[str], variables: dict[str, str], status: ExitStatus) -> Cost:
    peak = 0
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as said:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=said, stderr=said)
        while process.returncode is None:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                parent = psutil.Process(process.pid)
                tree = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in tree))
                process.wait(_MEMORY_INTERVAL_SECONDS)
        seconds = time.perf_counter() - began
        if process.returncode != status:
            said.seek(0)
            raise RuntimeError(
                f"{' '.join(command)} exited with {process.returncode}:\n{said.read()}"
            )
    return Cost(seconds, peak)
