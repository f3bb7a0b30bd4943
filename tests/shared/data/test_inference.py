"""What is inferred about inputs and targets, and what is left to the user."""

import numpy as np
import pytest

ROWS = 60
CLASSES = np.arange(ROWS) % 3


def integers(high, *shape, dtype=np.int64):
    return np.random.default_rng(0).integers(0, high, (ROWS, *shape)).astype(dtype)


def floats(*shape):
    return np.random.default_rng(0).normal(size=(ROWS, *shape))


def trained_on(dataset):
    return dataset.take(dataset.train, np.arange(len(dataset.train)), "float64")[:2]


@pytest.mark.parametrize(
    ("inputs", "keys", "kind", "shape", "note"),
    [
        (integers(5000, 12), {}, "tokens", (12,), "data.inputs=vector"),
        (integers(20, 256, dtype=np.uint8), {}, "tokens", (256,), "data.inputs=vector"),
        (integers(5000, 784), {}, "tokens", (784,), "data.inputs=vector"),
        (integers(50, 12), {"inputs": "vector"}, "vector", (12,), ""),
        (integers(50, 12) - 5, {}, "vector", (12,), ""),
        (integers(2, 12), {}, "vector", (12,), "data.inputs=tokens"),
        (floats(), {}, "vector", (1,), ""),
        (floats(20, 3), {}, "vector", (20, 3), "data.inputs=image"),
        (np.eye(4)[integers(4, 30)], {}, "vector", (30, 4), "data.inputs=image"),
        (floats(28, 28), {}, "image", (28, 28, 1), "data.inputs=vector"),
        (floats(28, 28), {"inputs": "vector"}, "vector", (28, 28), ""),
        (floats(6, 6, 13), {}, "image", (6, 6, 13), "not bytes"),
        (integers(256, 28, 28), {"shape": (784,)}, "vector", (784,), "data.normalize=pixels"),
    ],
)
def test_inputs_that_are_not_bytes_of_images_arrive_unchanged(
    load, npz, inputs, keys, kind, shape, note
):
    dataset = load(npz(x=inputs, y=CLASSES), holdout=3, **keys)
    assert dataset.kind == kind
    np.testing.assert_array_equal(trained_on(dataset)[0], inputs[3:].reshape(-1, *shape))
    assert note in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("inputs", "keys", "message"),
    [
        (integers(256, 1024), {}, "data.shape (perhaps [32,32,1])"),
        (integers(9, 20, 3), {}, "images or sequences"),
        (floats(5, 6, 7), {}, "data.shape=[height,width,channels]"),
        (floats(10), {"inputs": "image"}, "data.shape=[height,width,channels]"),
        (floats(4, 6), {"shape": (6, 4, 1)}, "does not fit"),
        (floats(4), {"inputs": "tokens"}, "row 1 (index 0)"),
        (integers(50, 4), {"normalize": "standardize"}, "data.inputs=vector"),
        (floats(4), {"normalize": "pixels"}, "needs bytes"),
    ],
)
def test_inputs_that_need_a_decision(refusal, npz, inputs, keys, message):
    assert message in refusal(npz(x=inputs, y=CLASSES), **keys)


@pytest.mark.parametrize("divisor", [1, 255])
def test_normalize_none_and_pixels(load, npz, divisor):
    pixels = integers(256, 8, 8)
    path = npz(x=pixels / divisor, y=CLASSES)
    as_saved = trained_on(load(path, holdout=3, normalize="none"))[0]
    np.testing.assert_array_equal(as_saved, pixels[3:, ..., None] / divisor)
    flat = trained_on(load(path, holdout=3, normalize="pixels", shape=(64,)))[0]
    np.testing.assert_array_equal(flat, pixels[3:].reshape(-1, 64) / 255)


def test_images_are_standardized_by_the_training_rows_alone(load, npz):
    pixels = integers(256, 8, 8, 3)
    pixels[:10] = 255
    dataset = load(npz(x=pixels, y=CLASSES), holdout=10, normalize="standardize")
    assert (dataset.offset, dataset.scale) == pytest.approx((pixels[10:].mean(), pixels[10:].std()))


