"""Optimizers with Keras's formulas, arguments and defaults. Public: use them in a port.

Each also takes Keras's common arguments:

- `weight_decay`, which is decoupled. `l2` stands for a Keras L2 regularizer on a group's tensors.
- One of `clipnorm` (each tensor by itself), `global_clipnorm` and `clipvalue`.
- `use_ema`, `ema_momentum` and `ema_overwrite_frequency`. Call `finalize_variable_values()` after
  training, as `fit` does.
- `gradient_accumulation_steps`. Call `zero_grad`, `step` and a scheduler's `step` for every batch.

With `nn.Embedding(sparse=True)` they treat a table as Keras's `fit` does: each occurrence of a
token is squared and clipped by itself. Look a table up once in a step, on all its tokens joined.
When autograd adds the gradients of two lookups, it merges some occurrences for good.
"""

from torch_impl.optimizers.base import KerasOptimizer as KerasOptimizer
from torch_impl.optimizers.formulas import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Nadam,
    RMSprop,
)
from torch_impl.optimizers.formulas import flat_view as flat_view

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop"]
