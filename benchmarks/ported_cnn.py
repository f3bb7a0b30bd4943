"""Times a written port of mnist_cnn against one with stock layers, loss and optimizer.

It takes the port's folder, and prints the port's relative speed in each of several pairs.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

_PAIRS = 9
_STEPS = 20
_BATCH = 128


def by_hand() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()),
        *(nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )


def seconds(
    model: nn.Module,
    loss: Callable[..., Tensor],
    optimizer: torch.optim.Optimizer,
    data: list[Tensor],
) -> float:
    began = time.perf_counter()
    for rows in torch.arange(_STEPS * _BATCH).split(_BATCH):
        optimizer.zero_grad()
        loss(model(data[0][rows]), data[1][rows]).backward()
        optimizer.step()
    return time.perf_counter() - began


def main(folder: str) -> None:
    sys.path.insert(0, folder)
    port = importlib.import_module("model")
    data = importlib.import_module("train").load_data(f"{folder}/data.npz", "train")
    written = port.build()
    stock = by_hand()
    sides = (
        (stock, nn.CrossEntropyLoss(), torch.optim.Adam(stock.parameters()), data),
        (written, port.loss(), port.optimizer(written), data),
    )
    pairs = [[seconds(*side) for side in sides] for _ in range(1 + _PAIRS)]
    print(json.dumps([stock / ported for stock, ported in pairs[1:]]))  # The first warms up.


if __name__ == "__main__":
    main(sys.argv[1])
