"""Builds the PyTorch model that a config names."""

import random

import numpy as np
import torch
from torch import nn

from torch_impl.compat import AnyRankBatchNorm
from torch_impl.layers import BatchNorm
from twinrun.shared.errors import InputError
from twinrun.shared.train.replica import ReplicaSpec


def build_model(spec: ReplicaSpec) -> nn.Module:
    config = spec.config
    torch.set_default_dtype(getattr(torch, config.dtype))
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(config.seed)
    assert config.model.torch
    model = spec.factories.call("model.torch", config.model.torch, **config.model.args)
    if not isinstance(model, nn.Module):
        raise InputError(f"model.torch gave a {type(model).__name__}. Return a torch.nn.Module.")
    pin_epsilons(model)
    if config.semantics == "native":
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, BatchNorm):
                    native = AnyRankBatchNorm(child.num_features).train(child.training)
                    setattr(parent, name, native)
    return model


def pin_epsilons(model: nn.Module) -> None:
    """Gives each epsilon that would follow the dtype the value that it has in float32."""
    for module in model.modules():
        if isinstance(module, nn.RMSNorm) and module.eps is None:
            module.eps = torch.finfo(torch.float32).eps


def lightning_base(model: nn.Module) -> type | None:
    """Finds a `LightningModule` base by name, since it may come from either of two packages."""
    return next((each for each in type(model).__mro__ if each.__name__ == "LightningModule"), None)


def defines(model: nn.Module, name: str) -> bool:
    """Whether the model has a method of this name that is not its base class's."""
    inherited = getattr(lightning_base(model) or nn.Module, name, None)
    return name in vars(model) or getattr(type(model), name, None) is not inherited
