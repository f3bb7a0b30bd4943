"""Trains each model for a few steps in plain Keras. Arguments: pairs of a factory and a port."""

import importlib
import runpy
import sys

sys.modules.update(dict.fromkeys(("twinrun", "tf_impl", "torch_impl", "runners")))

import keras  # noqa: E402
import numpy as np  # noqa: E402

STEPS, BATCH = 4, 8


def rows(nested, step):
    return keras.tree.map_structure(lambda a: a[step * BATCH : (step + 1) * BATCH], nested)


def predictions(model, data):
    outputs = keras.tree.flatten(model(rows(data["x"], STEPS), training=False))
    return np.concatenate([np.ravel(each) for each in outputs])


for factory, folder in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    module, _, name = factory.partition(":")
    build = getattr(importlib.import_module(module), name)
    keras.utils.set_random_seed(0)
    model = build()
    model.run_eagerly = True
    data = runpy.run_path(f"{folder}/data.py")["load"]()
    before = predictions(model, data)
    losses = []
    for step in range(STEPS):
        model.reset_metrics()
        logs = model.train_on_batch(rows(data["x"], step), rows(data["y"], step), return_dict=True)
        losses.append(logs["loss"])
    np.savez(f"{folder}/keras.npz", before=before, losses=losses, after=predictions(model, data))
