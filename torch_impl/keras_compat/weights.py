"""Keras's initializers and constraints that `torch.nn.init` lacks. Each works in place."""

import math

from torch import Tensor, nn


def truncated_normal_(weight: Tensor, std: float, mean: float = 0.0) -> None:
    """Draws within two deviations of the mean."""
    nn.init.trunc_normal_(weight, mean, std, mean - 2 * std, mean + 2 * std)


def variance_scaling_(
    weight: Tensor, scale: float, mode: str, distribution: str = "truncated_normal"
) -> None:
    """Draws with a variance of `scale` over the fan."""
    window = weight[0, 0].numel()
    fan_in = weight.shape[1] * window
    fan_out = weight.shape[0] * window
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    std = math.sqrt(scale / fans[mode])
    if distribution == "uniform":
        nn.init.uniform_(weight, -math.sqrt(3) * std, math.sqrt(3) * std)
    elif distribution == "normal":
        nn.init.normal_(weight, 0, std)
    else:  # The cut would shrink the deviation by this factor.
        truncated_normal_(weight, std / 0.8796256610342398)


def limit_norm_(
    weight: Tensor,
    dim: int | list[int],
    low: float = 0.0,
    high: float = math.inf,
    rate: float = 1.0,
) -> None:
    """Keras's `MaxNorm`, `UnitNorm` and `MinMaxNorm`."""
    norms = weight.square().sum(dim, keepdim=True).sqrt()
    weight.mul_(norms.lerp(norms.clamp(low, high), rate) / (1e-7 + norms))
