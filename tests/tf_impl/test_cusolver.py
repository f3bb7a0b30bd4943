"""An empty library stands in for pip's cuSOLVER, which only a GPU's environment has."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, needs
from tf_impl.cusolver import load_cusolver
from twinrun.shared.errors import InputError

WORKER = """
import ctypes
import sys
from pathlib import Path

from tf_impl.keras_version import activate

activate(int(sys.argv[1]))

from tensorflow.python.eager import context
from tf_impl.script import task
from tf_impl.strategies import horovod, mirrored, parameter_server
from twinrun.shared.config.schema import Config
from twinrun.shared.distributed.job import Job, Place

def by_name(self):
    ctypes.CDLL("libcusolver.so.11")  # As TensorFlow opens it when it first lists its devices.
    print(Path("/proc/self/maps").read_text())
    raise SystemExit

assert context.context()._physical_devices is None, "An import has listed them."
context.Context._initialize_physical_devices = by_name
task.observe(Job(task="script", config=Config(), folder=Path(), places=[Place(gpus=["0"])]), 0)
"""


@pytest.fixture
def library(tmp_path):
    """Where the package that is installed in `tmp_path` has its library."""
    record = tmp_path / "nvidia_cusolver_cu12-11.7.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: nvidia-cusolver-cu12\nVersion: 11.7\n")
    (tmp_path / "nvidia/cusolver/lib").mkdir(parents=True)
    return tmp_path / "nvidia/cusolver/lib/libcusolver.so.11"


@pytest.mark.parametrize("keras", ["3", "2"])
def test_it_is_loaded_before_anything_lists_the_devices(library, tmp_path, keras):
    needs(shutil.which("cc"), "a C compiler")
    compiler = "cc", "-shared", f"-Wl,-soname,{library.name}", "-xc", os.devnull, "-o", library
    subprocess.run(compiler, check=True)
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    ended = subprocess.run(
        [sys.executable, "-c", WORKER, keras], env=variables, capture_output=True, text=True
    )
    assert str(library) in ended.stdout, ended.stderr


def test_one_that_does_not_load_is_named(library, tmp_path, monkeypatch):
    library.write_text("damaged")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"libcusolver\.so\.11.*tensorflow\[and-cuda\]"):
        load_cusolver()
