"""What a conversion reports to the command."""

from dataclasses import dataclass, field
from typing import Literal

from twinrun.shared.config.schema import Precision
from twinrun.shared.parity.verdict import Divergence

STATE_DICT = "state_dict.pt"


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """How close the predictions are in one precision: the output nearest to its tolerance."""

    precision: Precision
    samples: int
    difference: float
    tolerance: float


@dataclass(frozen=True, kw_only=True)
class Proof:
    """The PyTorch side's reply to a `convert` job."""

    verdict: Literal["pass", "fail", "inconclusive"]
    divergence: Divergence | None = None
    reason: str | None = None
    agreements: list[Agreement] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    """Sentences on the outputs to which Keras applies a last function that PyTorch leaves out."""
    placed: dict[str, str] = field(default_factory=dict)
    """The port's tensors that took Keras state outside the neutral form, and what each took."""
    left_as_built: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
