"""Plain Keras `fit`, a batch at a time. It imports nothing of twinrun.

usage: fit.py FOLDER MODEL=LOADER ...   FOLDER has `rows.npy`, and gets each model's losses.
"""

import sys
from pathlib import Path

import keras
import keras_models
import loaders
import numpy as np


def losses(model, loaded, batches):
    class_weight = loaded.pop("class_weight", None)
    for rows in batches:
        batch = keras.tree.map_structure(lambda array, rows=rows: array[rows], loaded)
        history = model.fit(**batch, class_weight=class_weight, batch_size=len(rows), verbose=0)
        yield history.history["loss"][0]


if __name__ == "__main__":
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    folder = Path(sys.argv[1])
    for name, loader in (pair.split("=") for pair in sys.argv[2:]):
        keras.utils.set_random_seed(0)
        model = getattr(keras_models, name)()
        found = losses(model, getattr(loaders, loader)(), np.load(folder / "rows.npy"))
        np.save(folder / f"{name}.npy", list(found))
