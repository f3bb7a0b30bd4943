"""Works out what a script does to its gradients between the backward pass and the optimizer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from twinrun.shared.model.optimizer import Clip
from twinrun.shared.parity.measures import distance, magnitude
from twinrun.shared.script.log import ProbedUpdate, ScriptLog

_RTOL = 2e-3
"""It admits gradients that are compressed to float16."""
_LIMIT_DIGITS = 5
_MAX_FACTOR = 1024
"""Gradients that are always scaled to one norm would pass for a huge factor and a clip."""


@dataclass(frozen=True)
class GradientPath:
    """The optimizer gets the workers' mean gradient times `factor`, and then clipped."""

    factor: float = 1.0
    clip: Clip | None = None


def gradient_path(logs: Sequence[ScriptLog]) -> GradientPath | None:
    """The path that gives what rank 0's optimizer got in each real update, if there is one."""
    updates = list(zip(*(log.probes for log in logs), strict=False))
    if not updates:
        return None
    natural = updates[0]
    tiny = min(updates, key=lambda ranks: ranks[0].scale)
    huge = max(updates, key=lambda ranks: ranks[0].scale)[0]
    # In float16, the tiny gradients underflow and the huge ones overflow.
    finite = [ranks for ranks in updates if np.isfinite(ranks[0].norms).all()]
    for factor in dict.fromkeys(map(_factor, (tiny, natural))):
        for clip in _clips(huge):
            path = GradientPath(factor, clip)
            if factor and finite and all(_explains(path, ranks) for ranks in finite):
                return path
    return None


def is_alike(tensors: Sequence[list[list[float]]], rtol: float) -> bool:
    """Whether all workers have the same values, relative to the largest of them."""
    first, *others = (np.concatenate([[], *each]) for each in tensors)
    return all(
        first.shape == other.shape and not distance(first, other) > rtol * magnitude(first)
        for other in others
    )


def _mean(ranks: Sequence[ProbedUpdate]) -> list[np.ndarray]:
    return [np.mean(each, axis=0) for each in zip(*(rank.local for rank in ranks), strict=True)]


def _ratio(given: np.ndarray, mean: np.ndarray) -> float:
    return float(given @ mean / (mean @ mean)) if mean.any() else 0.0


def _factor(ranks: Sequence[ProbedUpdate]) -> float:
    """A factor is a count, or one over a count, unless the fit says otherwise."""
    factor = _ratio(np.concatenate(ranks[0].given), np.concatenate(_mean(ranks)))
    if not 0 < factor <= _MAX_FACTOR:
        return 0.0
    whole = round(factor) if factor >= 1 else 1 / round(1 / factor)
    return whole if math.isclose(factor, whole, rel_tol=_RTOL) else float(f"{factor:.6g}")


def _clips(huge: ProbedUpdate) -> Iterator[Clip | None]:
    yield None
    limits = {
        "global_clipnorm": math.hypot(*huge.norms),
        "clipnorm": max(huge.norms),
        "clipvalue": max(map(magnitude, huge.given)),
    }
    yield from ((how, float(f"{limit:.{_LIMIT_DIGITS}g}")) for how, limit in limits.items())


def _explains(path: GradientPath, ranks: Sequence[ProbedUpdate]) -> bool:
    """A norm cannot be had from some values, so a clipped tensor is known by its being at the
    limit."""
    probe = ranks[0]
    given = [np.array(each) for each in probe.given]
    expected = [path.factor * each for each in _mean(ranks)]
    how, limit = path.clip or ("", math.inf)

    def shrunk(norm: float, got: np.ndarray, mean: np.ndarray) -> float:
        if math.isclose(norm, limit, rel_tol=_RTOL):
            return min(_ratio(got, mean), 1.0)
        return 1.0 if norm < limit else math.nan

    if how == "clipvalue":
        expected = [np.clip(each, -limit, limit) for each in expected]
    elif how == "clipnorm":
        parts = zip(probe.norms, given, expected, strict=True)
        expected = [shrunk(*part) * part[2] for part in parts]
    elif how:
        factor = shrunk(math.hypot(*probe.norms), *map(np.concatenate, (given, expected)))
        expected = [factor * each for each in expected]
    largest = max(map(magnitude, expected))
    return all(
        distance(one, other) <= _RTOL * (magnitude(one) + _RTOL * largest)
        for one, other in zip(expected, given, strict=True)
    )
