"""The models' own initial weights, which twinrun replaces and so must inspect apart."""

import math

from shared.description import Tensors

Spreads = dict[str, list[float]]
"""Each tensor's mean, standard deviation and size: enough to tell one initializer from another."""


def spreads(weights: Tensors) -> Spreads:
    return {name: [float(w.mean()), float(w.std()), w.size] for name, w in weights.items()}


def initializer_warnings(models: dict[str, Spreads]) -> list[str]:
    """`models` is by framework, the reference first."""
    (their_name, theirs), *others = models.items()
    warnings = []
    for our_name, ours in others:
        if names := [name for name in ours if _other_initializer(theirs[name], ours[name])]:
            shown = next((name for name in names if name.endswith("kernel")), names[0])
            warnings.append(
                f"The initializers differ for {len(names)} of {len(ours)} tensors: the standard "
                f"deviation of {shown} is {theirs[shown][1]:.3g} in {their_name} and "
                f"{ours[shown][1]:.3g} in {our_name}. Both sides started from the same weights "
                "here, but will not in your own scripts."
            )
    return warnings


def _other_initializer(theirs: list[float], ours: list[float]) -> bool:
    """Whether two (mean, deviation, size) are too far apart to be draws of one distribution."""
    (their_mean, their_spread, size), (our_mean, our_spread, _) = theirs, ours
    if not (their_spread and our_spread):
        return size > 1 and not math.isclose(
            their_spread + their_mean, our_spread + our_mean, rel_tol=1e-6
        )
    return abs(math.log(their_spread / our_spread)) > 0.05 + 4 / math.sqrt(size)
