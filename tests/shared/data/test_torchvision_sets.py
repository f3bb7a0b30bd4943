"""The named sets, each on small files in the format of its real download."""

import gzip
import io
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from twinrun.shared.data.catalog import ENTRIES, EXPORT_FILE
from twinrun.shared.data.formats.idx import FILE_NAMES

DOWNLOAD = """
import os, sys, zipfile
import torchvision
from twinrun.shared.files import cache_folder
from torch_impl.download import download

torchvision.datasets.utils.check_md5 = lambda *_, **__: True  # Ours are not the real files.
if "KILLED" in os.environ:
    def extract_half(archive, folder, extract=zipfile.ZipFile.extractall):
        extract(archive, folder, archive.namelist()[::2])
        os._exit(9)
    zipfile.ZipFile.extractall = extract_half
for name in sys.argv[1:]:
    download(name, cache_folder("downloads", name))
"""
EMNIST = {"balanced": 47, "byclass": 62, "bymerge": 47, "digits": 10, "letters": 27, "mnist": 10}


def download(*names, status=0, **variables):
    command = [sys.executable, "-c", DOWNLOAD, *names]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr


def drawn(shape, classes, first=0):
    """A training and a test split, each of images and labels."""
    draw, labels = np.random.default_rng(classes), np.arange(first, classes)
    splits = np.tile(labels, 5), labels[::-1]
    return [(draw.integers(0, 256, (len(y), *shape), np.uint8), y) for y in splits]


def idx(array, kind=">u1"):
    code = {">u1": 8, ">i4": 12}[kind]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return gzip.compress(header + array.astype(kind).tobytes())


def tarred(folder, files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


class Python2Pickler(pickle._Pickler):
    """CIFAR's batches come from Python 2, whose strings are bytes."""

    def save_string(self, value):
        value = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(value)) + value)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def cifar_batch(images, **labels):
    batch = {
        "filenames": [f"{row}.png" for row in range(len(images))],
        "batch_label": "batch 1 of 1",
        **{key: values.tolist() for key, values in labels.items()},
        "data": images.transpose(0, 3, 1, 2).reshape(len(images), -1),
    }
    Python2Pickler(buffer := io.BytesIO(), protocol=2).dump(batch)
    return buffer.getvalue()


def kmnist():
    splits = drawn((28, 28), 10)
    arrays = [array for split in splits for array in split]
    return {f"{name}.gz": idx(a) for name, a in zip(FILE_NAMES, arrays, strict=True)}, splits


def cifar10():
    train, test = splits = drawn((32, 32, 3), 10)
    batches = {f"data_batch_{n + 1}": [np.split(a, 5)[n] for a in train] for n in range(5)}
    files = {n: cifar_batch(x, labels=y) for n, (x, y) in (batches | {"test_batch": test}).items()}
    return {"cifar-10-python.tar.gz": tarred("cifar-10-batches-py", files)}, splits


