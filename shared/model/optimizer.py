"""What an optimizer declares for one trained tensor."""

from dataclasses import dataclass, field
from typing import Literal

Style = Literal["keras", "torch"]
CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")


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

    @property
    def squares_each_row(self) -> bool:
        """Whether a repeated row of a sparse gradient updates unlike the sum of its repeats."""
        linear = self.kind == "sgd" and not any(map(self.options.get, CLIPS))
        return self.follows == "keras" and self.decoupled and not linear

    @property
    def coupled_decay(self) -> float:
        """The weight decay that it adds to the gradient."""
        return 0.0 if self.decoupled else self.options.get("weight_decay") or 0.0
