"""Named sets: downloads from a server on loopback, and files put into the cache."""

import bz2
import gzip
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.catalog import canonical
from twinrun.shared.data.formats.idx import FILE_NAMES
from twinrun.shared.data.prepare import prepare
from twinrun.shared.errors import InputError

FASHION = Path("/usr/share/datasets/fashion-mnist")
needs_fashion = pytest.mark.skipif(
    not FASHION.is_dir() and not os.environ.get("CI"), reason="needs dataset-fashion-mnist"
)
PREPARE = """
import sys
from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.prepare import prepare
print(prepare(DataConfig(name="FashionMNIST")))
assert "torch" not in sys.modules
"""


@needs_fashion
def test_three_processes_download_once_and_only_what_is_missing(requests, tmp_path, cache, load):
    (tmp_path / "fashion_mnist").symlink_to(FASHION)
    unpacked = cache / "downloads" / "fashion_mnist" / FILE_NAMES[3]
    unpacked.parent.mkdir(parents=True)
    unpacked.write_bytes(gzip.decompress((FASHION / f"{FILE_NAMES[3]}.gz").read_bytes()))
    command = [sys.executable, "-c", PREPARE]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]

    dataset = load(name="fashion_mnist", holdout=5000, normalize="standardize")
    assert (len(dataset.train), len(dataset.eval)) == (55_000, 5000)
    assert (dataset.offset, dataset.scale) == pytest.approx((72.9379, 89.9897), abs=1e-4)
    assert set(requests) == {f"/fashion_mnist/{name}.gz" for name in FILE_NAMES[:3]}
    # One download is three requests: torchvision makes two to look for redirects.
    assert max(map(requests.count, requests)) <= 3


def test_a_download_with_other_content_is_not_kept(
    requests, tmp_path, cache, refusal, write_idx, digits
):
    write_idx(tmp_path / "mnist", digits, [f"{name}.gz" for name in FILE_NAMES])
    assert "train-images-idx3-ubyte.gz is damaged or has other content" in refusal(name="mnist")
    assert list((cache / "downloads" / "mnist").iterdir()) == []


def test_offline_the_error_says_which_files_go_where(
    cache, refusal, load, write_idx, digits, assert_is_digits
):
    said, folder = refusal(name="KMNIST"), cache / "downloads" / "kmnist"
    assert "Connection refused" in said
    assert f"Put {', '.join(FILE_NAMES)} (gzipped or not) in {folder}" in said
    write_idx(folder, digits, [f"{FILE_NAMES[0]}.gz", *FILE_NAMES[1:]])
    assert_is_digits(load(name="KMNIST"))


def test_files_put_into_the_cache_are_verified(cache, refusal, write_idx, digits):
    folder = write_idx(cache / "downloads" / "mnist", digits)
    assert f"{folder / FILE_NAMES[0]} does not have the content of MNIST" in refusal(name="mnist")


def test_a_set_that_only_torchvision_reads(cache, load):
    folder = cache / "downloads" / "usps"
    folder.mkdir(parents=True)
    # USPS counts labels from 1, and has pixels from -1 to 1.
    lines = [
        f"{label + 1} " + " ".join(f"{i + 1}:{1 if i == label else -1}" for i in range(256))
        for label in range(10)
    ]
    for name in ("usps.bz2", "usps.t.bz2"):
        (folder / name).write_bytes(bz2.compress("\n".join(lines).encode()))
    dataset = load(name="USPS")
    inputs, targets, _ = dataset.take(dataset.eval, np.arange(10), "float32")
    np.testing.assert_array_equal(inputs, np.eye(10, 256).reshape(10, 16, 16, 1))
    assert targets.tolist() == list(range(10))


def test_cifar_is_read_without_unpickling(cache, load, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    folder = cache / "downloads" / "cifar10" / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 3072), np.uint8)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, data in zip(names, pixels, strict=True):
        batch = {b"labels": list(range(10)), b"data": data, b"filenames": [Trap()]}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    images = pixels.reshape(60, 3, 32, 32).transpose(0, 2, 3, 1)
    for dataset in (load(name="CIFAR-10"), load(folder.parent)):
        np.testing.assert_array_equal(dataset.train.inputs, images[:50])
        np.testing.assert_array_equal(dataset.eval.inputs, images[50:])
        assert dataset.train.targets.tolist() == list(range(10)) * 5
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("typo", "meant"), [("mnits", "mnist"), ("fashion", "fashion_mnist")])
def test_a_typo_gets_the_nearest_name(typo, meant):
    with pytest.raises(InputError, match=f"Did you mean {meant}\\?"):
        canonical(typo)


def test_a_missing_interpreter_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Set python\.torch"):
        prepare(DataConfig(name="mnist"), torch_python=str(tmp_path / "python"))
