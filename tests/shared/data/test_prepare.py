"""Prepared once, and never served stale."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data import cache as caching
from twinrun.shared.data import prepare as preparation
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.prepare import prepare


def test_the_sample_is_balanced_and_says_what_it_is(load):
    dataset = load(name="mnist_sample")
    assert dataset.train.inputs.shape == (6000, 28, 28, 1)
    assert np.bincount(dataset.train.targets).tolist() == [600] * 10
    assert np.bincount(dataset.eval.targets).tolist() == [100] * 10
    assert dataset.train.targets[:5].tolist() == [5, 0, 4, 1, 9]
    assert dataset.eval.targets[:5].tolist() == [7, 2, 1, 0, 4]
    assert "sample of MNIST" in dataset.notes[0]


def test_callers_at_once_and_later_share_one_preparation(npz, digits, monkeypatch):
    calls, assemble = [], preparation.assemble
    monkeypatch.setattr(preparation, "assemble", lambda *args: calls.append(1) or assemble(*args))
    config = DataConfig(path=str(npz(**digits)))
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(prepare, [config] * 4))
    assert folders == {prepare(config)}
    assert len(calls) == 1
    assert isinstance(Dataset.open(*folders).train.inputs.base, np.memmap)


def test_an_edit_that_keeps_size_and_date_is_noticed(load, tmp_path):
    path = tmp_path / "data.csv"
    for value in (1, 2):
        path.write_text(f"a,label\n0,0\n{value},1\n")
        os.utime(path, (0, 0))
        assert load(path, holdout=1).train.inputs.tolist() == [[value]]


@pytest.mark.parametrize("module", ["inputs.py", "formats/npz.py", "formats/csv/cells.py"])
def test_a_change_to_any_reader_prepares_the_data_again(npz, digits, tmp_path, monkeypatch, module):
    code = shutil.copytree(Path(preparation.__file__).parent, tmp_path / "code")
    monkeypatch.setattr(caching, "__file__", str(code / "cache.py"))
    config = DataConfig(path=str(npz(**digits)))
    before = prepare(config)
    assert prepare(config) == before
    with (code / module).open("a") as file:
        file.write("# An edit.\n")
    assert prepare(config) != before


@pytest.mark.parametrize("name", ["train_inputs_0.npy", "dataset.json"])
@pytest.mark.parametrize("spoil", [os.unlink, lambda file: os.truncate(file, 100)])
def test_a_spoiled_cache_is_prepared_again(npz, digits, assert_is_digits, name, spoil):
    config = DataConfig(path=str(npz(**digits)))
    spoil(prepare(config) / name)
    assert_is_digits(Dataset.open(prepare(config)))
