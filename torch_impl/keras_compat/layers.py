"""Keras's layers that PyTorch lacks, or has in another form."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_impl.layers import BatchNorm


def not_ported(what: str, *inputs: Any) -> Any:
    """Stands where the Keras model does something that was not ported."""
    raise NotImplementedError(f"Not ported: {what}")


def same_padding(x: Tensor, kernel_size: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Keras's `same` for `F.pad`. An odd amount has its extra at the end."""
    padding: list[int] = []
    for length, span, step in zip(x.shape[2:], kernel_size, stride, strict=True):
        total = max((math.ceil(length / step) - 1) * step + span - length, 0)
        padding = [total // 2, total - total // 2, *padding]
    return padding


class SamePad(nn.Module):
    """Keras's `same` padding, which with a stride depends on the input's size."""

    def __init__(
        self, kernel_size: Sequence[int], stride: Sequence[int], value: float = 0.0
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = stride
        self.value = value

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, same_padding(x, self.kernel_size, self.stride), value=self.value)


class SameAvgPool(SamePad):
    """Average pooling with `same` padding, which counts in no average."""

    def forward(self, x: Tensor) -> Tensor:
        pool: Any = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3]
        sums = pool(super().forward(x), self.kernel_size, self.stride)
        ones = x.new_ones(1, 1, *x.shape[2:])
        return sums / pool(super().forward(ones), self.kernel_size, self.stride)


class MaskedBatchNorm(BatchNorm):
    """`BatchNorm` whose statistics leave out the steps that a mask hides."""

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None or not self.training:
            return super().forward(inputs)
        x = inputs.movedim(1, -1)
        kept = x[mask]
        count = len(kept) + 1e-7
        mean = kept.sum(0) / count
        variance = (kept - mean).square().sum(0) / count
        self.running_mean.lerp_(mean.detach(), 1 - self.momentum)
        self.running_var.lerp_(variance.detach(), 1 - self.momentum)
        x = (x - mean) * torch.rsqrt(variance + self.eps)
        x = x if self.weight is None else x * self.weight
        return (x if self.bias is None else x + self.bias).movedim(-1, 1)


class CappedLeakyReLU(nn.Module):
    """Keras's `ReLU` with a slope below `threshold`, and a `cap` above."""

    def __init__(self, negative_slope: float, threshold: float, cap: float | None) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        self.threshold = threshold
        self.cap = math.inf if cap is None else cap

    def forward(self, x: Tensor) -> Tensor:
        below = self.negative_slope * (x - self.threshold)
        return torch.where(x > self.threshold, torch.where(x > self.cap, self.cap, x), below)


class Rescaling(nn.Module):
    """Multiplies by `scale`, and adds `offset`."""

    def __init__(self, scale: float, offset: float = 0.0) -> None:
        super().__init__()
        self.scale = scale
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.offset


class Normalization(nn.Module):
    """Standardizes each feature along `dim` with a fixed mean and variance."""

    mean: Tensor
    variance: Tensor

    def __init__(self, mean: Sequence[float], variance: Sequence[float], dim: int = -1) -> None:
        super().__init__()
        self.dim = dim
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("variance", torch.tensor(variance))

    def forward(self, x: Tensor) -> Tensor:
        shape = [1] * x.ndim
        shape[self.dim] = -1
        return (x - self.mean.view(shape)) / self.variance.sqrt().clamp(min=1e-7).view(shape)


def shaped_dropout(x: Tensor, p: float, noise_shape: Sequence[int | None]) -> Tensor:
    """Dropout with one draw along each axis whose length in `noise_shape` is 1."""
    shape = [size or full for size, full in zip(noise_shape, x.shape, strict=True)]
    return x * x.new_empty(shape).bernoulli_(1 - p) / (1 - p)


class ShapedDropout(nn.Module):
    """Keras's `Dropout` with a `noise_shape`. With (None, 1, 1, 1) it is stochastic depth."""

    def __init__(self, p: float, noise_shape: Sequence[int | None]) -> None:
        super().__init__()
        self.p = p
        self.noise_shape = noise_shape

    def forward(self, x: Tensor) -> Tensor:
        return shaped_dropout(x, self.p, self.noise_shape) if self.training else x


class GaussianNoise(nn.Module):
    """Adds normal noise in training."""

    def __init__(self, stddev: float) -> None:
        super().__init__()
        self.stddev = stddev

    def forward(self, x: Tensor) -> Tensor:
        return x + self.stddev * torch.randn_like(x) if self.training else x


class GaussianDropout(nn.Module):
    """Multiplies by normal noise around 1 in training."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.stddev = math.sqrt(rate / (1 - rate))

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + self.stddev * torch.randn_like(x)) if self.training else x


def with_logits(probabilities: Tensor, logits: Tensor) -> Tensor:
    """Leaves the logits on the probabilities. Keras's cross-entropies use them for stability."""
    vars(probabilities)["logits"] = logits
    return probabilities


def with_mask(output: Tensor, mask: Tensor) -> Tensor:
    """Leaves a mask on a model's output, so that the loss skips what it hides."""
    vars(output)["mask"] = mask
    return output


class Softmax(nn.Softmax):
    """A last softmax, which leaves its logits on the output for the loss."""

    def forward(self, input: Tensor) -> Tensor:
        return with_logits(super().forward(input), input)


class Sigmoid(nn.Sigmoid):
    """A last sigmoid, which leaves its logits on the output for the loss."""

    def forward(self, input: Tensor) -> Tensor:
        return with_logits(super().forward(input), input)


def divide_no_nan(x: Tensor | float, y: Tensor) -> Tensor:
    """`x / y`, and 0 where `y` is 0."""
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


class SharedEmbedding(nn.Embedding):
    """A sparse table for several lookups in one pass.

    Keras's gradient has a row for each token of each lookup. Autograd would merge some of those
    as it adds the lookups' gradients, so they are collected and handed over together.
    """

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__(num_embeddings, embedding_dim, sparse=True)
        self.rows: list[tuple[Tensor, Tensor]] = []
        self.link: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        vectors = F.embedding(input, self.weight.detach())
        if not (torch.is_grad_enabled() and self.weight.requires_grad):
            return vectors
        if self.link is None:
            self.link = _CollectedRows.apply(self.weight, self)
        vectors = vectors + self.link
        vectors.register_hook(lambda gradient: self.rows.append((input, gradient)))
        return vectors


class _CollectedRows(torch.autograd.Function):
    """A zero whose backward pass comes after that of every lookup which it was added to."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, table: SharedEmbedding) -> Tensor:
        ctx.table = table
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor, None]:
        table = ctx.table
        tokens = torch.cat([ids.flatten() for ids, _ in table.rows])
        values = torch.cat([rows.reshape(-1, table.embedding_dim) for _, rows in table.rows])
        table.rows.clear()
        table.link = None
        shape = table.weight.shape
        return torch.sparse_coo_tensor(tokens[None], values, shape, check_invariants=False), None
