"""Turns a batch into tensors on the model's device."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twinrun.shared.data.arrays import mapped
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.description import DropoutSite
from twinrun.shared.train import rng
from twinrun.shared.train.plan import Batch, HostBatch
from twinrun.shared.train.replica import ReplicaSpec


class DeviceBatch(NamedTuple):
    """The batch of one backward pass. Images are still N, H, W, C."""

    examples: Examples
    masks: list[Tensor]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def tensors(examples: Examples, device: torch.device) -> Examples:
    return Examples(*(mapped(partial(to_device, device=device), part) for part in examples))


def from_host(batch: HostBatch, device: torch.device) -> DeviceBatch:
    masks = (mask.view(np.uint8) if mask.dtype == bool else mask for mask in batch.masks)
    return DeviceBatch(tensors(batch.examples, device), [to_device(each, device) for each in masks])


class HostDataset:
    """Makes each batch and its masks on the host, and sends them whole."""

    def send(self, batch: Batch, device: torch.device) -> Any:
        return from_host(batch.arrays, device)

    def assemble(self, sent: DeviceBatch) -> DeviceBatch:
        return sent


class DeviceDataset:
    """Holds the training set and the dropout masks on the device, so that only indices travel."""

    def __init__(self, spec: ReplicaSpec, sites: list[DropoutSite], device: torch.device) -> None:
        self._data = data = spec.data
        dtype = getattr(torch, spec.config.dtype)
        self._arrays = [torch.tensor(each, device=device) for each in data.train.arrays]
        self._dtypes = [
            getattr(torch, n) for n in data.dtypes(data.train, spec.config.dtype).arrays
        ]
        self._offset = torch.tensor(data.offset, dtype=dtype, device=device)
        self._scale = torch.tensor(data.scale, dtype=dtype, device=device)
        self._windows = [
            torch.tensor(rng.mask_pool(spec.config.seed, site))
            .to(device, torch.uint8 if site.draws == "mask" else None)
            .unfold(0, site.size, 1)
            for site in (sites if spec.config.dropout == "shared" else ())
        ]

    def send(self, batch: Batch, device: torch.device) -> Any:
        return to_device(batch.indices, device)

    def assemble(self, sent: Tensor) -> DeviceBatch:
        rows, *starts = sent
        pairs = zip(self._arrays, self._dtypes, strict=True)
        examples = self._data.train.nested(array[rows].to(dtype) for array, dtype in pairs)
        if self._data.is_scaled:
            examples.inputs.sub_(self._offset).div_(self._scale)
        masks = [windows[first] for windows, first in zip(self._windows, starts, strict=True)]
        return DeviceBatch(examples, masks)