def test_vectors_are_standardized_per_feature(load, npz):
    inputs = floats(5, 3) * [1, 100, 0] + [0, 1e9, 0.1]
    got = trained_on(load(npz(x=inputs, y=CLASSES), holdout=3, normalize="standardize"))[0]
    np.testing.assert_allclose(got.mean(axis=(0, 1)), 0, atol=1e-6)
    np.testing.assert_allclose(got.std(axis=(0, 1)), [1, 1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("targets", "keys"),
    [
        (floats(), {}),
        (floats(1), {}),
        (floats(2).astype(np.float32), {}),
        (integers(900_000), {}),
        (CLASSES[:, None], {"task": "regression"}),
    ],
)
def test_regression_targets_keep_their_shape(load, npz, targets, keys):
    dataset = load(npz(x=floats(2), y=targets), holdout=3, **keys)
    assert dataset.classes is None
    np.testing.assert_array_equal(trained_on(dataset)[1], targets[3:].astype(float), strict=True)


@pytest.mark.parametrize(
    ("targets", "keys", "classes"),
    [
        (CLASSES + 1, {}, 4),
        (CLASSES * 4, {}, 9),
        (CLASSES, {"classes": 10}, 10),
        (np.arange(ROWS) % 30, {}, 30),
        (CLASSES * 50, {"task": "classification"}, 101),
    ],
)
def test_class_numbers_are_never_changed(load, npz, targets, keys, classes):
    dataset = load(npz(x=floats(2), y=targets), holdout=3, **keys)
    assert dataset.classes == classes
    np.testing.assert_array_equal(dataset.train.targets, targets[3:])


@pytest.mark.parametrize(
    "targets",
    [
        CLASSES * 50,
        np.arange(ROWS) + 18,
        CLASSES % 2 * 2 - 1,
        integers(2, 5) * 2 - 1,
        integers(9, 5) - 4,
        integers(256, 4, 4, 3),
    ],
    ids=["sparse", "ages", "signs", "rows of signs", "negatives", "colour images"],
)
def test_targets_that_need_a_decision(refusal, npz, targets):
    assert "data.task=regression" in refusal(npz(x=floats(2), y=targets))


@pytest.mark.parametrize(
    ("targets", "kind", "note"),
    [
        (integers(50, 7), "labels", "each token or pixel"),
        (np.where(integers(4, 7) == 0, -100, integers(50, 7)), "labels", "each token or pixel"),
        (integers(3, 6, 6, dtype=np.uint8), "labels", "each token or pixel"),
        (integers(3, 6, 6, 1, dtype=np.float32), "labels", "each token or pixel"),
        (integers(2, 5), "binary", "multi-hot"),
        (np.eye(3)[CLASSES] + np.outer(np.arange(ROWS) % 6 == 0, [0, 1, 0]), "binary", "multi-hot"),
        (integers(2, 6, 6, 1, dtype=np.float32), "binary", "masks"),
        (integers(2, 6, 6, dtype=bool), "binary", "masks"),
        (np.eye(3)[CLASSES] * 0.7 + 0.1, "distribution", "probabilities"),
        (np.eye(3)[integers(3, 6, 6)], "distribution", "probabilities"),
    ],
)
def test_targets_with_several_values_arrive_unchanged(load, npz, targets, kind, note):
    dataset = load(npz(x=floats(2), y=targets), holdout=3)
    assert (dataset.target_kinds, dataset.classes) == ([kind], None)
    expected = targets[3:].astype(np.int64 if kind == "labels" else np.float64)
    np.testing.assert_array_equal(trained_on(dataset)[1], expected, strict=True)
    assert note in dataset.notes[0]


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 1, 0], [0, 2, 0], [0.5, 0.5, 0]])
def test_a_few_rows_that_are_not_one_hot_are_damage(refusal, npz, row):
    targets = np.eye(3)[CLASSES]
    targets[[7, 30]] = row
    assert "row 8 (index 7): the label" in refusal(npz(x=floats(2), y=targets))


def test_data_classes_holds_for_tokens_and_soft_labels(refusal, npz):
    assert "0..39" in refusal(npz(x=floats(2), y=integers(50, 7)), classes=40)
    assert "3 classes, not 4" in refusal(npz(x=floats(2), y=np.full((ROWS, 3), 1 / 3)), classes=4)


def test_an_npz_without_y_has_no_target(load, refusal, npz):
    dataset = load(npz(x=floats(2)), holdout=3)
    assert (trained_on(dataset)[1], dataset.target_kinds, dataset.classes) == (None, [], None)
    assert "no targets" in dataset.notes[0]
    assert len(load(npz(x_train=floats(2), x_test=floats(2)[:5])).eval) == 5
    assert "lacks y_train" in refusal(npz(x_train=floats(2), y=CLASSES))
    assert "no labels" in refusal(npz(x=floats(2)), classes=3)


@pytest.mark.parametrize("key", ["sample_weight", "w", "sample_weight_train", "w_test"])
def test_weights_in_an_npz_point_to_data_load(load, npz, key):
    dataset = load(npz(x=floats(2), y=CLASSES, **{key: np.ones(ROWS)}))
    assert dataset.train.weights is None
    assert f"'{key}'" in dataset.notes[0]
    assert "data.load" in dataset.notes[0]


def test_a_column_of_text_points_to_data_load(refusal, tmp_path):
    (tmp_path / "t.csv").write_text("survived,sex,age\n0,male,22\n1,female,38\n")
    message = refusal(tmp_path / "t.csv", label="survived")
    assert "column 'sex'" in message
    assert "data.load=" in message


def test_a_drawn_split_is_fixed_disjoint_and_announced(load, npz):
    dataset = load(npz(x=np.arange(ROWS) + 0.5, y=CLASSES), eval_fraction=0.1)
    held_out, trained = (split.inputs[:, 0].astype(int) for split in (dataset.eval, dataset.train))
    assert (
        held_out.tolist() == np.flatnonzero(np.random.RandomState(0).permutation(ROWS) < 6).tolist()
    )
    assert sorted([*held_out, *trained]) == list(range(ROWS))
    np.testing.assert_array_equal(dataset.eval.targets, CLASSES[held_out])
    assert "6 of its 60 samples were drawn" in dataset.notes[0]


def test_a_holdout_takes_the_place_of_the_test_split(load, npz, digits):
    dataset = load(npz(**digits), holdout=5)
    np.testing.assert_array_equal(dataset.eval.inputs[..., 0], digits["x_train"][:5])
    np.testing.assert_array_equal(dataset.train.inputs[..., 0], digits["x_train"][5:])


def test_a_label_of_bytes_that_are_not_utf_8_is_escaped(load, npz):
    dataset = load(npz(x=floats(2), y=np.resize([b"cafe", b"caf\xe9"], ROWS)))
    assert dataset.classes == 2
    assert any("xe9" in note for note in dataset.notes)