def cifar100():
    splits = drawn((32, 32, 3), 100)
    files = {
        name: cifar_batch(x, fine_labels=y, coarse_labels=y // 5)
        for name, (x, y) in zip(("train", "test"), splits, strict=True)
    }
    return {"cifar-100-python.tar.gz": tarred("cifar-100-python", files)}, splits


def svhn():
    from scipy.io import savemat

    splits, files = drawn((32, 32, 3), 10), {}
    for name, (x, y) in zip(("train", "test"), splits, strict=True):
        labels = np.where(y, y, 10).astype(np.uint8)[:, None]
        savemat(buffer := io.BytesIO(), {"X": x.transpose(1, 2, 3, 0), "y": labels})
        files[f"{name}_32x32.mat"] = buffer.getvalue()
    return files, splits


def stl10():
    splits, files = drawn((96, 96, 3), 10), {"unlabeled_X.bin": bytes(96 * 96 * 3)}
    for name, (x, y) in zip(("train", "test"), splits, strict=True):
        files[f"{name}_X.bin"] = x.transpose(0, 3, 2, 1).tobytes()
        files[f"{name}_y.bin"] = (y + 1).astype(np.uint8).tobytes()
    return {"stl10_binary.tar.gz": tarred("stl10_binary", files)}, splits


def semeion():
    (x, y), _ = drawn((16, 16), 10)
    lines = (
        "".join([*(f"{v:.4f} " for v in image.ravel() // 128), *(f"{v:.0f} " for v in one_hot)])
        for image, one_hot in zip(x, np.eye(10)[y], strict=True)
    )
    return {"semeion.data": "\r\n".join(lines).encode()}, [(x // 128 * 255, y)]


def eurosat():
    (x, y), _ = drawn((64, 64, 3), 3)
    files = {}
    for row, (image, name) in enumerate(zip(x, ["Forest", "Highway", "River"] * 5, strict=True)):
        Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG")
        files[f"2750/{name}/{name}_{row}.jpg"] = buffer.getvalue()
        x[row] = Image.open(buffer)
    return {"eurosat/EuroSAT.zip": zipped(files)}, [(x, y)]


def qmnist():
    splits, files = drawn((28, 28), 10), {}
    for name, (x, y) in zip(("train", "test"), splits, strict=True):
        about = np.column_stack([y, np.full((len(y), 7), 2000)])  # The class, then the writer etc.
        files[f"QMNIST/raw/qmnist-{name}-images-idx3-ubyte.gz"] = idx(x)
        files[f"QMNIST/raw/qmnist-{name}-labels-idx2-int.gz"] = idx(about, ">i4")
    return files, splits


def emnist():
    """One archive holds all six."""
    sets = {name: drawn((28, 28), count, int(name == "letters")) for name, count in EMNIST.items()}
    files = {}
    for name, splits in sets.items():
        files[f"gzip/emnist-{name}-mapping.txt"] = b"0 48\n"
        for split, (x, y) in zip(("train", "test"), splits, strict=True):
            files[f"gzip/emnist-{name}-{split}-images-idx3-ubyte.gz"] = idx(x)
            files[f"gzip/emnist-{name}-{split}-labels-idx1-ubyte.gz"] = idx(y)
    archive = {"EMNIST/raw/gzip.zip": zipped(files)}
    return {f"emnist_{name}": (archive, splits) for name, splits in sets.items()}


NAMES = sorted(ENTRIES.keys() - {"mnist", "fashion_mnist", "usps"})  # Those are in test_named.py.


@pytest.fixture(scope="module")
def sets():
    """By name, the files to download and the splits that they hold."""
    makers = kmnist, cifar10, cifar100, svhn, stl10, semeion, eurosat, qmnist
    return {make.__name__: make() for make in makers} | emnist()


@pytest.fixture(autouse=True)
def _small_eurosat(monkeypatch):
    monkeypatch.setitem(ENTRIES, "eurosat", replace(ENTRIES["eurosat"], samples=15))


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def serve(folder, files):
    put(folder, {Path(name).name: content for name, content in files.items()})


@pytest.fixture(scope="module")
def offline(sets, tmp_path_factory):
    """A cache that was given each set's files. One process reads all, to import PyTorch once."""
    cache = tmp_path_factory.mktemp("offline")
    for name in NAMES:
        put(cache / "downloads" / name, sets[name][0])
    download(*NAMES, TWINRUN_CACHE=str(cache))
    return cache


def assert_holds(dataset, splits):
    def samples(pairs):
        return sorted((x.tobytes(), y) for pair in pairs for x, y in zip(*pair, strict=True))

    found = [(split.inputs, split.targets) for split in (dataset.train, dataset.eval)]
    images, labels = splits[0]
    assert (dataset.kind, dataset.classes, dataset.scale) == ("image", labels.max() + 1, 255)
    assert dataset.train.inputs.shape[1:] == np.atleast_3d(images[0]).shape
    assert samples(found) == samples(splits)
    if len(splits) == 2:
        assert samples(found[1:]) == samples(splits[1:])


@pytest.mark.parametrize("name", NAMES)
def test_the_files_that_the_offline_error_asks_for_are_read(sets, offline, monkeypatch, load, name):
    files, splits = sets[name]
    assert set(files) == set(ENTRIES[name].downloads)
    monkeypatch.setenv("TWINRUN_CACHE", str(offline))
    assert_holds(load(name=name), splits)


def test_each_set_comes_from_a_mirror_and_its_downloads_stay(sets, requests, tmp_path, cache, load):
    for name in NAMES:
        serve(tmp_path / name, sets[name][0])
    download(*NAMES)
    for name, (files, splits) in sets.items():
        assert_holds(load(name=name), splits)
        assert {file: (cache / "downloads" / name / file).read_bytes() for file in files} == files


def test_a_set_cut_off_while_it_unpacks_is_unpacked_anew(sets, requests, tmp_path, cache, load):
    (files, splits), folder = sets["eurosat"], cache / "downloads" / "eurosat"
    serve(tmp_path / "eurosat", files)
    download("eurosat", status=9, KILLED="1")
    assert list(folder.rglob("*.jpg"))
    download("eurosat")
    assert_holds(load(name="eurosat"), splits)
    assert not list(folder.rglob("*.jpg"))


@pytest.mark.parametrize("damage", ["in part", "cut short"])
def test_an_export_that_is_not_whole_is_made_again(offline, cache, refusal, monkeypatch, damage):
    folder = shutil.copytree(offline / "downloads" / "eurosat", cache / "downloads" / "eurosat")
    export = folder / EXPORT_FILE
    if damage == "in part":
        with np.load(export) as arrays:
            half = {key: array[::2] for key, array in arrays.items()}
        np.savez(export, **half)
    else:
        export.write_bytes(export.read_bytes()[:-100])
    monkeypatch.setattr("twinrun.shared.data.catalog._download", lambda *_: "it was asked for")
    assert "it was asked for" in refusal(name="eurosat")


def test_a_download_that_fails_its_checksum_is_not_kept(requests, tmp_path, cache, refusal):
    put(tmp_path / "usps", {"usps.bz2": b"BZh9, and no more"})
    assert "corrupted" in refusal(name="usps")
    assert list((cache / "downloads" / "usps").iterdir()) == []
