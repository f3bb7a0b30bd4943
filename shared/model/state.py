"""Weights and optimizer state in the neutral form, as a checkpoint holds them."""

from dataclasses import dataclass, field

from twinrun.shared.model.description import Tensors


@dataclass(frozen=True)
class TrainingState:
    """All that training has changed by the end of `step`."""

    step: int
    weights: Tensors
    optimizer: Tensors = field(default_factory=dict)
    """`TENSOR/SLOT` in Keras's scale. Empty for an optimizer whose state we do not know."""
    optimizer_kind: str = ""
    own: Tensors = field(default_factory=dict)
    """What the neutral form cannot hold exactly, under names that start with the side's."""
