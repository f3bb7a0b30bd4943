"""Turns a batch into tensors on the model's device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinrun.shared.model.description import DropoutSite
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Batch
from twinrun.shared.train.replica import ReplicaSpec


class DeviceBatch(NamedTuple):
    """The batch of one backward pass. Images are still N, H, W, C."""

    inputs: Tensor
    targets: Tensor
    masks: list[Tensor]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def from_host(batch: Batch, device: torch.device) -> DeviceBatch:
    """Makes the batch and its dropout masks on the host, and copies them to the device."""
    masks = [to_device(mask.view(np.uint8), device) for mask in batch.masks]
    return DeviceBatch(to_device(batch.inputs, device), to_device(batch.targets, device), masks)


class DeviceDataset:
    """Holds the training set and the dropout masks on the device, so that only indices travel."""

    def __init__(self, spec: ReplicaSpec, sites: list[DropoutSite], device: torch.device) -> None:
        data = spec.data
        self._dtype = getattr(torch, spec.config.dtype)
        self._tokens = data.kind == "tokens"
        self._inputs = torch.tensor(data.train.inputs, device=device)
        targets = torch.tensor(data.train.targets, device=device)
        self._targets = targets if data.classes else targets.to(self._dtype)
        self._offset = torch.tensor(data.offset, dtype=self._dtype, device=device)
        self._scale = torch.tensor(data.scale, dtype=self._dtype, device=device)
        self._windows = [
            torch.tensor(rng.mask_pool(spec.config.seed, site.name, site.rate, site.size))
            .to(device, torch.uint8)
            .unfold(0, site.size, 1)
            for site in (sites if spec.config.dropout == "shared" else ())
        ]

    def __call__(self, batch: Batch, device: torch.device) -> DeviceBatch:
        rows, *starts = to_device(batch.indices, device)
        inputs = self._inputs[rows].to(torch.int64 if self._tokens else self._dtype)
        if not self._tokens:
            inputs.sub_(self._offset).div_(self._scale)
        masks = [windows[first] for windows, first in zip(self._windows, starts, strict=True)]
        return DeviceBatch(inputs, self._targets[rows], masks)
