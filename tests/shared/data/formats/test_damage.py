"""Damaged and oversized files are refused, with the file and the row."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from twinrun.shared.data.formats.idx import FILE_NAMES


def flip_checksum(content):
    zipped = bytearray(gzip.compress(content))
    zipped[-6] ^= 1
    return zipped


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: 16 + 784 * 7 + 5], "ends in row 8 of 40"),
        (lambda content: content[:9], "truncated inside its header"),
        (lambda content: content + b"\0", "goes on after the 40 rows"),
        (lambda content: b"<html>Not found</html>", "does not begin as an IDX file"),
        (lambda content: gzip.compress(content)[:-40], "damaged or truncated gzip"),
        (flip_checksum, "damaged or truncated gzip"),
        (lambda content: content[:4] + struct.pack(">3I", 2**31, 28, 28), "limit of 32 GiB"),
        (lambda content: content[:4] + struct.pack(">3I", 39, 28, 28) + content[800:], "row 40"),
    ],
)
def test_idx_images(refusal, write_idx, digits, tmp_path, damage, message):
    file = write_idx(tmp_path, digits) / FILE_NAMES[0]
    file.write_bytes(damage(file.read_bytes()))
    said = refusal(tmp_path)
    assert str(file) in said
    assert message in said


def test_half_of_an_idx_pair(refusal, write_idx, digits, tmp_path):
    assert "lacks t10k-labels-idx1-ubyte" in refusal(write_idx(tmp_path, digits, FILE_NAMES[:3]))


def test_two_sets_under_one_root(refusal, write_idx, digits, tmp_path):
    for name in ("MNIST", "FashionMNIST"):
        write_idx(tmp_path / name / "raw", digits)
    assert "'FashionMNIST/raw', 'MNIST/raw'" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("label", "keys"),
    [
        (255, {}),
        (255, {"task": "classification"}),
        (10, {}),
        (-1, {}),
        (2.5, {}),
        (np.nan, {}),
        (10, {"classes": 10}),
    ],
)
def test_one_bad_label(refusal, npz, label, keys):
    labels = np.arange(300.0) % 10
    labels[41] = label
    path = npz(x_train=np.ones((300, 2)) / 3, y_train=labels)
    assert f"y_train in {path}, row 42 (index 41): {label}" in refusal(path, **keys)


def with_nan(images):
    scaled = images / 255
    scaled[3, 5, 5] = np.nan
    return scaled


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("x_test", with_nan, "row 4 (index 3): nan is NaN"),
        ("x_test", lambda x: x / 255, "Scale both or neither"),
        ("x_test", lambda x: x[:, 1:], "has (27, 28)"),
        ("x_test", lambda x: x[:0], "holds no samples"),
        ("x_test", lambda x: x * 1j, "complex128"),
        ("y_test", lambda y: y[:-2], "so row 19 has no partner"),
        ("y_test", lambda y: y.astype(object), "pickled"),
    ],
)
def test_npz_arrays(refusal, npz, digits, key, change, message):
    path = npz(**digits | {key: change(digits[key])})
    said = refusal(path)
    assert f"{key} in {path}" in said
    assert message in said


def test_npz_keys_and_truncation(refusal, npz, digits):
    assert "lacks y_test" in refusal(npz(x_train=[1], y_train=[1], x_test=[1]))
    path = npz(**digits)
    path.write_bytes(path.read_bytes()[:5000])
    assert f"{path} is truncated" in refusal(path)


@pytest.mark.parametrize(("rows", "message"), [(10**12, "limit of"), (10**8, "ends in row 1 ")])
def test_an_npz_header_that_claims_too_much(refusal, tmp_path, rows, message):
    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (rows, 300)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    assert message in refusal(tmp_path / "big.npz")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:60]), "1.png is truncated"),
        (lambda file: Image.new("RGBA", (28, 28)).save(file), "1.png has transparent pixels"),
        (lambda file: Image.new("I;16", (28, 28)).save(file), "1.png has more than 8 bits"),
        (lambda file: Image.new("1", (10_000, 10_000)).save(file), "1.png claims more than"),
        (lambda file: file.unlink(), "dog holds no images"),
    ],
)
def test_image_files(refusal, digits, tmp_path, spoil, message):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        Image.fromarray(digits["x_train"][0]).save(tmp_path / name / "1.png")
    spoil(tmp_path / "dog" / "1.png")
    assert message in refusal(tmp_path)


def test_no_data(refusal, npz, digits, tmp_path):
    assert "No data is named" in refusal()
    assert "does not exist" in refusal(tmp_path / "absent", name="mnist_sample")
    assert "not in a known format" in refusal(tmp_path)
    assert "Lower data.holdout" in refusal(npz(**digits), holdout=40)
