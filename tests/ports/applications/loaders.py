"""`data.load` functions, seeded and small."""

import numpy as np

SAMPLES, WORDS, STEPS = 70, 24, 6
CLASS_WEIGHTS = [1.0, 3.0, 0.5]


def draw():
    return np.random.default_rng(0)


def ratings():
    random = draw()
    x = [random.integers(0, 10, SAMPLES), random.integers(0, 12, SAMPLES)]
    y = random.integers(1, 6, SAMPLES).astype("float32")
    return {"x": x, "y": y, "sample_weight": random.uniform(0.2, 3, SAMPLES)}


def named_ratings():
    loaded = ratings()
    return loaded | {"x": {"user": loaded["x"][0], "item": loaded["x"][1]}}


def vectors():
    x = draw().normal(size=(SAMPLES, 6))
    return {"x": x, "y": x[:, :3].argmax(axis=1)}


def class_weighted():
    return vectors() | {"class_weight": dict(enumerate(CLASS_WEIGHTS))}


def soft_labels():
    x = vectors()["x"]
    return {"x": x, "y": np.exp(x[:, :3]) / np.exp(x[:, :3]).sum(axis=1, keepdims=True)}


def multi_hot():
    x = vectors()["x"]
    return {"x": x, "y": (x[:, :3] > 0).astype("float32")}


def two_targets():
    loaded = vectors()
    return loaded | {"y": [loaded["y"], loaded["x"].sum(axis=1, keepdims=True)]}


def named_targets():
    loaded = two_targets()
    return loaded | {"y": {"total": loaded["y"][1], "kind": loaded["y"][0]}}


def no_target():
    return {"x": draw().uniform(size=(SAMPLES, 6))}


def text():
    tokens = draw().integers(1, WORDS, (SAMPLES, STEPS + 1))
    return {"x": tokens[:, :-1], "y": tokens[:, 1:]}


def padded_text():
    """Both the tokens and their labels are 0 after a length that varies."""
    kept = np.arange(STEPS) < draw().integers(1, STEPS + 1, (SAMPLES, 1))
    return {name: values * kept for name, values in text().items()}


def padded_sentences():
    x = padded_text()["x"]
    return {"x": x, "y": x[:, 0] % 3}


def series(shape=(7, 4)):
    x = draw().normal(size=(SAMPLES, *shape))
    return {"x": x, "y": x.reshape(SAMPLES, -1)[:, :3].argmax(axis=1)}


def square_series():
    return series((4, 4))


def wide_series():
    return series((5, 8))


def pictures():
    return series((8, 8, 3))


def channels_first_pictures():
    return series((3, 8, 8))


def volumes():
    return series((4, 5, 6, 2))


def segmented():
    """Label 255 marks pixels that do not count, and some pictures have many."""
    random = draw()
    x = random.uniform(size=(SAMPLES, 8, 8, 3))
    void = random.uniform(size=(SAMPLES, 8, 8)) < random.uniform(size=(SAMPLES, 1, 1))
    return {"x": x, "y": np.where(void, 255, x.argmax(axis=-1))}


def videos():
    return series((3, 4, 4, 2))


def images_from_vectors():
    x = vectors()["x"]
    return {"x": x, "y": draw().uniform(size=(SAMPLES, 4, 6, 2))}


def totals():
    x = vectors()["x"]
    return {"x": x, "y": x.sum(axis=1, keepdims=True)}


def sentences():
    x = text()["x"]
    return {"x": x, "y": x[:, 0] % 3}


def heights():
    """Means that are large beside the deviations, so that their rounding shows."""
    loaded = vectors()
    return loaded | {"x": (1700 + loaded["x"]).astype("float32")}


def centred_pixels():
    """Each picture's mean is exactly 127.5."""
    half = np.random.default_rng(0).integers(0, 256, (100, 3, 6, 3))
    pixels = np.concatenate([half, 255 - half], axis=1).astype("float32")
    return {"x": pixels, "y": half[:, 0, 0].argmax(axis=1)}
