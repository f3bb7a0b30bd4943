"""Trains each written port for a few steps in plain PyTorch. Arguments: the ports' folders."""

import importlib
import sys

sys.modules.update(
    dict.fromkeys(("twinrun", "tf_impl", "torch_impl", "runners", "keras", "tensorflow"))
)

import numpy as np  # noqa: E402
import torch  # noqa: E402

STEPS, BATCH = 4, 8


def batch(nested, step):
    """Images have their channels first, and all else is as in Keras."""
    if isinstance(nested, dict):
        return {key: batch(each, step) for key, each in nested.items()}
    if isinstance(nested, list):
        return [batch(each, step) for each in nested]
    rows = torch.from_numpy(nested[step * BATCH : (step + 1) * BATCH])
    return rows.permute(0, 3, 1, 2) if rows.ndim == 4 else rows


@torch.no_grad()
def predictions(model, data):
    outputs = model.eval()(batch(data["x"], STEPS))
    model.train()
    outputs = dict(sorted(outputs.items())).values() if isinstance(outputs, dict) else outputs
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    return torch.cat([(x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten() for x in outputs])


def train(folder):
    port, data = importlib.import_module("model"), importlib.import_module("data").load()
    model = port.pretrained()
    made = port.optimizer(model)
    optimizer, *schedulers = made if isinstance(made, tuple) else [made]
    before = predictions(model, data)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = port.loss()(model(batch(data["x"], step)), batch(data["y"], step))
        loss = loss + (model.penalty() if hasattr(model, "penalty") else 0)
        loss.backward()
        for each in (optimizer, *schedulers):
            each.step()
        losses.append(loss.item())
    np.savez(f"{folder}/torch.npz", before=before, losses=losses, after=predictions(model, data))


for folder in sys.argv[1:]:
    sys.path.insert(0, folder)
    try:
        train(folder)
    except Exception as error:
        np.savez(f"{folder}/torch.npz", error=repr(error))
    sys.path.remove(folder)
    for name in ("model", "data", "keras_compat"):
        sys.modules.pop(name, None)
