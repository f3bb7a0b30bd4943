"""A `port` job on the PyTorch side: saves the converted weights as a state dict."""

from pathlib import Path

import torch

from twinrun.shared.port.graph import CONVERTED, STATE_DICT
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.run_folder import load_tensors


def export(spec: ReplicaSpec, folder: Path) -> None:
    arrays = load_tensors(folder / CONVERTED)
    torch.save({name: torch.tensor(value) for name, value in arrays.items()}, folder / STATE_DICT)
