"""Keras's multi-head attention, for what `nn.MultiheadAttention` cannot express."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def attention_weights(
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool,
) -> tuple[Tensor, Tensor]:
    """The weights, and which of them are allowed. A query that may see no key sees them all."""
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = scores if bias is None else scores + bias
    allowed = torch.ones_like(scores[:1, :1], dtype=torch.bool)
    allowed = allowed.tril() if is_causal else allowed
    allowed = allowed if mask is None else allowed & mask
    return scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1), allowed


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
) -> Tensor:
    """Keras's `dot_product_attention`, on tensors whose heads come before their steps."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return attention_weights(query, key, bias, mask, scale, is_causal)[0] @ value


class MultiHeadAttention(nn.Module):
    """Attention whose heads may have any size. In a mask, True marks what may be attended to.

    `features` are those of the query, the key, the value and the output.
    """

    def __init__(
        self,
        features: tuple[int, int, int, int],
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(features[0], num_heads * key_dim, bias)
        self.key = nn.Linear(features[1], num_heads * key_dim, bias)
        self.value = nn.Linear(features[2], num_heads * (value_dim or key_dim), bias)
        self.output = nn.Linear(num_heads * (value_dim or key_dim), features[3], bias)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
        need_weights: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        q, k, v = (
            x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for x in (self.query(query), self.key(key), self.value(value))
        )
        if mask is None and not need_weights:
            rate = self.dropout.p if self.training else 0.0
            heads = F.scaled_dot_product_attention(q, k, v, None, rate, is_causal)
            return self.output(heads.transpose(1, 2).flatten(2))
        mask = mask.unsqueeze(1) if mask is not None and mask.ndim == 3 else mask
        weights, allowed = attention_weights(q, k, None, mask, None, is_causal)
        if self.dropout.p or need_weights:
            # Only then does Keras give nothing to a query that may see no key.
            weights = weights * allowed
        output = self.output((self.dropout(weights) @ v).transpose(1, 2).flatten(2))
        return (output, weights) if need_weights else output
