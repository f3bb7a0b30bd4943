"""The same samples give the same data set, however they were saved."""

import gzip

import numpy as np
import pytest
from PIL import Image

from twinrun.shared.data.formats.idx import FILE_NAMES


@pytest.fixture
def assert_same(digits, load, write_idx, tmp_path_factory, assert_is_digits):
    reference = load(write_idx(tmp_path_factory.mktemp("reference"), digits))

    def assert_same(dataset):
        assert_is_digits(dataset)
        assert dataset.sha256 == reference.sha256

    return assert_same


@pytest.mark.parametrize(
    ("inner", "rename"),
    [
        ("", lambda name: name + ".gz"),
        ("", lambda name: name.replace("-idx", ".idx")),
        ("", lambda name: f"{name}/{name}"),
        ("", lambda name: "emnist-digits-" + name.replace("t10k", "test")),
        ("raw", str),
        ("MNIST/raw", str),
    ],
)
def test_idx_names_and_folders(digits, load, write_idx, assert_same, tmp_path, inner, rename):
    write_idx(tmp_path / inner, digits, map(rename, FILE_NAMES))
    assert_same(load(tmp_path, name="fashion_mnist"))


@pytest.mark.parametrize(
    ("pixels", "labels"),
    [
        (lambda x: x, lambda y: y),
        (lambda x: x[..., None], lambda y: y[:, None]),
        (lambda x: x[:, None], lambda y: y.astype(np.float32)),
        (lambda x: x / 255, lambda y: np.eye(10)[y]),
        (lambda x: x.astype(np.float32) / 255, lambda y: np.eye(10, dtype=bool)[y]),
        (lambda x: x.astype(np.float32) * np.float32(1 / 255), lambda y: y.astype(str)),
        (lambda x: (x / 255).astype(np.float16), lambda y: y.astype("S1")),
        (lambda x: x.astype(np.float64), lambda y: y.astype(">i4")),
        (lambda x: x.reshape(-1, 784), lambda y: y),
        (lambda x: np.asfortranarray(x.reshape(-1, 784) / 255), lambda y: y),
    ],
)
def test_npz_forms(digits, load, npz, assert_same, pixels, labels):
    arrays = {key: (pixels if key[0] == "x" else labels)(array) for key, array in digits.items()}
    assert_same(load(npz(**arrays)))


def test_a_gzipped_npz(digits, load, refusal, npz, assert_same, tmp_path):
    path = tmp_path / "digits.npz.gz"
    path.write_bytes(gzip.compress(npz(**digits).read_bytes()))
    assert_same(load(path))
    path.write_bytes(path.read_bytes()[:-40])
    assert f"{path} is truncated" in refusal(path)


@pytest.mark.parametrize("header", ["kaggle", "none", "label last", "sorted as text", "pandas"])
@pytest.mark.parametrize("scaled", [False, True])
def test_csv_forms(digits, load, assert_same, tmp_path, header, scaled):
    names = np.array(["label", *(f"pixel{i}" for i in range(784))])
    orders = {"label last": np.roll(np.arange(785), -1), "sorted as text": names.argsort()}
    order = orders.get(header, np.arange(785))
    top = {"kaggle": names, "sorted as text": names[order], "pandas": np.arange(785).astype(str)}
    for split in ("train", "test"):
        pixels = digits[f"x_{split}"].reshape(-1, 784) / (255 if scaled else 1)
        table = np.column_stack([digits[f"y_{split}"], pixels])[:, order]
        np.savetxt(
            tmp_path / f"mnist_{split}.csv",
            table,
            fmt="%.6f" if scaled else "%d",
            delimiter=",",
            header=",".join(top.get(header, [])),
            comments="",
        )
    dataset = load(tmp_path)
    assert_same(dataset)
    assert any("28x28 grey images" in note for note in dataset.notes)


@pytest.mark.parametrize("mode", ["L", "P", "LA"])
def test_image_folders(digits, load, assert_same, tmp_path, mode):
    for split in ("train", "test"):
        pairs = zip(digits[f"x_{split}"], digits[f"y_{split}"], strict=True)
        for number, (pixels, label) in enumerate(pairs):
            folder = tmp_path / split / str(label)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).convert(mode).save(folder / f"{number}.PNG")
    for stray in ("train/3/.DS_Store", "train/3/._12.png", "test/5/Thumbs.db"):
        (tmp_path / stray).write_bytes(b"junk")
    (tmp_path / "train" / ".ipynb_checkpoints").mkdir()
    assert_same(load(tmp_path))


def test_one_changed_pixel_or_label_changes_the_hash(digits, load, npz):
    hashes = {load(npz(**digits)).sha256}
    for key in digits:
        changed = digits[key].copy()
        changed.flat[0] += 1
        hashes.add(load(npz(**digits | {key: changed})).sha256)
    assert len(hashes) == 5


def test_colour_images_keep_their_axes(load, npz, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)
    labels = np.repeat([0, 1], 3)
    for row, name in enumerate(np.repeat(["car", "train"], 3)):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row]).save(tmp_path / "images" / name / f"{row}.bmp")
    first = pixels.transpose(0, 3, 1, 2)
    for dataset in (
        load(tmp_path / "images", holdout=1),
        load(npz(x=first, y=labels), holdout=1),
        load(npz(x=first.reshape(6, -1), y=labels), holdout=1, shape=(3, 5, 7)),
        load(npz(x=pixels.reshape(6, -1), y=labels), holdout=1, shape=(5, 7, 3)),
    ):
        np.testing.assert_array_equal(dataset.train.inputs, pixels[1:], strict=True)
        np.testing.assert_array_equal(dataset.train.targets, labels[1:])


def test_images_of_several_sizes_need_a_shape(load, refusal, tmp_path):
    for name, size, colour in (("a", (8, 6), (10, 20, 30)), ("b", (4, 4), (40, 50, 60))):
        (tmp_path / name).mkdir()
        Image.new("RGB", size, colour).save(tmp_path / name / "1.png")
    assert "b/1.png is 4 pixels high and 4 wide" in refusal(tmp_path)
    dataset = load(tmp_path, shape=(3, 2, 3), holdout=1)
    np.testing.assert_array_equal(dataset.train.inputs, np.full((1, 3, 2, 3), (40, 50, 60)))
    assert load(tmp_path, shape=(3, 2)).train.inputs.shape == (1, 3, 2, 1)
