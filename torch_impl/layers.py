"""Layers that follow Keras where PyTorch's own do not. Public: use them in a port."""

import torch
from torch import Tensor, nn

__all__ = ["BatchNorm", "Flatten"]


class Flatten(nn.Module):
    """Keras's `Flatten`: features in H, W, C order. On a channels-last tensor it copies nothing."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.movedim(1, -1).flatten(1)


class BatchNorm(nn.Module):
    """Keras's `BatchNormalization`, over axis 1 of an input of any rank.

    The arguments are Keras's: `momentum` weighs the old running value. The running variance is
    the biased one, which no setting of `nn.BatchNorm2d` gives.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.momentum = momentum
        self.eps = epsilon
        self.weight = nn.Parameter(torch.ones(num_features)) if scale else None
        self.bias = nn.Parameter(torch.zeros(num_features)) if center else None
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return self._normalize(inputs, self.running_mean, self.running_var)
        mean = torch.zeros_like(self.running_mean)
        unbiased = torch.zeros_like(self.running_var)
        outputs = self._normalize(inputs, mean, unbiased)
        count = inputs.numel() // self.num_features
        biased = unbiased * ((count - 1) / count) if count > 1 else torch.zeros_like(unbiased)
        self.running_mean.lerp_(mean, 1 - self.momentum)
        self.running_var.lerp_(biased, 1 - self.momentum)
        return outputs

    def _normalize(self, inputs: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Normalizes. In training it writes the batch's statistics to `mean` and `variance`."""
        cudnn = torch.backends.cudnn.enabled
        return torch.batch_norm(
            inputs, self.weight, self.bias, mean, variance, self.training, 1.0, self.eps, cudnn
        )

    def extra_repr(self) -> str:
        return f"{self.num_features}, momentum={self.momentum}, epsilon={self.eps}"
