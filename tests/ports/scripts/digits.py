"""What all the scripts here share: the command line, the settings and coloured digits."""

import argparse

import numpy as np

SHAPE = (24, 20, 3)
TRAIN, VALIDATION = 172, 48  # Six batches, the last of 12; three for each of two workers.
BATCH, EPOCHS = 32, 4
RATE, DECAY, CLIP = 0.1, 0.5, 1.0
TIGHT_CLIP = 0.05
DROPOUT = 0.25
NOISE = 12.0  # In levels of 255.
CLASS_WEIGHTS = [0.5 + 0.25 * label for label in range(10)]
LONG_RUN, LATE_EPOCH = 40, 30
FOR_EVER = 100_000
TOKENS = 17


def command_line(known):
    """The data's path and the set of words given, each of which must be in the text `known`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.add_argument("words", nargs="*", help=known)
    args = parser.parse_intermixed_args()
    if unknown := set(args.words) - set(known.split()):
        parser.error(f"unknown words: {' '.join(sorted(unknown))}")
    return args.data, set(args.words)


def load(path):
    """All images (N, H, W, C; uint8) and labels. Each channel has its own pattern and mean."""
    with np.load(path) as saved:
        grey = saved["x_train"][: TRAIN + VALIDATION, 2:26, 4:24]
        labels = saved["y_train"][: TRAIN + VALIDATION]
    green = 0.6 * np.roll(grey, 2, axis=1) + np.linspace(0, 100, SHAPE[1])
    blue = 0.7 * (255 - np.roll(grey, 2, axis=2))
    return np.stack([grey, green, blue], axis=-1).astype("uint8"), labels.astype("int64")


def split(path):
    x, y = load(path)
    return (x[:TRAIN], y[:TRAIN]), (x[TRAIN:], y[TRAIN:])


def as_tokens(path):
    """Each training digit as the darkness of some of its rows, padded with zeros."""
    (x, y), _ = split(path)
    tokens = 1 + x[:, ::2, :, 0].mean(axis=2).astype("int64") // 16
    return np.where(np.arange(tokens.shape[1]) < 6 + y[:, None] // 2, tokens, 0), y


def batches(x, y, order=None):
    order = np.arange(len(x)) if order is None else order
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        yield x[rows], y[rows]


def decayed(epoch):
    return RATE * DECAY**epoch


def dropped_late(epoch):
    return RATE if epoch < LATE_EPOCH else RATE / 10
