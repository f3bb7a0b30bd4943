"""Models for `capture=true`. Loading this file gives the worker CUDA graphs on the CPU."""

import random

import cpu_graph
import numpy as np
import torch
from torch import nn

from torch_impl import layers, models
from torch_impl.capture import cuda, update
from torch_impl.replica import TorchReplica
from twinrun.shared.train.replica import ReplicaSpec

cpu_graph.install()


def built_in(name):
    ReplicaSpec.data_on_device = True
    return getattr(models, name)()


def small(on_device=True):
    ReplicaSpec.data_on_device = on_device
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 5, stride=3, bias=False), layers.BatchNorm(4), nn.ReLU()),
        *(nn.Dropout(0.25), layers.Flatten(), nn.Linear(256, 10)),
    )


def torch_adam(model):
    optimizer = torch.optim.Adam(model.parameters())
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 8)


def _counts(module, outputs):
    module.calls += 1
    return outputs * (1 if module.calls < 14 else 2)


def _anneals(module, outputs, calls=[]):  # noqa: B006
    calls.append(None)
    return outputs / len(calls)


def _carries(module, outputs):
    module.level = 0.5 * module.level + outputs.detach().mean()
    return outputs + module.level * torch.arange(10)


def _carries_twice(module, outputs):
    module.level = 0.5 * module.level
    module.level = module.level + 1
    return outputs + module.level * torch.arange(10)


def _tallies(module, outputs):
    module.tally["calls"] += 1
    return outputs * (1 if module.tally["calls"] < 14 else 2)


class CountingLoss(nn.CrossEntropyLoss):
    calls = 0

    def forward(self, outputs, targets):
        self.calls += 1
        return super().forward(outputs, targets) * (1 if self.calls < 14 else 2)


HABITS = {
    "carries_twice": _carries_twice,
    "tallies": _tallies,
    "counts": _counts,
    "anneals": _anneals,
    "carries": _carries,
    "branches": lambda _, outputs: outputs if outputs.sum() > 0 else -outputs,
    "selects": lambda _, outputs: outputs * outputs[outputs > 0].mean(),
    "draws": lambda _, outputs: outputs * (2 if random.random() < 0.1 else 1),
    "converts": lambda _, outputs: outputs * torch.from_numpy(np.arange(10.0)),
}


def unrepeatable(habit):
    model = small()
    model.calls = 0
    model.tally = {"calls": 0}
    model.level = torch.zeros(())
    model.register_forward_hook(lambda module, _, outputs: HABITS[habit](module, outputs))
    return model


def refused_by_cuda():
    def refuse(function):
        cpu_graph.capture(function)
        try:
            raise RuntimeError("operation not permitted when stream is capturing")
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    TorchReplica.peak_device_bytes = lambda _: 1
    cuda.capture = refuse
    return small()


def with_a_stale_step():
    """Its replays all get the bias correction of the first step."""
    call = update.CapturedUpdate.__call__
    update.CapturedUpdate.__call__ = lambda self, step: call(self, 1)
    return small()
