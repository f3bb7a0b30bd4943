"""The logs of NumPy loops over real digits, made by the `Monitor` that scripts report to."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.support import ROOT
from twinrun.shared.parity.findings import Wording
from twinrun.shared.parity.scripts import batches, data, loop
from twinrun.shared.parity.scripts.evidence import ScriptEvidence
from twinrun.shared.parity.sides import Pair
from twinrun.shared.script.log import ScriptLog
from twinrun.shared.script.mapping import find_mapping
from twinrun.shared.script.monitor import Monitor

with np.load(ROOT / "shared" / "data" / "sample" / "mnist_sample.npz") as saved:
    GREY, LABELS = saved["x_train"][:700, 2:26, 4:24] / 255, saved["y_train"][:700]
IMAGES = np.stack([GREY, np.roll(GREY, 2, 1) / 2, 1 - np.roll(GREY, 2, 2)], -1).astype("float32")
TRAIN, HELD_OUT = np.arange(500), np.arange(500, 700)


def as_stored(images, draw=None):
    return images


def channels_first(images):
    return np.moveaxis(images, -1, 1)


def shuffled(rows, draw):
    return draw.permutation(rows)


def run(
    folder,
    side,
    *,
    rows=TRAIN,
    held_out=HELD_OUT,
    labels=LABELS,
    order=shuffled,
    augment=as_stored,
    prepare=None,
    size=32,
    drop_last=False,
    epochs=4,
    rate=lambda epoch: 0.1,
    seed=0,
    **fields,
):
    """`prepare` makes the model's inputs. By default it gives each framework's own layout."""
    draw = np.random.default_rng([seed, side == "tf"])
    prepare = prepare or (as_stored if side == "tf" else channels_first)
    monitor = Monitor(ScriptLog(side=side))
    monitor.tells_passes = True
    for epoch in range(epochs):
        chosen = order(rows, draw)
        for start in range(0, len(chosen) - (size - 1) * drop_last, size):
            batch = chosen[start : start + size]
            arrays = {"input 0": prepare(augment(IMAGES[batch], draw)), "target 0": labels[batch]}
            monitor.trained_on(len(batch), arrays)
            monitor.updated([rate(epoch)])
        monitor.pass_ended()
        monitor.evaluated({"input 0": prepare(IMAGES[held_out]), "target 0": labels[held_out]})
    monitor.save_arrays(Path(tempfile.mkdtemp(dir=folder)) / "log", monitor.rates)
    return replace(monitor.log, **{"ended": True} | fields)


def compared(keras, torch):
    evidence = ScriptEvidence(())
    logs = {"tf": [keras], "torch": [torch]}
    data.compare(evidence, logs, find_mapping(keras.train.arrays, torch.train.arrays))
    batches.compare_sizes(evidence, logs, has_batch_norm=False)
    batches.compare_order(evidence, logs)
    loop.compare(evidence, Pair(keras, torch))
    return evidence


def causes(evidence):
    """In words, by kind."""
    found = itertools.chain(*evidence.causes.values())
    return {each.kind: Wording(Pair("tf", "torch")).text(each) for each in found}
