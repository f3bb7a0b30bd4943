"""Builds the PyTorch model and the loss that a config asks for."""

import math
import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torch_impl.compat import AnyRankBatchNorm
from torch_impl.inspect.layout import Permutation
from torch_impl.layers import BatchNorm
from twinrun.shared.errors import InputError
from twinrun.shared.model.description import Description
from twinrun.shared.model.recipe import LossSpec
from twinrun.shared.train.replica import ReplicaSpec

Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps the model's outputs, and targets in Keras's order, to a scalar."""


def build_model(spec: ReplicaSpec) -> nn.Module:
    config = spec.config
    torch.set_default_dtype(getattr(torch, config.dtype))
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(config.seed)
    assert config.model.torch
    model = spec.factories.call("model.torch", config.model.torch, **config.model.args)
    if not isinstance(model, nn.Module):
        raise InputError(f"model.torch gave a {type(model).__name__}. Return a torch.nn.Module.")
    if config.semantics == "native":
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, BatchNorm):
                    native = AnyRankBatchNorm(child.num_features).train(child.training)
                    setattr(parent, name, native)
    return model


def lightning_base(model: nn.Module) -> type | None:
    """Finds a `LightningModule` base by name, since it may come from either of two packages."""
    return next((each for each in type(model).__mro__ if each.__name__ == "LightningModule"), None)


def specified_loss(loss_spec: LossSpec, description: Description, output: Permutation) -> Loss:
    smoothing = loss_spec.label_smoothing
    ends_in_sigmoid = description.output.ends_in("sigmoid")

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        if loss_spec.name == "cross_entropy":
            return functional.cross_entropy(outputs, targets, label_smoothing=smoothing)
        targets = _laid_out_like(outputs, targets, output)
        if loss_spec.name == "binary_cross_entropy":
            targets = targets * (1 - smoothing) + smoothing / 2
            if ends_in_sigmoid:
                return functional.binary_cross_entropy(outputs, targets)
            return functional.binary_cross_entropy_with_logits(outputs, targets)
        if loss_spec.name == "huber":
            return functional.huber_loss(outputs, targets, delta=loss_spec.delta)
        distance = functional.mse_loss if loss_spec.name == "squared_error" else functional.l1_loss
        return distance(outputs, targets)

    return loss


def user_loss(spec: ReplicaSpec, function: Loss, outputs: Tensor, output: Permutation) -> Loss:
    """Gives a user's loss its targets in the layout it expects, judged on sample `outputs`."""

    def as_stored(outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.mean(function(outputs, targets))

    def laid_out(outputs: Tensor, targets: Tensor) -> Tensor:
        return as_stored(outputs, _laid_out_like(outputs, targets, output))

    if spec.data.classes:
        return laid_out if outputs[0].numel() == 1 else as_stored
    if output.is_identity:
        return as_stored
    # A loss may move the target's axes itself. It is lowest where output and target are aligned.
    shape = len(outputs), *spec.data.train.targets.shape[1:]
    drawn = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
    perfect = output.to_keras(drawn).reshape(shape).to(outputs)
    return min((as_stored, laid_out), key=lambda loss: _misfit(loss, drawn, perfect))


def _misfit(loss: Loss, outputs: Tensor, targets: Tensor) -> tuple[float, float]:
    """Ranks a loss by its largest tensor, which betrays a broadcast, and then by its value."""
    try:
        with warnings.catch_warnings(action="ignore"), _LargestTensor() as largest:
            value = float(loss(outputs, targets))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return math.inf, math.inf
    return max(largest.values, outputs.numel()), value


class _LargestTensor(TorchFunctionMode):
    """Records the number of values in the largest result of any operation."""

    values = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.values = max(self.values, result.numel() if isinstance(result, Tensor) else 0)
        return result


def _laid_out_like(outputs: Tensor, targets: Tensor, output: Permutation) -> Tensor:
    return output.from_keras(targets.to(outputs.dtype).reshape(len(targets), -1), outputs.shape)
