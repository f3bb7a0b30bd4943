"""Ways to run twinrun from a test."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from twinrun.shared.train.run_folder import load_tensors

ROOT = Path(__file__).parents[1]
PORTS, EXAMPLES = ROOT / "tests" / "ports", ROOT / "examples"
SCRIPTS = Path(sys.executable).parent
FRAMEWORKS = ("tf", "torch", "lightning")
SAMPLE = "data.name=mnist_sample"
SGD = "optimizer.name=sgd", "optimizer.lr=0.05"
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def twinrun(*arguments, status=0, launcher=(), env=None, cwd=None):
    """The real command, in a process of its own."""
    name, *rest = map(str, arguments)
    ended = subprocess.run(
        [*map(str, launcher), sys.executable, "-P", "-m", f"runners.{name}", *rest],
        capture_output=True,
        text=True,
        env=os.environ | AS_ROOT | (env or {}),
        cwd=cwd,
        timeout=900,
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def losses_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "eval" not in line]


def factory(key, file, name):
    return f"{key}={PORTS / file}.py:{name}"


def script(side, words):
    name, _, rest = words.partition(" ")
    data = ROOT / "shared" / "data" / "sample" / "mnist_sample.npz"
    return f"script.{side}={PORTS / 'scripts' / name}.py --data {data} {rest}"


def models(reference="net", candidate="Net", file="faithful"):
    return factory("model.tf", "originals", reference), factory("model.torch", file, candidate)


EXACT = SAMPLE, "precision=float64", "eval.max_samples=260"
SMALL = *models(), *EXACT, "train.batch_size=8", "train.max_steps=4"
ALIKE = *SMALL, "layout.threads=1"
"""For bit-equal losses under any launcher: the order of a sum follows the thread count."""
TINY = *models("tiny", "tiny"), SAMPLE, "eval.max_samples=100"


def assert_same_losses(folder, reference):
    np.testing.assert_allclose(losses_in(folder), losses_in(reference), rtol=1e-9, atol=0)
    evaluations = (result_in(each)["eval"].items() for each in (folder, reference))
    actual, expected = ({k: v for k, v in each if v is not None} for each in evaluations)
    assert actual == pytest.approx(expected, rel=1e-9)


def assert_same_weights(folder, reference):
    actual, expected = (load_tensors(each / "weights.safetensors") for each in (folder, reference))
    np.testing.assert_equal(actual, expected)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def until_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)))


@contextmanager
def started(*arguments, launcher=(), env=None):
    """`twinrun run`, in the background. `ended` waits for it."""
    command = psutil.Popen(
        [*map(str, [*launcher, sys.executable, "-P", "-m", "runners.run", *arguments])],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | AS_ROOT | (env or {}),
    )
    try:
        yield command
    finally:
        with suppress(psutil.NoSuchProcess):
            command.kill()
        command.communicate()


def ended(command, status):
    said = command.communicate(timeout=180)[0]
    assert command.returncode == status, said
    return said


def workers_of(command):
    """By rank."""
    found = {}
    for process in command.children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[1:4] == ["-P", "-m", "runners.worker"]:
                variables = process.environ()
                found[int(variables.get("TWINRUN_RANK") or variables["HOROVOD_RANK"])] = process
    return found


def needs(present, what):
    """CI installs everything, so there a test may not skip."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
