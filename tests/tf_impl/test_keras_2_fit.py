"""twinrun's step under Keras 2 has the loss and the final weights of Keras 2's own `fit`."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import PORTS, factory, needs
from tests.tf_impl.test_keras_fit import BATCH_SIZE, INPUTS, LABELS, SAMPLES, SETTINGS, errors
from twinrun.shared.config.loading import load
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.run_folder import WEIGHTS, load_tensors

TOLERANCES = {"float64": 1e-12, "float32": 1e-5}
"""By the precision of `fit`. twinrun's is always float64."""
CASES = [
    *(("embedding", name, "float64") for name in ("adam", "ema", "legacy_adam", "legacy_rmsprop")),
    ("embedding", "legacy_nadam", "float64"),
    ("embedding", "legacy_decay", "float32"),  # twinrun's schedule for `decay` is in float32.
    ("vectors", "legacy_decay", "float32"),
    ("convolutional", "sgd", "float32"),  # Only in float32 does `fit` use the fused BatchNorm.
    ("masked", "sgd", "float64"),
]
_weights = np.random.default_rng(1).integers(1, 5, SAMPLES) / 2
DATA = {
    "embedding": {"x": INPUTS["embedding"], "y": LABELS},
    "vectors": {"x": INPUTS["vectors"], "y": LABELS},
    "convolutional": {"x": INPUTS["convolutional"][:, :4, :4], "y": LABELS},
    "masked": {"x": INPUTS["recurrent"], "y": INPUTS["embedding"] % 3, "sample_weight": _weights},
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    needs(importlib.util.find_spec("tf_keras"), "tf_keras")
    folder, plan = tmp_path_factory.mktemp("fit"), Plan(load(SETTINGS), SAMPLES)
    order = np.concatenate([plan.samples(step) for step in range(1, plan.steps + 1)])
    for model, data in DATA.items():
        np.savez(folder / f"{model}-ordered.npz", **{key: data[key][order] for key in data})
        np.savez(folder / f"{model}.npz", **data)
        (folder / f"{model}.py").write_text(
            "import numpy\n\ndef load():\n"
            f"    data = dict(numpy.load({str(folder / model)!r} + '.npz'))\n"
            "    return data | {'validation_data': tuple(data.values())}\n"
        )
    (folder / "cases.json").write_text(json.dumps([(*case, BATCH_SIZE) for case in CASES]))
    command = [sys.executable, "-P", PORTS / "fitted_keras_2.py", folder]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return folder


@pytest.mark.parametrize(("model", "optimizer", "precision"), CASES)
def test_a_run_is_that_of_fit(warm, fitted, tmp_path, model, optimizer, precision):
    arguments = f"model.args.model={model}", f"model.args.optimizer={optimizer}"
    keys = factory("model.tf", "fitted_keras_2", "build"), f"data.load={fitted / model}.py:load"
    settings = *SETTINGS, "data.normalize=auto"
    assert warm.command("run", *settings, *keys, *arguments, f"out={tmp_path}") == 0
    with np.load(fitted / f"{model}-{optimizer}.npz") as reference:
        found = errors(reference, load_tensors(tmp_path / WEIGHTS))
    assert not {name: error for name, error in found.items() if not error < TOLERANCES[precision]}
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    totals = [line["loss"] + line.get("penalty", 0) for line in lines if "eval" not in line]
    sizes = np.diff([*range(0, SAMPLES, BATCH_SIZE), SAMPLES])
    # `fit` reports a mean over the epoch, in float32.
    expected = np.load(fitted / f"{model}-{optimizer}.npy")
    assert np.average(totals, weights=sizes) == pytest.approx(expected, rel=1e-5)
