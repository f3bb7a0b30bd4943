"""Comparing two models' initializers, by the statistics of their initial weights."""

import math

import numpy as np

from twinrun.shared.model.description import RECURRENT_KINDS, Layer, Tensors

Spreads = dict[str, list[float]]
"""Each tensor's mean, standard deviation and size: enough to tell one initializer from another."""
_GROSS_SCALE = 10
_CHUNK = 2**16
_MIN_SAMPLE_SIZE = 16
"""Fewer values than this say little about their distribution."""


def spreads(weights: Tensors) -> Spreads:
    return {name: _spread(value.ravel()) for name, value in weights.items()}


def _spread(values: np.ndarray) -> list[float]:
    """`std` would make a copy of the whole tensor."""
    mean = values.mean()
    chunks = np.array_split(values, 1 + values.size // _CHUNK)
    squares = sum(float(np.square(chunk - mean).sum()) for chunk in chunks)
    return [float(mean), math.sqrt(squares / max(values.size, 1)), values.size]


def initializer_warnings(models: dict[str, Spreads]) -> list[str]:
    """A warning for each model whose initializers differ from the first one's."""
    (reference_name, reference), *candidates = models.items()
    warnings = []
    for candidate_name, candidate in candidates:
        if names := [name for name in candidate if _differ(reference[name], candidate[name])]:
            shown = next((name for name in names if name.endswith("kernel")), names[0])
            warnings.append(
                f"The initializers differ for {len(names)} of {len(candidate)} tensors: the "
                f"standard deviation of {shown} is {reference[shown][1]:.3g} in {reference_name} "
                f"and {candidate[shown][1]:.3g} in {candidate_name}. Both sides started from the "
                "same weights here, but will not in your own scripts."
            )
    return warnings


def _differ(*pair: list[float]) -> bool:
    """Whether two (mean, deviation, size) are too far apart to be draws of one distribution."""
    means, stds, (size, _) = zip(*pair, strict=True)
    if not all(stds):
        return size > 1 and not math.isclose(stds[0] + means[0], stds[1] + means[1], rel_tol=1e-6)
    return abs(math.log(stds[0] / stds[1])) > 0.05 + 4 / math.sqrt(size)


def gross_difference(layer: Layer, role: str, *pair: list[float]) -> str | None:
    """How two tensors' initializers differ, if by enough to change what is learned."""
    if all(_is_a_default(layer, role, spread) for spread in pair):
        return None
    means, stds, (size, _) = zip(*pair, strict=True)
    scales = sorted(map(math.hypot, means, stds))
    constant = [size > 1 and std <= 1e-6 * abs(mean) for mean, std, _ in pair]
    if all(constant) or size == 1:
        return None if math.isclose(*means, rel_tol=1e-2) else "another constant"
    if any(constant) and role.endswith(("kernel", "embeddings")):
        return "a constant on one side only"
    if scales[1] > _GROSS_SCALE * scales[0]:
        return f"a scale over {_GROSS_SCALE} times the other"
    apart = abs(means[0] - means[1]) > max(stds) * (1 + 4 / math.sqrt(size))
    return "another mean" if apart else None


def _is_a_default(layer: Layer, role: str, spread: list[float]) -> bool:
    """Whether a tensor could come from Keras's or PyTorch's default initializer. The two defaults
    lie far apart where a layer's fan-in and fan-out do."""
    mean, deviation, size = spread
    kernel = layer.shapes.get(role.replace("bias", "kernel"))
    if not kernel or not role.endswith(("kernel", "bias")):
        return False
    recurrent = layer.kind in RECURRENT_KINDS and layer.shapes["recurrent_kernel"]
    fan_in = math.prod(kernel[:-1])
    fan_out = math.prod(kernel[:-2]) * kernel[-1]
    bound = 1 / math.sqrt(recurrent[0] if recurrent else fan_in)
    scale = math.hypot(mean, deviation)
    if role.endswith("bias"):
        # Keras sets the forget gate's bias, a quarter of the whole, to 1.
        forget_gate = layer.kind.endswith("lstm") and math.isclose(mean, 0.25, rel_tol=1e-2)
        drawn = (deviation > 0 or size == 1) and scale <= bound * (2 if recurrent else 1)
        return not scale or forget_gate or drawn
    usual = math.sqrt(2 / (fan_in + fan_out)), bound / math.sqrt(3)
    if size < _MIN_SAMPLE_SIZE:
        return 0 < scale < 2 * max(usual) and (deviation > 0 or size == 1)
    return min(usual) / 2 < deviation < 2 * max(usual) and abs(mean) < deviation
