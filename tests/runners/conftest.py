import itertools

import numpy as np
import pytest

from runners.verdicts import STATUS
from tests.support import result_in


@pytest.fixture(scope="session")
def data(datasets, tmp_path_factory):
    """`data.path=...` by name, those of `datasets` included."""
    folder, draw = tmp_path_factory.mktemp("judged"), np.random.default_rng(1)
    vectors, many = draw.normal(size=(300, 6)), draw.normal(size=(2500, 6))
    series, pictures = draw.normal(size=(300, 5, 4)), draw.uniform(size=(300, 5, 6, 3))
    line = vectors @ np.linspace(-1, 1, 6)
    ids = np.random.default_rng(2).integers(0, 19, (2500, 12))
    ids[7::500, 3] = 19
    kinds = {
        "rare_id": (ids, ids[:, 0] % 3),
        "vectors": (vectors, vectors[:, :3].argmax(axis=1)),
        "series": (series, series[:, -1, :3].argmax(axis=1)),
        "rare": (many, (np.arange(2500) % 500 == 7).astype(int)),
        "line": (vectors, line + draw.normal(scale=0.5, size=300)),
        "prices": (vectors, 200 + 10 * line),
        "pictures": (pictures, pictures[:, 0, 0].argmax(axis=1)),
        "recoloured": (pictures, pictures[..., ::-1] + draw.normal(0, 0.1, pictures.shape)),
    }
    for name, (x, y) in kinds.items():
        cut = len(x) * 4 // 5
        splits = {"x_train": x[:cut], "y_train": y[:cut], "x_test": x[cut:], "y_test": y[cut:]}
        np.savez(folder / f"{name}.npz", **splits)
    return datasets | {name: f"data.path={folder / name}.npz" for name in kinds}


@pytest.fixture
def compare(warm, tmp_path):
    """Runs `compare` on warm workers, with a margin that two seeds can meet. Gives its result."""
    numbers = itertools.count()

    def run(*arguments):
        out = tmp_path / f"compare-{next(numbers)}"
        usual = "frameworks=[tf,torch]", "seeds=2", "parity.margin=5", "train.batch_size=16"
        status = warm.command("compare", *usual, *arguments, f"out={out}")
        assert status == STATUS[result_in(out)["verdict"]]
        return result_in(out)

    return run


@pytest.fixture
def run(warm, tmp_path):
    def on_warm_workers(name, *arguments):
        warm.command("run", *arguments, f"out={tmp_path / name}")
        return tmp_path / name

    return on_warm_workers
