"""Why two optimizers' updates differ, or would later."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from twinrun.shared.config.schema import Framework, side_of
from twinrun.shared.model.optimizer import AVERAGING
from twinrun.shared.parity.causes.optimizer import (
    accepted_fields,
    accumulation_causes,
    formula_causes,
)
from twinrun.shared.parity.causes.optimizer_formulas import (
    Formula,
)
from twinrun.shared.parity.causes.update_history import UpdateHistory
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import (
    split_name,
)
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.trace import TraceStep

_LATENT_FIELDS = (
    *(("weight_decay", "decoupled"), ("amsgrad",), ("clip",), ("centered",), ("nesterov",)),
    *(("epsilon", "epsilon_style"), ("beta_1",), ("beta_2",), ("rho",), ("momentum",)),
    *(("momentum_decay",), ("initial_accumulator_value",), ("lr_decay",)),
    *(("gradient_accumulation_steps",), AVERAGING),
)
"""The fields of a `Formula` that can differ without a few steps showing it."""
_OF_ANY_OPTIMIZER = ("weight_decay", "amsgrad", "gradient_accumulation_steps", "use_ema")
"""The fields that mean the same in an optimizer whose formula twinrun does not know."""


class UpdateDiagnosis:
    """The causes that the latest `steps` and each tensor's history of updates point to."""

    def __init__(
        self, sides: Sides, steps: Pair[TraceStep], histories: dict[str, UpdateHistory]
    ) -> None:
        self._sides = sides
        self._steps = steps
        self._histories = histories

    def causes(
        self, differing: list[str], rate_causes: Callable[[np.ndarray], list[Finding]]
    ) -> list[Finding]:
        """What the formulas and rates of the `differing` tensors explain."""
        causes = []
        explained = set()
        for name in differing:
            if not (history := self._histories.get(name)):
                causes.append(self._untrained_cause(name))
                continue
            rates = np.array([step.rates for step in history.steps]).T
            alike = history.formulas, rates.tobytes()
            if alike in explained or self._clipnorm_groups_differ(name):
                continue
            if found := self._formula_causes(name) + rate_causes(rates):
                explained.add(alike)
                causes += found
        return causes + self._accumulation_causes()

    def momentum_causes(self) -> list[Finding]:
        """Differences that only a change of learning rate, after the checked steps, would show."""
        if "sgd_momentum" in self._sides.accepted:
            return []
        for name, history in self._histories.items():
            reference, candidate = history.formulas
            restyled = replace(reference, momentum_style=candidate.momentum_style)
            if reference.momentum and candidate.momentum and restyled != reference:
                return formula_causes(Pair(reference, restyled), name)
        return []

    def latent_causes(self) -> Iterator[tuple[str, Finding]]:
        """Each with its layer, the settings that differ and that these steps could not show.

        The updates agree, so one that would have shown is made up for, as clipping is in a hook.
        """
        yield from (("optimizer", cause) for cause in self._accumulation_causes())
        accepted = accepted_fields(self._sides)
        for fields in (fields for fields in _LATENT_FIELDS if fields[0] not in accepted):
            changed: dict[str, Pair[Formula]] = {}
            for name, history in self._histories.items():
                reference, candidate = history.formulas
                formula = reference.with_fields_of(candidate, fields)
                applies = reference.known or fields[0] in _OF_ANY_OPTIMIZER
                idle = fields[0] == "weight_decay" and not history.steps[-1].given.weight.any()
                if applies and not idle and formula.differences(reference):
                    changed[name] = Pair(reference, formula)
            if not any(self._would_show(name, formulas) for name, formulas in changed.items()):
                for name, formulas in changed.items():
                    layer, _ = split_name(name)
                    yield from ((layer, cause) for cause in self.differences(formulas, layer))

    def fields_left_to_the_loop(self) -> tuple[str, ...]:
        """A port whose optimizer keeps no average may keep one in its loop. That is a doubt."""
        sides = (side_of(cast(Framework, name)) for name in self._sides.names)
        averages = (
            any(each.options.get("use_ema") for each in step.optimizer.values())
            for step in self._steps
        )
        by_side = dict(zip(sides, averages, strict=True))
        return AVERAGING if by_side == {"tf": True, "torch": False} else ()

    def differences(self, formulas: Pair[Formula], layer: str) -> list[Finding]:
        """Names the differences between two formulas, but for those left to the port's loop."""
        reference, candidate = formulas
        candidate = candidate.with_fields_of(reference, self.fields_left_to_the_loop())
        return formula_causes(Pair(reference, candidate), layer)

    def _accumulation_causes(self) -> list[Finding]:
        name = next(iter(self._histories), None)
        return accumulation_causes(self._steps.map(lambda s: s.optimizer[name])) if name else []

    def _would_show(self, name: str, formulas: Pair[Formula]) -> bool:
        if not formulas.reference.known:
            return False
        fits = formulas.map(lambda formula: self._histories[name].is_reproduced_by(formula, 0))
        return fits.reference and not fits.candidate

    def _formula_causes(self, name: str) -> list[Finding]:
        history = self._histories[name]
        reference, candidate = history.formulas
        layer, _ = split_name(name)
        accumulating = reference.with_fields_of(candidate, ["gradient_accumulation_steps"])
        if accumulating != reference:
            return formula_causes(Pair(reference, accumulating), layer)
        if not (reference.known and candidate.known):
            differ = candidate.kind != reference.kind
            return formula_causes(history.formulas, layer) if differ else []
        one, other = map(history.fitted_formula, (0, 1))
        return self.differences(Pair(one, other), layer) if one and other else []

    def _clipnorm_groups_differ(self, name: str) -> bool:
        """Whether both sides clip each tensor by its norm, in a layer that they split unalike."""
        layer = self._sides.reference.layer(split_name(name)[0])
        formulas = self._histories[name].formulas if name in self._histories else ()
        clips = {formula.clip and formula.clip[0] for formula in formulas}
        return clips == {"clipnorm"} and bool(layer and layer.kind in ("attention", "gru"))

    def causes_outside_the_formula(
        self, differing: Iterable[str], changed_by_hooks: set[str]
    ) -> list[Finding]:
        for name in differing:
            if self._clipnorm_groups_differ(name):
                words = "clipnorm clips each tensor, and {layer} has other tensors in PyTorch"
                fix = "Clip its query, key and value apart, and a GRU's two biases together."
                return [Finding("clipping", words, fix, layer=split_name(name)[0])]
            reference, candidate = (step.optimizer.get(name) for step in self._steps)
            hooked = candidate and candidate.hooked
            if hooked and reference and (clip := Formula.declared(reference, 1).clip):
                words = "a hook in {candidate} does not clip as {reference}'s {how}={limit:g} does"
                fix = "Clip all of the optimizer's gradients, once."
                return [Finding("clipping", words, fix, how=clip[0], limit=clip[1])]
            if hooked or name in changed_by_hooks:
                words = "a hook changes the gradient of {tensor} in {candidate}"
                fix = "Do in it what the Keras optimizer does."
                return [Finding("gradient_hook", words, fix, tensor=name)]
        return []

    def _untrained_cause(self, name: str) -> Finding:
        layer, _ = split_name(name)
        for side, info in self._sides.each():
            if name in info.description.frozen:
                fix = "Freeze the same layers on both sides."
                words = "{layer} is frozen in {side} only"
                return Finding("frozen", words, fix, layer=layer, side=side)
        names = self._sides.names
        side = names.reference if name in self._steps.candidate.optimizer else names.candidate
        words = "the optimizer in {side} was not given the weights of {layer}"
        fix = "Build the optimizer from model.parameters()."
        return Finding("not_optimized", words, fix, layer=layer, side=side)
