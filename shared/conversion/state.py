"""Finds a port's buffers for Keras state outside the neutral form, by trying them."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from twinrun.shared.model.description import Tensors

_MAX_TRIES = 100
_SMALLEST_DEVIATION = 1e-7
"""Keras's `Normalization` divides by no less."""
_WORDS = {
    "inverse std": "inv|rstd",
    "mean": "mean|mu|avg|cent|shift|offset",
    "variance": "var",
    "std": "std|sigma|scale|dev",
}
"""What a buffer for each is usually called. It only decides what is tried first."""


class Source(NamedTuple):
    """A tensor of Keras's state, or one that follows from it."""

    layer: str
    role: str
    value: np.ndarray


Placement = dict[str, Source]
"""By the name of the port's tensor."""


def find_placement(
    state: Mapping[str, np.ndarray], built: Tensors, differences: Callable[[Tensors], int]
) -> Placement:
    """The placement with the fewest differences, less whatever makes no difference.

    `built` has the port's tensors that could take state. `differences` counts the layers and
    outputs that differ from Keras's once those tensors have the given values.
    """
    options = _options(list(sources_of(state)), built)
    if not options:
        return {}

    def values(placement: Placement) -> Tensors:
        return built | {n: each.value.reshape(built[n].shape) for n, each in placement.items()}

    tried = []
    for placement in itertools.islice(_placements(options), _MAX_TRIES):
        tried.append((differences(values(placement)), placement))
        if not tried[-1][0]:
            break
    fewest, best = min(tried, key=lambda each: each[0])
    placed = values(best)
    return {
        name: source
        for name, source in best.items()
        if differences(placed | {name: placed[name] * 2 + 1}) > fewest
    }


def sources_of(state: Mapping[str, np.ndarray]) -> Iterator[Source]:
    for name, value in state.items():
        layer, _, role = name.rpartition("/")
        yield Source(layer, role, value)
        if role == "variance":
            deviation = np.maximum(np.sqrt(value.astype(np.float64)), _SMALLEST_DEVIATION)
            yield Source(layer, "std", deviation)
            yield Source(layer, "inverse std", 1 / deviation)


def _options(sources: list[Source], built: Tensors) -> dict[str, list[Source | None]]:
    """For each tensor that some source fits, the likeliest first. None leaves it as built."""
    options: dict[str, list[Source | None]] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for name, tensor in built.items():
        fitting = [each for each in sources if each.value.size == tensor.size]
        last = name.rpartition(".")[2].lower()
        role = next((role for role, words in _WORDS.items() if re.search(words, last)), last)
        likely = [each for each in fitting if each.role == role]
        # Several layers of one size probably stand in the same order on both sides.
        turn = seen[role, tensor.size]
        seen[role, tensor.size] += 1
        others = [each for each in fitting if each.role != role]
        if fitting:
            options[name] = [*likely[turn:], *likely[:turn], None, *others]
    return options


def _placements(options: dict[str, list[Source | None]]) -> Iterator[Placement]:
    for index, choice in enumerate(itertools.product(*options.values())):
        yield {name: source for name, source in zip(options, choice, strict=True) if source}
        if not index:
            yield {}
