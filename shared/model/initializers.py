"""The models' own initial weights, which twinrun replaces and so must inspect apart."""

import math

from twinrun.shared.model.description import Layer, Tensors

Spreads = dict[str, list[float]]
"""Each tensor's mean, standard deviation and size: enough to tell one initializer from another."""
_GROSS_SCALE = 10
_TELLING_SIZE = 16
"""Fewer values than this say little about their distribution."""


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


def gross_difference(layer: Layer, role: str, theirs: list[float], ours: list[float]) -> str | None:
    """How two tensors' initializers differ, if by enough to change what is learned."""
    if all(_is_a_default(layer, role, spread) for spread in (theirs, ours)):
        return None
    (their_mean, their_spread, size), (our_mean, our_spread, _) = theirs, ours
    scales = sorted(math.hypot(mean, spread) for mean, spread, _ in (theirs, ours))
    constant = [size > 1 and spread <= 1e-6 * abs(mean) for mean, spread, _ in (theirs, ours)]
    if all(constant) or size == 1:
        return None if math.isclose(their_mean, our_mean, rel_tol=1e-2) else "another constant"
    if any(constant) and role.endswith(("kernel", "embeddings")):
        return "a constant on one side only"
    if scales[1] > _GROSS_SCALE * scales[0]:
        return f"a scale over {_GROSS_SCALE} times the other"
    widest = max(their_spread, our_spread)
    apart = abs(their_mean - our_mean) > widest * (1 + 4 / math.sqrt(size))
    return "another mean" if apart else None


def _is_a_default(layer: Layer, role: str, spread: list[float]) -> bool:
    """Whether it could be Keras's or PyTorch's default for a linear, convolution or recurrent
    layer. Those two can lie far apart where a layer is much wider on one side than on the other."""
    mean, deviation, size = spread
    kernel = layer.shapes.get(role.replace("bias", "kernel"))
    if not kernel or not role.endswith(("kernel", "bias")):
        return False
    recurrent = layer.shapes.get("recurrent_kernel")
    fan_in, window = math.prod(kernel[:-1]), math.prod(kernel[:-2])
    bound = 1 / math.sqrt(recurrent[0] if recurrent else fan_in)
    scale = math.hypot(mean, deviation)
    if role.endswith("bias"):
        forget_gate = layer.kind == "lstm" and math.isclose(mean, 0.25, rel_tol=1e-2)
        drawn = (deviation > 0 or size == 1) and scale <= bound * (2 if recurrent else 1)
        return not scale or forget_gate or drawn
    usual = math.sqrt(2 / (fan_in + window * kernel[-1])), bound / math.sqrt(3)
    if size < _TELLING_SIZE:
        return 0 < scale < 2 * max(usual) and (deviation > 0 or size == 1)
    return min(usual) / 2 < deviation < 2 * max(usual) and abs(mean) < deviation
