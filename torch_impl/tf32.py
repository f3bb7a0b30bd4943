"""Whether a GPU computes float32 in TF32, of which PyTorch keeps an old and a new setting."""

from typing import Any

import torch

_BACKENDS: Any = torch.backends
_OPS = {"matrix products": _BACKENDS.cuda.matmul, "convolutions": _BACKENDS.cudnn.conv}


def tf32_in_use() -> dict[str, bool]:
    """By kind of operation. It reads the new settings, which follow the old and never raise."""
    return {name: op.fp32_precision == "tf32" for name, op in _OPS.items()}


def set_tf32(enabled: bool) -> None:
    """Sets both, since reading an old setting raises if the new one differs from it.

    Lightning's `Trainer` and `torch.backends.cudnn.flags` read the old ones.
    """
    _BACKENDS.cuda.matmul.allow_tf32 = enabled
    _BACKENDS.cudnn.allow_tf32 = enabled
    for op in (*_OPS.values(), _BACKENDS.cudnn.rnn):  # Else they may inherit a user's setting.
        op.fp32_precision = "tf32" if enabled else "ieee"
    # A user's `set_float32_matmul_precision` sets the CPU's too, which must not contradict these.
    _BACKENDS.mkldnn.matmul.fp32_precision = "ieee"
