"""A `port` job on the PyTorch side: saves the converted weights as the written module's."""

from pathlib import Path

import torch

from torch_impl.build import build_model
from twinrun.shared.model.initializers import Spreads, spreads
from twinrun.shared.port.graph import CONVERTED, STATE_DICT
from twinrun.shared.train.replica import ReplicaSpec
from twinrun.shared.train.run_folder import load_tensors


def export(spec: ReplicaSpec, folder: Path) -> Spreads:
    """`folder` is inside the port's. Returns how the module's `build` initializes each tensor."""
    arrays = load_tensors(folder / CONVERTED)
    state = {name: torch.tensor(value) for name, value in arrays.items()}
    torch.save(state, folder.parent / STATE_DICT)
    built = build_model(spec).state_dict()
    return spreads({name: built[name].numpy() for name in state})
