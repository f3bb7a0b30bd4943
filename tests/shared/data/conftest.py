import gzip
import socket
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

import numpy as np
import pytest

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.formats.idx import FILE_NAMES
from twinrun.shared.data.prepare import prepare
from twinrun.shared.errors import InputError


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """A cache of the test's own, and a mirror on a loopback port where nothing listens."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TWINRUN_CACHE", str(folder))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TWINRUN_DATA_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield folder


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """The paths asked of a mirror that serves `tmp_path`, with a folder for each set."""
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            paths.append(self.path)

    class Server(ThreadingHTTPServer):
        def handle_error(self, request, address):
            """torchvision hangs up on the requests that only look for redirects."""

    with Server(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TWINRUN_DATA_MIRROR", f"http://127.0.0.1:{server.server_port}/{{name}}")
        yield paths
        server.shutdown()


@pytest.fixture(scope="session")
def digits():
    """Four training digits and two test digits of each class, in the order of their classes."""
    with np.load(files("twinrun.shared.data") / "sample" / "mnist_sample.npz") as sample:
        arrays = {}
        for split, count in (("train", 4), ("test", 2)):
            labels = sample[f"y_{split}"]
            rows = np.concatenate([np.flatnonzero(labels == d)[:count] for d in range(10)])
            arrays |= {f"x_{split}": sample[f"x_{split}"][rows], f"y_{split}": labels[rows]}
    return arrays


@pytest.fixture(scope="session")
def load():
    def load(path=None, **keys):
        return Dataset.open(prepare(DataConfig(path=path and str(path), **keys)))

    return load


@pytest.fixture(scope="session")
def refusal(load):
    def refusal(path=None, **keys):
        with pytest.raises(InputError) as caught:
            load(path, **keys)
        assert len(str(caught.value).splitlines()) <= 2
        return str(caught.value)

    return refusal


@pytest.fixture
def npz(tmp_path):
    def npz(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return npz


@pytest.fixture(scope="session")
def write_idx():
    def write_idx(folder, arrays, names=FILE_NAMES):
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in zip(names, arrays.values(), strict=False):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content += array.tobytes()
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        return folder

    return write_idx


@pytest.fixture(scope="session")
def assert_is_digits(digits):
    def assert_is_digits(dataset):
        assert (dataset.kind, dataset.classes) == ("image", 10)
        for split, name in ((dataset.train, "train"), (dataset.eval, "test")):
            inputs, targets, _ = dataset.take(split, np.arange(len(split)), "float64")
            np.testing.assert_array_equal(inputs, digits[f"x_{name}"][..., None] / 255, strict=True)
            np.testing.assert_array_equal(targets, digits[f"y_{name}"].astype(int), strict=True)

    return assert_is_digits
