"""One tensor's updates over the checked steps, and which formulas reproduce them."""

import math
from dataclasses import dataclass, field

import numpy as np

from twinrun.shared.parity.causes.optimizer_formulas import Formula, Simulation, StepInput
from twinrun.shared.parity.measures import Measure, distance, magnitude
from twinrun.shared.parity.sides import Pair


@dataclass(frozen=True)
class SubsampledStep:
    """A few hundred elements of one tensor at one step, and the measure of its whole update."""

    given: StepInput
    rates: Pair[float]
    updates: Pair[np.ndarray]
    measure: Measure


@dataclass
class UpdateHistory:
    """The updates of one tensor that both sides train, and the formulas that they declare."""

    formulas: Pair[Formula]
    steps: list[SubsampledStep] = field(default_factory=list)
    expected: Formula | None = None
    """The reference's formula with the accepted differences, if it is one that twinrun knows."""
    simulations: tuple[Simulation, Simulation] | None = None
    """Of the reference's formula without and with the accepted differences, if there are any."""

    def fitted_formula(self, side: int) -> Formula | None:
        """Of the formulas that reproduce a side's updates, the nearest to the one it declares."""
        variants = self.formulas[side].variants(self.formulas.reference)
        return next((each for each in variants if self.is_reproduced_by(each, side)), None)

    def is_reproduced_by(self, formula: Formula, side: int, rates_of: int | None = None) -> bool:
        """Whether `formula` gives the updates of a side: 0 is the reference and 1 the candidate."""
        simulation = Simulation(formula)
        for each in self.steps:
            observed = each.updates[side]
            growth = max(1, magnitude(observed) / (each.measure.size or math.inf))
            rate = each.rates[side if rates_of is None else rates_of]
            with np.errstate(all="ignore"):
                update = simulation.update(each.given, rate)
            if not distance(update, observed) <= each.measure.tolerance * growth:
                return False
        return True
