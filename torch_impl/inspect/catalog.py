"""The PyTorch modules that twinrun knows: their weights in the neutral form, and their settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_impl.compat import conv_padding
from torch_impl.inspect.hooks import own_dropout
from torch_impl.inspect.layout import feature_order
from torch_impl.inspect.weights import Weight, Weights
from torch_impl.layers import BatchNorm
from twinrun.shared.model.description import NAMING

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
RECURRENT = (nn.LSTM, nn.GRU, nn.RNN)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


@dataclass(frozen=True)
class Part:
    """The part of a module that is one Keras layer. An RNN has one per layer and direction."""

    kind: str
    weights: Weights
    settings: dict[str, Any] = field(default_factory=dict)
    suffix: str = ""
    level: int = 0
    """Parts of one level feed those of the next."""


def is_known(module: nn.Module, naming: int = NAMING) -> bool:
    if isinstance(module, _INSTANCE_NORMS) and not module.track_running_stats:
        return module.affine and naming > 1
    if isinstance(module, nn.RNN | nn.RNNCellBase):
        return naming > 1
    if isinstance(module, RECURRENT):
        return not module.proj_size
    if isinstance(module, nn.LayerNorm | nn.GroupNorm):
        return module.weight is not None
    others = (nn.Linear, nn.Embedding, nn.MultiheadAttention)
    return _is_batch_norm(module) or isinstance(module, CONVOLUTIONS + others)


def parts_of(module: Any, keys: Tensor, columns: Tensor | None = None) -> list[Part]:
    """Splits a known module into Keras layers. `keys` are the sort keys of its input, and
    `columns` the index in its output of each of Keras's features, if they are in another order."""
    if isinstance(module, nn.Linear):
        orders = {0: feature_order(keys, module.in_features), -1: columns}
        kernel = Weight((module.weight,), torch.t, orders)
        return [Part("dense", {"kernel": kernel} | _vectors(module, columns, bias="bias"))]
    if isinstance(module, CONVOLUTIONS):
        return [_convolution(module, columns)]
    if isinstance(module, nn.RNNCellBase):
        return [_recurrent(module, "", keys)]
    if _is_batch_norm(module):
        return [_batch_norm(module, keys)]
    if isinstance(module, nn.LayerNorm):
        order = feature_order(keys, math.prod(module.normalized_shape))
        weights = _vectors(module, order, gamma="weight", beta="bias")
        return [Part("layer_norm", weights, {"epsilon": module.eps})]
    if isinstance(module, (nn.GroupNorm, *_INSTANCE_NORMS)):
        groups = getattr(module, "num_groups", None) or module.num_features
        settings = {"epsilon": module.eps, "groups": groups}
        return [Part("group_norm", _vectors(module, gamma="weight", beta="bias"), settings)]
    if isinstance(module, nn.Embedding):
        lookup = {
            "masks zero": False,
            "padding_idx": module.padding_idx,
            "max_norm": module.max_norm,
        }
        return [Part("embedding", {"embeddings": Weight((module.weight,))}, lookup)]
    if isinstance(module, nn.MultiheadAttention):
        return [_attention(module)]
    assert isinstance(module, RECURRENT)
    several = module.num_layers > 1 or module.bidirectional
    return [
        replace(
            _recurrent(module, f"_l{level}{direction}", None if level else keys),
            suffix=f".l{level}{direction}" if several else "",
            level=level,
        )
        for level in range(module.num_layers)
        for direction in ("", "_reverse")[: 1 + module.bidirectional]
    ]


def window_first(kernel: Tensor) -> Tensor:
    """A convolution's kernel with Keras's axes."""
    return kernel.permute(*range(2, kernel.ndim), 1, 0)


def loose_settings(module: nn.Module) -> dict[str, Any]:
    """The settings of a module whose parameters are each of kind `weight`."""
    is_rms = isinstance(module, nn.RMSNorm)
    return {"normalization": "RMSNorm", "epsilon": module.eps} if is_rms else {}


def _is_batch_norm(module: nn.Module) -> bool:
    """Recognizes BatchNorm by its buffers, so that a user's class counts too."""
    return all(torch.is_tensor(getattr(module, n, None)) for n in ("running_mean", "running_var"))


def _vectors(module: nn.Module, order: Tensor | None = None, **roles: str) -> Weights:
    found = {role: getattr(module, name, None) for role, name in roles.items()}
    return {
        role: Weight((tensor,), orders={0: order}, shape=(-1,))
        for role, tensor in found.items()
        if tensor is not None
    }


