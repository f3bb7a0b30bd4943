import functools
import itertools
import os
import shutil
from contextlib import closing

import numpy as np
import pytest
from hypothesis import settings

from runners.launch.host_info import visible_gpus
from runners.verdicts import STATUS
from tests.support import result_in, script
from tests.warm import ForkingLauncher, ScriptLauncher, WarmLauncher, WarmWorkers

pytest_plugins = ["tests.quick"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """No test touches the user's cache, or can reach beyond loopback for data."""
    os.environ["TWINRUN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TWINRUN_DATA_MIRROR"] = "http://127.0.0.1:1/"


@pytest.fixture(scope="session", autouse=True)
def _no_wasted_cycles():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Else each process compiles our modules anew.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Else idle threads spin on another test's core.


@pytest.fixture(scope="session", autouse=True)
def gpus():
    """Hidden from every test but those that ask for them."""
    found = visible_gpus()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return found


@pytest.fixture(scope="session")
def _forking():
    with closing(WarmWorkers("--fork")) as workers:
        yield workers


@pytest.fixture(scope="session")
def forked(_forking):
    """For jobs that must leave no trace in a lasting worker."""
    return ForkingLauncher(_forking)


@pytest.fixture(scope="session")
def warm(_forking, tmp_path_factory):
    references = tmp_path_factory.mktemp("references")
    with closing(WarmWorkers()) as lasting:
        yield WarmLauncher(_forking, lasting, references)
    shutil.rmtree(references)


@pytest.fixture(scope="session")
def _observing(_forking, tmp_path_factory):
    return ScriptLauncher(_forking, tmp_path_factory.mktemp("observed"))


@pytest.fixture
def check_scripts(_observing, tmp_path):
    """Checks two scripts of `ports/scripts`, each given as its name and its words."""
    numbers = itertools.count()

    def run(keras, torch, *arguments):
        out = tmp_path / f"scripts-{next(numbers)}"
        given = [script(side, words) for side, words in (("tf", keras), ("torch", torch)) if words]
        status = _observing.command("check", *given, *arguments, f"out={out}")
        assert status == STATUS[result_in(out)["verdict"]]
        return result_in(out) | {"folder": out}

    return run


@pytest.fixture(scope="session")
def trained(forked, tmp_path_factory):
    """The folder of a run with two workers, made once for all the tests that read it."""

    @functools.cache
    def train(framework, *arguments, workers=2):
        out = tmp_path_factory.mktemp(framework)
        layout = f"framework={framework}", f"layout.workers={workers}"
        forked.command("run", *layout, *arguments, f"out={out}")
        return out

    return train


@pytest.fixture
def check(warm, tmp_path):
    """Runs `check` on warm workers, and gives its result."""
    numbers = itertools.count()

    def run(*arguments):
        out = tmp_path / f"check-{next(numbers)}"
        status = warm.command("check", "train.batch_size=16", *arguments, f"out={out}")
        assert status == STATUS[result_in(out)["verdict"]]
        return result_in(out)

    return run


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """`data.path=...` for each kind of data that is not an image."""
    folder, draw = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    tokens, vectors = draw.integers(0, 20, (300, 12)), draw.normal(size=(300, 6))
    kinds = {
        "tokens": (tokens, tokens[:, :2].sum(axis=1) % 3),
        "regression": (vectors, vectors[:, 0] * vectors[:, 1] + vectors[:, 2]),
        "binary": (vectors, (vectors[:, 0] > vectors[:, 1]).astype(int)),
    }
    for name, (x, y) in kinds.items():
        splits = {"x_train": x[:240], "y_train": y[:240], "x_test": x[240:], "y_test": y[240:]}
        np.savez(folder / f"{name}.npz", **splits)
    return {name: f"data.path={folder / name}.npz" for name in kinds}
