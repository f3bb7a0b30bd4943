"""The weights stage: those that each model made or loaded itself, before twinrun replaced them."""

from collections.abc import Iterator

import numpy as np

from twinrun.shared.model.initializers import gross_difference, initializer_warnings, spreads
from twinrun.shared.parity.evidence import Evidence
from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.measures import Measure, distance, magnitude, split_name
from twinrun.shared.parity.sides import Pair, Sides
from twinrun.shared.parity.trace import TensorMap

_LOAD_THE_SAME = "Load the same values on both sides."


class InitialWeights:
    """The weights with which the two models would start in the user's own scripts."""

    def __init__(self, sides: Sides, weights: Pair[TensorMap]) -> None:
        self._sides = sides
        self._weights = weights
        self._frozen = set(sides.infos.reference.untrained) & set(sides.infos.candidate.untrained)
        self._loaded = {name for info in sides.infos for name in info.loaded}
        self._measures = {name: self._measure(name) for name in weights.candidate}
        self._differing = [name for name, measure in self._measures.items() if measure.differs]

    def compare(self, evidence: Evidence, *, replays_steps: bool) -> None:
        """A check `replays_steps` from the reference's weights, whatever the port starts from."""
        config = self._sides.config
        all_must_agree = replays_steps and config.model.init == "own"
        frozen = [name for name in self._differing if name in self._frozen]
        drawn = [name for name in frozen if name not in self._loaded and self._varies(name)]
        fixed = self._frozen.difference(drawn)
        exact = [name for name in self._measures if all_must_agree or name in fixed]
        differing = [name for name in exact if name in self._differing]
        evidence.add((self._measures[name] for name in exact), lambda: self._causes(differing))
        if drawn and not all_must_agree:
            words = "Each side draws its own values for what is frozen: {tensors}"
            evidence.doubt_unless_accepted([_about("initializers", drawn, words, _LOAD_THE_SAME)])
        trained = [name for name in self._differing if name not in self._frozen]
        if config.model.init == "keras":
            evidence.doubt_unless_accepted(self._half_converted(trained))
        elif config.model.init != "own" and (replays_steps or config.semantics != "native"):
            evidence.doubt_unless_accepted(self._initializers(trained, evidence))

    def _values(self, name: str) -> Pair[np.ndarray]:
        return self._weights.map(lambda weights: weights[name])

    def _measure(self, name: str) -> Measure:
        values = self._values(name)
        size = magnitude(values.reference)
        tolerance = self._sides.rounding.tolerance(0, size)
        return Measure(1, "weights", *split_name(name), distance(*values), tolerance, size)

    def _varies(self, name: str) -> bool:
        return all(map(np.ptp, self._values(name)))

    def _is_reordered(self, name: str) -> bool:
        in_order = self._values(name).map(lambda value: np.sort(value, axis=None))
        return distance(*in_order) <= self._measures[name].tolerance

    def _causes(self, names: list[str]) -> list[Finding]:
        moved = [name for name in names if self._is_reordered(name)]
        frozen = [name for name in names if name in self._frozen]
        causes = [self._order_cause(name) for name in moved if name not in frozen]
        if frozen:
            words = "what is frozen has other values in {candidate}: {tensors}"
            if set(frozen) <= set(moved):
                words = words.replace("other values", "the same values in another order")
            causes.append(_about("frozen_values", frozen, words, _LOAD_THE_SAME))
        if others := [name for name in names if name not in moved + frozen]:
            fix = (
                "With model.init=own, the port must load the Keras model's weights. "
                "Leave it out to start both sides from the same ones."
            )
            causes.append(_about("weights", others, "the weights differ: {tensors}", fix))
        return causes

    def _order_cause(self, name: str) -> Finding:
        words = "{tensors} has the same values in another order in {candidate}"
        fix = "Check how it is transposed or permuted, and the order of a GRU's gates."
        if name in self._sides.candidate.after_flatten:
            fix = "After a flatten, reorder its rows from Keras's H, W, C to PyTorch's C, H, W."
        return _about("weights_order", [name], words, fix)

    def _half_converted(self, differing: list[str]) -> Iterator[Finding]:
        """A port that holds some of Keras's very values was meant to hold them all."""
        weights = self._weights.candidate
        trained = (name for name in weights if name not in self._frozen)
        # An LSTM's bias starts from two values, which can be the same without loading.
        converted = any(self._is_reordered(n) and len(np.unique(weights[n])) > 2 for n in trained)
        if converted and differing:
            words = "The port loads Keras's weights, but these differ: {tensors}"
            yield _about("initializers", differing, words, "model.init=own checks a conversion.")

    def _initializers(self, differing: list[str], evidence: Evidence) -> Iterator[Finding]:
        """Compares what starts from the seed here, and will not in the user's scripts."""
        loaded = [name for name in differing if name in self._loaded and self._varies(name)]
        if loaded:
            words = "Keras loads or sets weights that the port does not have: {tensors}"
            fix = "Load them in the port too, or start both sides from them with model.init=keras."
            yield _about("initializers", loaded, words, fix)
        found = self._weights.map(lambda each: spreads({n: each[n] for n in self._measures}))
        gross = {}
        for name in (name for name in differing if name not in loaded):
            layer, role = split_name(name)
            described = self._sides.reference.layer(layer)
            how = described and gross_difference(described, role, *(each[name] for each in found))
            if how := how or self._structure(name):
                gross[name] = how
        if gross:
            name, how = next(iter(gross.items()))
            values = found.map(lambda each: f"{each[name][0]:.3g} ± {each[name][1]:.3g}")
            words = "The initializers differ grossly for {tensors}, with {how}: {values}"
            fix = "Initialize the port as Keras does."
            yield _about("initializers", list(gross), words, fix, how=how, values=values)
        elif not loaded:
            warnings = initializer_warnings(dict(zip(self._sides.names, found, strict=True)))
            evidence.warnings += [Finding("initializers", "{text}", text=w) for w in warnings]

    def _structure(self, name: str) -> str | None:
        """What mean and deviation cannot tell: an identity, or parallel layers that are copies."""
        layer, role = split_name(name)
        values = self._values(name)
        if role == "bias" and len(np.unique(values.candidate)) == 2 and self._is_reordered(name):
            return "the same constants at other places"
        if not role.endswith("kernel") or any(info.low_precision for info in self._sides.infos):
            return None
        heads = values.map(lambda value: value.ravel()[:4096])
        few, many = sorted(len(np.unique(head)) / len(head) for head in heads)
        if few <= 0.5 and many > 0.9:
            return "repeated values on one side only"
        layers = self._sides.reference.layers
        sources = next(each.input.sources for each in layers if each.name == layer)
        for other in layers:
            if other.input.sources == sources and other.name != layer and role in other.shapes:
                copied = map(np.array_equal, values, self._values(f"{other.name}/{role}"))
                if len(set(copied)) > 1:
                    return f"a copy of the parallel {other.name} on one side only"
        return None


def _about(kind: str, names: list[str], words: str, fix: str, **fields: object) -> Finding:
    """A finding whose `{tensors}` is the first of `names` and a count of the others."""
    tensors = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    return Finding(kind, words, fix, tensors=tensors, **fields)
