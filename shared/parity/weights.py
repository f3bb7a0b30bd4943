"""The weights that each model made or loaded itself, before twinrun put others in their place."""

from collections.abc import Iterator, Mapping

import numpy as np

from twinrun.shared.model.initializers import gross_difference, initializer_warnings, spreads
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.measures import Cause, Measure, distance, magnitude, split_name
from twinrun.shared.parity.sides import Sides

Weights = Mapping[str, np.ndarray]


class OwnWeights:
    def __init__(self, sides: Sides, theirs: Weights, ours: Weights) -> None:
        self._sides, self._theirs, self._ours = sides, theirs, ours
        self._frozen = set(sides.their_info.untrained) & set(sides.our_info.untrained)
        self._loaded = {name for _, info in sides.each() for name in info.loaded}
        self._measures = {name: self._measure(name) for name in ours}
        self._differing = [name for name, measure in self._measures.items() if measure.differs]

    def compare(self, evidence: Evidence, *, checking: bool) -> None:
        """A check takes every step from the reference's weights, whatever the port starts from."""
        config = self._sides.config
        all_must_agree = checking and config.model.init == "own"
        drawn = [name for name in self._differing if name in self._frozen and self._is_drawn(name)]
        exact = [n for n in self._ours if all_must_agree or (n in self._frozen and n not in drawn)]
        differing = [name for name in exact if name in self._differing]
        evidence.enter((self._measures[name] for name in exact), lambda: self._causes(differing))
        if drawn and not all_must_agree:
            words = f"Each side draws its own values for what is frozen: {_listed(drawn)}"
            evidence.doubt([Cause("initializers", words, "Load the same values on both sides.")])
        if config.model.init == "keras":
            evidence.doubt(self._half_converted())
        elif config.model.init != "own" and (checking or config.semantics != "native"):
            evidence.doubt(self._replaced(evidence))

    def _measure(self, name: str) -> Measure:
        theirs, size = self._theirs[name], magnitude(self._theirs[name])
        figures = distance(theirs, self._ours[name]), self._sides.rounding.tolerance(0, size), size
        return Measure(1, "weights", *split_name(name), *figures)

    def _varies(self, name: str) -> bool:
        return bool(np.ptp(self._theirs[name]) and np.ptp(self._ours[name]))

    def _is_drawn(self, name: str) -> bool:
        return name not in self._loaded and self._varies(name)

    def _causes(self, names: list[str]) -> list[Cause]:
        moved = [name for name in names if self._is_reordered(name)]
        frozen = [name for name in names if name in self._frozen]
        others = [name for name in names if name not in moved + frozen]
        causes = [self._order_cause(name) for name in moved if name not in frozen]
        if frozen:
            how = (
                "the same values in another order" if set(frozen) <= set(moved) else "other values"
            )
            words = f"what is frozen has {how} in {self._sides.our_name}: {_listed(frozen)}"
            causes.append(Cause("frozen_values", words, "Load the same values on both sides."))
        if others:
            fix = (
                "With model.init=own, the port must load the Keras model's weights. "
                "Leave it out to start both sides from the same ones."
            )
            causes.append(Cause("weights", f"the weights differ: {_listed(others)}", fix))
        return causes

    def _order_cause(self, name: str) -> Cause:
        words = f"{name} has the same values in another order in {self._sides.our_name}"
        if any(name in note for note in self._sides.ours.notes):
            fix = "After a flatten, reorder its rows from Keras's H, W, C to PyTorch's C, H, W."
        else:
            fix = "Check how it is transposed or permuted, and the order of a GRU's gates."
        return Cause("weights_order", words, fix)

    def _is_reordered(self, name: str) -> bool:
        theirs, ours = (np.sort(each[name], axis=None) for each in (self._theirs, self._ours))
        return distance(theirs, ours) <= self._measures[name].tolerance

    def _half_converted(self) -> Iterator[Cause]:
        """A port that holds some of Keras's very values was meant to hold them all."""
        trained = (name for name in self._ours if name not in self._frozen)
        # An LSTM's bias starts from two values, which can be the same without loading.
        converted = any(
            self._is_reordered(n) and len(np.unique(self._ours[n])) > 2 for n in trained
        )
        if converted and (wrong := [name for name in self._differing if name not in self._frozen]):
            words = f"The port loads Keras's weights, but these differ: {_listed(wrong)}"
            yield Cause("initializers", words, "model.init=own checks a conversion.")

    def _structure(self, name: str) -> str | None:
        """What mean and deviation cannot tell: an identity, or parallel layers that are copies."""
        layer, role = split_name(name)
        if role == "bias" and len(np.unique(self._ours[name])) == 2 and self._is_reordered(name):
            return "the same constants at other places"
        if not role.endswith("kernel") or any(s.low_precision for _, s in self._sides.each()):
            return None
        pair = [each[name] for each in (self._theirs, self._ours)]
        heads = [each.ravel()[:4096] for each in pair]
        few, many = sorted(len(np.unique(head)) / len(head) for head in heads)
        if few <= 0.5 and many > 0.9:
            return "repeated values on one side only"
        model = self._sides.theirs
        sources = next(each.input.sources for each in model.layers if each.name == layer)
        parallel = (x for x in model.layers if x.input.sources == sources and x.name != layer)
        for other in (each for each in parallel if role in each.shapes):
            twin = f"{other.name}/{role}"
            copies = [np.array_equal(w[name], w[twin]) for w in (self._theirs, self._ours)]
            if copies[0] != copies[1]:
                return f"a copy of the parallel {other.name} on one side only"
        return None

    def _replaced(self, evidence: Evidence) -> Iterator[Cause]:
        """Of the tensors that start from the seed here, and will not in the user's scripts."""
        sides = self._sides
        names = [name for name in self._differing if name not in self._frozen]
        loaded = [name for name in names if name in self._loaded and self._varies(name)]
        if loaded:
            words = f"Keras loads or sets weights that the port does not have: {_listed(loaded)}"
            fix = "Load them in the port too, or start both sides from them with model.init=keras."
            yield Cause("initializers", words, fix)
        theirs, ours = (
            spreads({n: each[n] for n in self._ours}) for each in (self._theirs, self._ours)
        )
        gross = {}
        for name in (name for name in names if name not in loaded):
            layer, role = split_name(name)
            found = sides.theirs.layer(layer)
            how = found and gross_difference(found, role, theirs[name], ours[name])
            if how := how or self._structure(name):
                gross[name] = how
        if gross:
            name, how = next(iter(gross.items()))
            both = sides.both(*(f"{s[name][0]:.3g} ± {s[name][1]:.3g}" for s in (theirs, ours)))
            words = (
                f"The initializers differ grossly for {_listed(list(gross))}, with {how}: {both}"
            )
            yield Cause("initializers", words, "Initialize the port as Keras does.")
        elif not loaded:
            found_spreads = {sides.their_name: theirs, sides.our_name: ours}
            evidence.warnings += map(sides.in_users_names, initializer_warnings(found_spreads))


def _listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
