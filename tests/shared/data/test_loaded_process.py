"""A `data.load` function runs in a process of its own, with real frameworks."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest

from runners.launch.agent import Agent
from tests.support import started, until_gone, wait_until
from twinrun._commands import _as_arguments
from twinrun.shared.config.loading import load_settings
from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.prepare import prepare
from twinrun.shared.errors import InputError

DRAWS = """
open("calls", "a").write("call ")
print("chatter")
x = [np.random.rand(9), np.array([random.random() + hash("a") % 9 for _ in range(9)])]
return dict(x=x, y=np.load("y.npy"))
"""


@pytest.fixture
def loader(tmp_path, monkeypatch):
    """Writes a function with that body, and returns the value of `data.load` that names it."""
    monkeypatch.chdir(tmp_path)
    np.save("y.npy", np.arange(9))

    def loader(body):
        head = "import os, random, sys\nimport numpy as np\ndef data():\n"
        (tmp_path / "load.py").write_text(head + textwrap.indent(body, "    "))
        return f"{tmp_path}/load.py:data"

    return loader


def test_it_is_seeded_quiet_and_stored_by_content(loader, capfd):
    config = DataConfig(load=loader(DRAWS), name="mnist")
    folder = prepare(config)
    assert prepare(config) == folder
    dataset = Dataset.open(folder)
    assert (dataset.kind, dataset.offset, dataset.scale) == ("loaded", 0, 1)
    assert isinstance(dataset.train.inputs[1].base, np.memmap)
    np.save("y.npy", np.arange(9) + 1)
    assert Dataset.open(prepare(config)).sha256 != dataset.sha256
    assert capfd.readouterr() == ("", "")


def test_it_ends_with_a_command_that_is_killed(loader, tmp_path):
    load = loader('import time\nprint(os.getpid(), file=open("pid", "w"))\ntime.sleep(600)')
    pid = tmp_path / "pid"
    with started("framework=torch", f"data.load={load}", "out=run"):
        child = psutil.Process(int(wait_until(lambda: pid.exists() and pid.read_text())))
    until_gone([child])


def test_a_hosts_agents_run_it_once_in_the_users_folder(loader, tmp_path, monkeypatch):
    (setting,) = _as_arguments({"data": {"load": loader(DRAWS)}})
    config = load_settings(dict([setting.split("=", 1)]), None)
    monkeypatch.chdir(tmp_path.parent)
    first = Agent().fingerprint(config, [], "not in the cache", tmp_path)
    assert Agent().fingerprint(config, [], first["the data's hash"], tmp_path) == first
    assert (tmp_path / "calls").read_text() == "call "


def test_the_interpreter_that_has_its_modules_runs_it(loader, tmp_path):
    (tmp_path / "only_here").mkdir()
    (tmp_path / "only_here" / "rare.py").write_text("X = [[1.0], [2.0]]")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH=only_here:$PYTHONPATH exec {sys.executable} "$@"')
    python.chmod(0o755)
    config = DataConfig(load=loader("import rare\nreturn dict(x=rare.X)"))
    assert len(Dataset.open(prepare(config, torch_python=str(python))).train) == 1
    with pytest.raises(InputError, match=r"(?s)In absent: .*No module named 'rare'.*Install"):
        prepare(config, tf_python="absent")


STALLS = """
from twinrun.shared.data.loaded import streams
streams.MAX_SECONDS = 1
return dict(x=filter(None, iter(int, 1)))
"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r'(?s)raised:.*load.py", line 4.*ZeroDivisionError'),
        ("return dict(x=(1 / 0 for _ in 'a'))", r'(?s)Reading the data.*load.py", line 4'),
        ("print('goodbye'); os._exit(0)", r"(?s)exited with status 0.*goodbye"),
        ("os.kill(os.getpid(), 9)", r"was killed \(SIGKILL\)"),
        (STALLS, "had not ended after"),
    ],
    ids=["raises", "raises as it is read", "exits", "is killed", "stalls"],
)
def test_a_function_that_fails(loader, body, message):
    with pytest.raises(InputError, match=message):
        prepare(DataConfig(load=loader(body)))


@pytest.mark.parametrize(
    "keys",
    [
        {"path": "a.npz"},
        {"shape": (2,)},
        {"label": "y"},
        {"normalize": "none"},
        {"inputs": "image"},
    ],
)
def test_keys_for_files_are_refused(loader, refusal, keys):
    assert f"data.{next(iter(keys))}" in refusal(load=loader("pass"), **keys)


def test_a_bad_reference_is_refused(refusal):
    assert "file.py:function" in refusal(load="load.py")
    assert "no file" in refusal(load="absent.py:data")


@pytest.mark.parametrize("framework", ["tf", "torch"])
def test_the_frameworks_data_sets(framework):
    script = Path(__file__).with_name("framework_streams.py")
    done = subprocess.run([sys.executable, script, framework], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
