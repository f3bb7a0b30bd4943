"""twinrun's Keras step ends with the weights that plain `model.fit` ends with."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import PORTS, factory
from twinrun.shared.config.loading import load
from twinrun.shared.train.plan import Plan
from twinrun.shared.train.run_folder import WEIGHTS, load_tensors

TOLERANCE = 1e-12
"""Of a tensor's largest value."""
SAMPLES, BATCH_SIZE = 29, 8
"""Four steps, the last of them short."""
SETTINGS = (
    *("framework=tf", "precision=float64", "model.init=own", "dropout=native"),
    *("data.normalize=none", "train.epochs=1", f"train.batch_size={BATCH_SIZE}"),
)

OPTIMIZERS = (
    *("adam", "amsgrad", "adamw", "sgd", "rmsprop", "adadelta", "adagrad", "adamax", "nadam"),
    *("lion", "lamb", "ftrl", "adafactor", "muon"),
    *("clipnorm", "global_clipnorm", "clipvalue", "accumulation", "schedule"),
    *("loss_scale_optimizer", "ema"),
)
"""Not ScheduleFreeAdamW: `fit` builds it while tracing, and loses its slots' first values.
Not MultiOptimizer, which has no rate for twinrun to read."""
CASES = [
    *(("embedding", optimizer) for optimizer in OPTIMIZERS),
    ("vectors", "adam"),
    ("vectors", "loss_scale_factor"),  # With an embedding, `fit` itself raises a TypeError.
    ("convolutional", "sgd"),
    ("recurrent", "sgd"),
]

_draw = np.random.default_rng(0)
_tokens = _draw.integers(1, 10, (SAMPLES, 6))
INPUTS = {
    "embedding": _tokens,
    "recurrent": _tokens * (np.arange(6) < _draw.integers(2, 7, (SAMPLES, 1))),
    # Exact in float32, in case the data is stored so.
    "vectors": _draw.normal(size=(SAMPLES, 6)).astype(np.float32),
    "convolutional": _draw.normal(size=(SAMPLES, 8, 8, 2)).astype(np.float32),
}
LABELS = _draw.integers(0, 3, SAMPLES)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A folder with the weights that `fit` gives in each case, on the batches of twinrun's plan."""
    folder, plan = tmp_path_factory.mktemp("fit"), Plan(load(SETTINGS), SAMPLES)
    order = np.concatenate([plan.samples(step) for step in range(1, plan.steps + 1)])
    for model, inputs in INPUTS.items():
        np.savez(folder / f"{model}.npz", x=inputs[order], y=LABELS[order])
    (folder / "cases.json").write_text(json.dumps([(*case, BATCH_SIZE) for case in CASES]))
    command = [sys.executable, "-P", PORTS / "fitted.py", folder]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return folder


def errors(reference, candidate):
    """For each of Keras's tensors, the distance to the nearest one left under a neutral name."""
    left, found = [tensor.ravel() for tensor in candidate.values()], {}
    assert sorted(each.size for each in left) == sorted(each.size for each in reference.values())
    for name, tensor in reference.items():
        distances = [
            np.abs(each - tensor.ravel()).max() if each.size == tensor.size else np.inf
            for each in left
        ]
        found[name] = np.min(distances) / np.abs(tensor).max()
        del left[np.argmin(distances)]
    return found


@pytest.mark.parametrize(("model", "optimizer"), CASES)
def test_a_run_ends_with_the_weights_of_fit(warm, fitted, tmp_path, model, optimizer):
    inputs, data, out = INPUTS[model], tmp_path / "data.npz", tmp_path / "run"
    np.savez(data, x_train=inputs, y_train=LABELS, x_test=inputs[:4], y_test=LABELS[:4])
    names = {"model.tf": model, "optimizer.tf": optimizer, "loss.tf": "loss"}
    factories = (factory(key, "fitted", name) for key, name in names.items())
    assert warm.command("run", *SETTINGS, *factories, f"data.path={data}", f"out={out}") == 0
    with np.load(fitted / f"{model}-{optimizer}.npz") as reference:
        found = errors(reference, load_tensors(out / WEIGHTS))
    assert not {name: error for name, error in found.items() if not error < TOLERANCE}
