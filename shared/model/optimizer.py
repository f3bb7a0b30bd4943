"""What an optimizer declares for one trained tensor."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from twinrun.shared.model.recipe import Recipe

Style = Literal["keras", "torch"]
CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")
Clip = tuple[str, float]
"""One of `CLIPS`, and its limit."""
AVERAGING = ("use_ema", "ema_momentum", "ema_overwrite_frequency")
"""The options for averaging the weights. An optimizer that keeps no average declares none."""
AVERAGE = "average"
"""The slot that holds a weight's running average."""
ACCUMULATOR = "gradient_accumulator"
"""The slot that holds the sum of a weight's gradients since its last update."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """An optimizer's hyperparameters for one tensor, under Keras's names on both sides."""

    kind: str
    """`adam`, `sgd` and so on; for an optimizer that twinrun does not know, its class's name."""
    follows: Style | None
    """Whose update formula it follows. None for an unknown PyTorch optimizer."""
    lr: float
    decoupled: bool
    """Weight decay shrinks the weight, as in AdamW, instead of joining the gradient."""
    options: dict[str, bool | int | float | None] = field(default_factory=dict)
    """The rest: `beta_1`, `epsilon`, `weight_decay`, `clipnorm` and so on."""
    hooked: bool = False
    """A Lightning hook changes large gradients on their way to it, in a way that `options` omit."""
    epoch_steps: int | None = None
    """If a `Trainer` accumulates for it, the length of an epoch, whose end forces an update."""

    @property
    def squares_each_row(self) -> bool:
        """Whether a repeated row of a sparse gradient updates unlike the sum of its repeats."""
        linear = self.kind == "sgd" and not any(map(self.options.get, CLIPS))
        summed = self.steps_per_update > 1
        return self.follows == "keras" and self.decoupled and not (linear or summed)

    @property
    def steps_per_update(self) -> int:
        """How many steps' gradients it accumulates for one update."""
        return int(self.options.get("gradient_accumulation_steps") or 1)

    @property
    def coupled_decay(self) -> float:
        """The weight decay that it adds to the gradient."""
        return 0.0 if self.decoupled else self.options.get("weight_decay") or 0.0


def runs_train_step(recipe: Recipe) -> bool:
    """Whether the gradients come from a Keras `train_step`, which may have clipped them."""
    return recipe.titles.get("loss") == "train_step"


def nadam_momenta(beta_1: float, updates: int, momentum_decay: float = 1.0) -> np.ndarray:
    """Nadam's momentum at each of its first updates. Its state includes their product."""
    return np.asarray(beta_1 * (1 - 0.5 * 0.96 ** (momentum_decay * np.arange(1, updates + 1))))
