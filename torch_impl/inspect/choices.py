"""Ways to pair a port with its Keras model between which the code does not decide, and a search.

Each way only renames or reorders weights, and a check compares the models under the one taken.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Taken = dict[str, tuple[int, ...]]
"""Orders, each by what it orders, such as `features of fc`. Run folders hold these names."""
EXCHANGED = (1, 0)
"""The other way, of two."""

_AGREES = 1e-4
_CLEAR_GAIN = 10
_MAX_PERMUTED = 4
_MAX_PAIRS = 64


@dataclass
class Choices:
    """The choices that one trace of a model takes, and the others that it comes across."""

    taken: Taken = field(default_factory=dict)
    offered: dict[Hashable, list[Taken]] = field(default_factory=dict)

    def offer(self, keys: list[str], values: Sequence[tuple[int, ...]], topic: str = "") -> None:
        """Offers each value for all the keys. Offers on one `topic` are taken together."""
        name = topic or tuple(keys), len(values)
        options = self.offered.setdefault(name, [{} for _ in values])
        for option, value in zip(options, values, strict=True):
            option |= dict.fromkeys(keys, value)


class Trial(NamedTuple):
    """A trace's choices, and how far each output then is from Keras's."""

    choices: Choices
    errors: dict[str, float]

    @property
    def agrees(self) -> bool:
        ends = [error for name, error in self.errors.items() if name.startswith("output")]
        return max(ends or self.errors.values(), default=0) <= _AGREES

    def improves_on(self, other: "Trial") -> bool:
        pairs = [(self.errors.get(name, 1), error) for name, error in other.errors.items()]
        better = any(old > max(_AGREES, new * _CLEAR_GAIN) for new, old in pairs)
        return better and not any(new > max(_AGREES, old * _CLEAR_GAIN) for new, old in pairs)


def search(first: Trial, attempt: Callable[[Taken], Trial | None], budget: int) -> Taken:
    """Takes each option, or else pair of options, that clearly brings an output nearer."""
    best = first
    tried: set[Hashable] = set()
    improved = True
    while improved:
        improved = False
        for option in _options(list(best.choices.offered.values())):
            taken = best.choices.taken | option
            if best.agrees or len(tried) == budget:
                return best.choices.taken
            if (key := frozenset(taken.items())) not in tried:
                tried.add(key)
                if (trial := attempt(taken)) and trial.improves_on(best):
                    best = trial
                    improved = True
    return best.choices.taken


def _options(offers: list[list[Taken]]) -> Iterator[Taken]:
    yield from itertools.chain(*offers)
    pairs = (itertools.product(a, b) for a, b in itertools.combinations(offers, 2))
    yield from (a | b for a, b in itertools.islice(itertools.chain(*pairs), _MAX_PAIRS))


def reorderings(items: Iterable[T]) -> list[tuple[T, ...]]:
    """The other orders of a few items. Of many, those that swap two."""
    given = tuple(items)
    if len(given) <= _MAX_PERMUTED:
        return list(itertools.permutations(given))[1:]
    return [
        tuple(given[{a: b, b: a}.get(index, index)] for index in range(len(given)))
        for a, b in itertools.combinations(range(len(given)), 2)
    ]