def _convolution(module: Any, columns: Tensor | None) -> Part:
    orders = {-2 if isinstance(module, _TRANSPOSED) else -1: columns}
    kernel = Weight((module.weight,), window_first, orders)
    weights = {"kernel": kernel} | _vectors(module, columns, bias="bias")
    settings: dict[str, Any] = {"strides": list(module.stride), "dilation": list(module.dilation)}
    if isinstance(module, _TRANSPOSED):
        ends: Any = zip(module.padding, module.output_padding, strict=True)
        settings["padding"] = [[padding, padding - extra] for padding, extra in ends]
        return Part("conv_transpose", weights, settings)
    settings["groups"] = module.groups
    settings["padding"] = conv_padding(module)
    if module.padding_mode != "zeros":
        settings["padding mode"] = module.padding_mode
    return Part("conv", weights, settings)


def _batch_norm(module: Any, keys: Tensor) -> Part:
    order = feature_order(keys, keys.shape[1]) if keys.ndim == 2 else None
    statistics = {"moving_mean": "running_mean", "moving_variance": "running_var"}
    weights = _vectors(module, order, gamma="weight", beta="bias", **statistics)
    settings: dict[str, Any] = {"epsilon": module.eps} if hasattr(module, "eps") else {}
    if isinstance(module, BatchNorm):
        settings |= {"momentum": module.momentum, "variance": "biased"}
    elif type(module).forward is nn.BatchNorm2d.forward:
        old_weight = "cumulative" if module.momentum is None else 1 - module.momentum
        settings |= {"momentum": old_weight, "variance": "unbiased"}
    return Part("batch_norm", weights, settings)


def _recurrent(module: Any, suffix: str, keys: Tensor | None) -> Part:
    """The layer or cell whose parameters' names end in `suffix`."""
    is_simple = isinstance(module, nn.RNN | nn.RNNCell)
    backwards = suffix.endswith("_reverse")
    gates = None
    if isinstance(module, nn.GRU | nn.GRUCell):  # Keras has z, r, h; PyTorch has r, z, n.
        gates = torch.arange(3 * module.hidden_size).reshape(3, -1)[[1, 0, 2]].flatten()
    rows = None if keys is None else feature_order(keys, module.input_size)

    def parameter(name: str) -> Any:
        return getattr(module, name + suffix)

    weights = {
        "kernel": Weight((parameter("weight_ih"),), torch.t, {0: rows, 1: gates}),
        "recurrent_kernel": Weight((parameter("weight_hh"),), torch.t, {1: gates}),
    }
    settings = {"backwards": backwards, "activation": "tanh", "recurrent activation": "sigmoid"}
    if is_simple:
        settings |= {"activation": module.nonlinearity, "recurrent activation": None}
    if rates := own_dropout(module):  # Such a class has Keras's other settings too.
        settings |= {
            "own dropout": rates.get("input_dropout"),
            "recurrent dropout": rates.get("recurrent_dropout"),
            "activation": None,
            "recurrent activation": None,
        }
    if module.bias:
        biases = parameter("bias_ih"), parameter("bias_hh")
        stacked = gates is not None and getattr(module, "reset_after", True)
        weights["bias"] = Weight(biases, orders={-1: gates}, join="stack" if stacked else "sum")
        settings |= {} if stacked else {"trained biases": len(weights["bias"].trained)}
    return Part("rnn" if is_simple else "lstm" if gates is None else "gru", weights, settings)


def _attention(module: nn.MultiheadAttention) -> Part:
    def third(index: int) -> Callable[[Tensor], Tensor]:
        return lambda joined: joined.chunk(3)[index].t()

    weights = {}
    for index, name in enumerate(("query", "key", "value")):
        if module.in_proj_weight is None:
            kernel = Weight((getattr(module, f"{name[0]}_proj_weight"),), torch.t)
        else:
            kernel = Weight((module.in_proj_weight,), third(index))
        weights[f"{name}_kernel"] = kernel
        if module.in_proj_bias is not None:
            weights[f"{name}_bias"] = Weight((module.in_proj_bias,), third(index))
    weights["output_kernel"] = Weight((module.out_proj.weight,), torch.t)
    weights |= _vectors(module.out_proj, output_bias="bias")
    return Part("attention", weights, {"heads": module.num_heads})
