"""Kills each main framework's job ten times, and checks that it ends like an unbroken run.

usage: python -m benchmarks.soak
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from twinrun.shared.train import checkpoints, run_folder
from twinrun.shared.train.run_folder import Run, load_tensors

FRAMEWORKS = ("tf", "torch", "lightning")
JOB = (
    *("experiment=alexnet_small", "data.name=mnist_sample", "eval.max_samples=100"),
    *("layout.workers=2", "train.batch_size=4", "train.max_steps=200", "train.checkpoint_every=3"),
)
MOMENTS = ("in a step",) * 5 + ("in a checkpoint",) * 4 + ("in start-up",)


def start(*keys: str) -> psutil.Popen:
    command = [sys.executable, "-m", "runners.run", *keys]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait_for(condition: Callable[[], object], job: psutil.Popen) -> None:
    while not condition():
        if job.poll() is not None:
            sys.exit(f"The job ended with status {job.returncode} before it was killed.")
        time.sleep(0.001)


def workers_of(job: psutil.Popen) -> list[psutil.Process]:
    children = job.children(recursive=True)
    return [each for each in children if each.cmdline()[2:4] == ["-m", "runners.worker"]]


def frozen_while_writing(workers: list[psutil.Process], out: Path) -> bool:
    """Suspends the workers if a checkpoint is being written, and says whether it still is."""

    def writing() -> bool:
        return any((out / run_folder.CHECKPOINTS).glob(".*/*"))

    if not writing():
        return False
    for worker in workers:
        worker.suspend()
    time.sleep(0.05)
    if writing():
        return True
    for worker in workers:
        worker.resume()
    return False


def kill(job: psutil.Popen, out: Path, moment: str, rng: random.Random) -> None:
    if moment == "in start-up":
        time.sleep(rng.uniform(0.2, 2.5))
        job.kill()
        return
    before = checkpoints.in_folder(out)[-1:]
    wait_for(lambda: checkpoints.in_folder(out)[-1:] > before, job)
    time.sleep(rng.uniform(0, 0.3))
    workers = workers_of(job)

    if moment == "in a checkpoint":
        wait_for(lambda: frozen_while_writing(workers, out), job)
    for victim in workers if moment == "in a checkpoint" else [rng.choice([job, *workers])]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()


def soak(framework: str, folder: Path, rng: random.Random) -> bool:
    whole, killed = folder / "whole", folder / "killed"
    keys = f"framework={framework}", *JOB
    start(*keys, f"out={whole}").wait()
    job = start(*keys, f"out={killed}")
    steps = []
    for moment in (MOMENTS[0], *rng.sample(MOMENTS[1:], len(MOMENTS) - 1)):
        kill(job, killed, moment, rng)
        job.wait()
        steps.append(checkpoints.Checkpoint.open(checkpoints.in_folder(killed)[-1]).state.step)
        job = start(f"resume={killed}")
    job.wait()
    resumed, reference = (load_tensors(each / run_folder.WEIGHTS) for each in (killed, whole))
    losses = [[line.loss for line in Run.open(each).steps] for each in (killed, whole)]
    same_weights = all(np.array_equal(resumed[name], reference[name]) for name in reference)
    same = losses[0] == losses[1] and same_weights
    print(f"{framework}: {dict(Counter(MOMENTS))}, resumed from {steps}, the same: {same}")
    return same


def main() -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        passed = [soak(name, Path(folder, name), rng) for name in FRAMEWORKS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
