"""Weights and optimizer state in the neutral form, as a checkpoint holds them."""

from dataclasses import dataclass, field

from twinrun.shared.model.description import Tensors


@dataclass(frozen=True)
class TrainingState:
    """The weights and optimizer state at the end of `step`."""

    step: int
    weights: Tensors
    optimizer: Tensors = field(default_factory=dict)
    """Slots such as Adam's moments, by `TENSOR/SLOT`. Empty for an unknown optimizer."""
    optimizer_kind: str = ""
    native: Tensors = field(default_factory=dict)
    """State that the neutral form cannot hold exactly. Names start with the side's."""
