"""Written ports train as Keras does, with no twinrun, and so no checker, in either process."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from runners.port.folder import write_folder
from runners.port.source import source_of
from twinrun.shared.config.command_line import CommandLine
from twinrun.shared.config.loading import load_settings

WRITTEN = Path(__file__).parents[2] / "ports" / "written"


def keys_of(module, table):
    """Read without importing Keras."""
    tree = ast.parse((WRITTEN / f"{module}.py").read_text())
    (found,) = (
        x for x in tree.body if isinstance(x, ast.Assign) and ast.unparse(x.targets) == table
    )
    return [f"{module}:{key.value}" for key in found.value.keys]


MODELS = "transformer resnet fine_tuning several channels_first in_tensorflow every_loss"
SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", "10")))
FACTORIES = [
    *keys_of("layers", "ROWS"),
    *keys_of("models", "OPTIMIZERS"),
    *keys_of("models", "WHOLE_TENSORS"),
    "models:reordered",
    *(f"models:{name}" for name in MODELS.split()),
    *(f"graphs:graph_{seed}" for seed in SEEDS),
]


@pytest.fixture(scope="module")
def folders(warm, tmp_path_factory, request):
    chosen = (each for each in request.session.items if each.module is request.module)
    factories = {each.callspec.params["factory"] for each in chosen if hasattr(each, "callspec")}
    folders = {each: tmp_path_factory.mktemp(each.replace(":", "-")) for each in sorted(factories)}
    for factory, folder in folders.items():
        given = CommandLine.parse([f"model.tf={WRITTEN / factory.replace(':', '.py:')}"])
        config = load_settings(given.settings).with_recipe("own")
        written = write_folder(source_of(config, given, warm, folder), folder)
        assert not written.holes, factory
        assert not any("initializers differ" in each for each in written.warnings), factory
    pairs = [each for pair in folders.items() for each in pair]
    subprocess.run([sys.executable, WRITTEN / "plain_keras.py", *pairs], check=True)
    subprocess.run([sys.executable, WRITTEN / "plain_torch.py", *folders.values()], check=True)
    return folders


@pytest.mark.parametrize("factory", FACTORIES)
def test_a_port_trains_as_keras_does(folders, factory):
    keras, torch = (dict(np.load(folders[factory] / f"{side}.npz")) for side in ("keras", "torch"))
    assert "error" not in torch
    size = np.abs(keras["before"]).max()
    np.testing.assert_allclose(torch["before"], keras["before"], rtol=0, atol=2e-5 * size)
    np.testing.assert_allclose(torch["losses"], keras["losses"], rtol=2e-4)
    moved = np.abs(keras["after"] - keras["before"]).max()
    assert moved > 1e-3 * size
    np.testing.assert_allclose(torch["after"], keras["after"], rtol=0, atol=2e-3 * moved)


def test_every_port_passes_ruff_and_imports_neither_twinrun_nor_keras(folders):
    files = [file for folder in folders.values() for file in folder.glob("*.py")]
    assert files
    ruff = [sys.executable, "-m", "ruff"]
    rules = "--select=E4,E7,E9,F,W,B,UP,SIM,C4"
    for arguments in (["check"], ["check", rules], ["format", "--check"]):
        for folder in folders.values():
            subprocess.run([*ruff, *arguments, "--isolated", "--no-cache"], cwd=folder, check=True)
    imports = {
        name for f in files for name in re.findall(r"(?m)^ *(?:from|import) (\w+)", f.read_text())
    }
    assert imports - sys.stdlib_module_names <= {
        "torch",
        "numpy",
        "horovod",
        "keras_compat",
        "model",
    }
