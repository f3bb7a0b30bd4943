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


class HostFeed:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, batch: Batch) -> DeviceBatch:
        masks = [self.tensor(mask.view(np.uint8)) for mask in batch.masks]
        return DeviceBatch(self.tensor(batch.inputs), self.tensor(batch.targets), masks)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)


class DeviceFeed:
    """Holds the training set and the masks' pools, so that only row numbers travel."""

    def __init__(self, spec: ReplicaSpec, sites: list[DropoutSite], device: torch.device) -> None:
        config, data, self._device = spec.config, spec.data, device
        self._inputs, targets = (
            torch.tensor(array, device=device) for array in (data.train.inputs, data.train.targets)
        )
        self._dtype, self._tokens = getattr(torch, config.dtype), data.kind == "tokens"
        self._targets = targets if data.classes else targets.to(self._dtype)
        self._offset, self._scale = (
            torch.tensor(each, dtype=self._dtype, device=device)
            for each in (data.offset, data.scale)
        )
        self._windows = [
            torch.tensor(rng.mask_pool(config.seed, site.name, site.rate, site.size))
            .to(device, torch.uint8)
            .unfold(0, site.size, 1)
            for site in (sites if config.dropout == "shared" else ())
        ]

    def __call__(self, batch: Batch) -> DeviceBatch:
        rows, *starts = torch.from_numpy(batch.indices).to(self._device, non_blocking=True)
        inputs = self._inputs[rows].to(torch.int64 if self._tokens else self._dtype)
        if not self._tokens:
            inputs.sub_(self._offset).div_(self._scale)
        masks = [windows[first] for windows, first in zip(self._windows, starts, strict=True)]
        return DeviceBatch(inputs, self._targets[rows], masks)
