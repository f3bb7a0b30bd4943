"""The parsers return what was written, and meet anything else with an InputError."""

import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.formats import idx, source_at
from twinrun.shared.data.prepare import assemble
from twinrun.shared.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
FINITE = st.floats(allow_nan=False, allow_infinity=False)
NUMERIC = st.sampled_from(["?", "u1", "i1", "u8", ">i2", "i8", "f2", "f4", ">f8"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


def read(path, **keys):
    config = DataConfig(path=str(path), **keys)
    return assemble(source_at(str(path)), config)


def assert_usable_or_refused(path):
    try:
        dataset = read(path)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        inputs, targets, _ = dataset.take(dataset.train, np.arange(len(dataset.train)), "float64")
        assert len(inputs) == len(targets) > 0
        assert np.isfinite(inputs).all()
        assert not dataset.classes or 0 <= targets.min() <= targets.max() < dataset.classes


@seeded
@given(arrays(np.uint8, array_shapes(min_dims=1, max_dims=4)), st.sampled_from(["a", "a.gz"]))
def test_idx_returns_what_was_written(folder, write_idx, array, name):
    file = write_idx(folder, {"only": array}, [name]) / name
    np.testing.assert_array_equal(idx.read_array(file), array, strict=True)


@seeded
@given(
    arrays(np.float64, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=FINITE),
    st.sampled_from([",", ";", "\t", "|"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
    st.booleans(),
)
def test_csv_returns_what_was_written(folder, table, separator, newline, encoding, header, title):
    mark = "," if separator == ";" else "."
    rows = [[f"{value:.17e}".replace(".", mark) for value in row] for row in table]
    top = [["A title"]] * title + [[f"c{i}" for i in range(table.shape[1])]] * header
    text = newline.join(separator.join(row) for row in top + rows)
    (folder / "t.csv").write_bytes(text.encode(encoding))
    dataset = read(folder / "t.csv", label="1", task="regression", inputs="vector", holdout=1)
    np.testing.assert_array_equal(dataset.train.inputs, table[1:, 1:])
    np.testing.assert_array_equal(dataset.train.targets, table[1:, 0])


@seeded
@given(st.lists(st.sampled_from([*'012.,,,;\n\n\n" -é', "label", "id", "y", "nan"]), max_size=40))
def test_any_text_is_read_or_refused(folder, pieces):
    (folder / "t.csv").write_text("".join(pieces), encoding="utf-8")
    assert_usable_or_refused(folder / "t.csv")


@seeded
@given(st.data(), st.integers(1, 5))
def test_any_arrays_are_read_or_refused(folder, data, rows):
    shapes = array_shapes(min_dims=0, max_dims=3, max_side=4).map(lambda shape: (rows, *shape))
    np.savez(folder / "t.npz", **{key: data.draw(arrays(NUMERIC, shapes)) for key in "xy"})
    assert_usable_or_refused(folder / "t.npz")


@seeded
@given(st.data(), st.sampled_from([np.savez, np.savez_compressed]))
def test_a_changed_byte_in_an_npz_never_changes_the_samples(folder, data, save):
    inputs = np.arange(8).reshape(4, 2) / 3
    save(buffer := io.BytesIO(), x=inputs, y=[0, 1, 0, 1])
    content = bytearray(buffer.getvalue())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (folder / "t.npz").write_bytes(content)
    with contextlib.suppress(InputError):
        dataset = read(folder / "t.npz", holdout=1)
        np.testing.assert_array_equal(dataset.train.inputs, inputs[1:])
        assert dataset.train.targets.tolist() == [1, 0, 1]
