"""Lifts a script's loss out of its loop, so that it can be computed on other batches.

A `Tape` holds the operations that ran after the model's call. Those that lead to the loss make a
`Program`. The tensors with a row for each sample that enter it from outside are the targets.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

MAX_OPERATIONS = 20_000


class UnsupportedLossError(Exception):
    """The loss cannot be computed apart from the script. The message says why."""


@dataclass(frozen=True)
class Operation:
    """A call of one of the framework's functions, apart from its tensors."""

    name: str
    call: Callable[[list[Any]], Sequence[Any]]
    """Repeats it on other tensors."""
    settings: tuple[Any, ...] = ()
    """Its other arguments."""
    source_rows: float = 0
    """If it picks rows out of a table, as `y[indices]` does, the table's length."""
    fixed: frozenset[int] = frozenset()
    """The positions of the tensors that cannot be targets, such as class weights."""


class TensorTraits(Protocol):
    """What a tape must know of a framework's tensors."""

    def is_per_sample(self, tensor: Any, size: int) -> bool: ...

    def is_trained(self, tensor: Any) -> bool:
        """Whether gradients flow into it."""

    def values(self, tensor: Any) -> tuple[Any, ...]:
        """A constant's shape and enough of its values to tell it from another."""


@dataclass(frozen=True)
class _Step:
    operation: Operation
    inputs: list[int]
    outputs: list[int]


@dataclass(frozen=True, kw_only=True)
class Program:
    """Operations on numbered values, as they ran for a batch of `size` samples."""

    size: int
    steps: list[_Step]
    sources: dict[int, Hashable]
    """The values that come from the model, under the names that the tape was given."""
    targets: list[int]
    constants: dict[int, Any]
    results: list[int]
    signature: list[tuple[Any, ...]] = field(repr=False)
    """Equal for two programs that compute the same."""

    def __call__(
        self,
        source: Callable[[Any], Any],
        targets: Sequence[Any],
        constant: Callable[[Any], Any] = lambda tensor: tensor,
    ) -> list[Any]:
        values = {slot: constant(tensor) for slot, tensor in self.constants.items()}
        values |= {slot: source(name) for slot, name in self.sources.items()}
        values |= dict(zip(self.targets, targets, strict=True))
        for step in self.steps:
            outputs = step.operation.call([values[slot] for slot in step.inputs])
            values.update(zip(step.outputs, outputs, strict=False))
        return [values[slot] for slot in self.results]

    @property
    def fits_any_size(self) -> bool:
        """Whether no number in it can have come from the batch's size."""

        def follows_size(value: Any) -> bool:
            if isinstance(value, tuple | list):
                return any(map(follows_size, value))
            if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
                return False
            ratio = max(value, 1 / value) / self.size
            return ratio >= 0.5 and abs(ratio - round(ratio, 0)) < 1e-5 * ratio

        return not follows_size(self.signature)


class Tape:
    """The operations since a model's call. Tensors are known by identity, and so kept alive."""

    def __init__(self, sources: Mapping[Hashable, Any], traits: TensorTraits) -> None:
        """`sources` are the model's outputs, and whatever else of it a loss may use."""
        self._traits = traits
        self._tensors: list[Any] = []
        self._slots: dict[int, int] = {}
        self._steps: list[_Step] = []
        self._sources = {self._slot(tensor): name for name, tensor in sources.items()}
        self._live = set(self._sources)

    def add_source(self, name: Hashable, tensor: Any) -> None:
        self._sources[slot := self._slot(tensor)] = name
        self._live.add(slot)

    def knows(self, tensor: Any) -> bool:
        return id(tensor) in self._slots

    def depends_on_model(self, tensor: Any) -> bool:
        return self._slots.get(id(tensor)) in self._live

    def record(self, operation: Operation, inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
        if len(self._steps) < MAX_OPERATIONS:
            step = _Step(operation, list(map(self._slot, inputs)), list(map(self._new, outputs)))
            self._steps.append(step)
            if not self._live.isdisjoint(step.inputs):
                self._live.update(step.outputs)

    def results_of(self, is_wanted: Callable[[str], object]) -> list[Any]:
        """What the operations with such names made of the model's outputs."""
        steps = (step for step in self._steps if is_wanted(step.operation.name))
        return [self._tensors[at] for step in steps for at in step.outputs if at in self._live]

    def program(
        self, results: Sequence[Any], size: int, full_size: int, known_constants: Iterable[Any] = ()
    ) -> tuple[Program, list[Any]]:
        """The operations that lead to `results`, and the values that its targets had."""
        ends = list(map(self._slot, results))
        needed = set(ends)
        fixed = {self._slots.get(id(tensor)) for tensor in known_constants}
        steps = []
        for step in reversed(self._steps):
            if needed.isdisjoint(step.outputs) or self._picks_targets(step, size, full_size):
                continue
            steps.append(step)
            needed.update(step.inputs)
            fixed.update(step.inputs[position] for position in step.operation.fixed)
        steps.reverse()
        made = {slot for step in steps for slot in step.outputs}
        used = [*(slot for step in steps for slot in step.inputs), *ends]
        given = [slot for slot in dict.fromkeys(used) if slot not in made]
        outside = {slot: self._tensors[slot] for slot in given if slot not in self._sources}
        if any(map(self._traits.is_trained, outside.values())):
            raise UnsupportedLossError(
                "its loss depends on more than one call of one model, or on weights outside it"
            )
        per_sample = (at for at, each in outside.items() if self._traits.is_per_sample(each, size))
        targets = [slot for slot in per_sample if slot not in fixed]
        constants = {slot: tensor for slot, tensor in outside.items() if slot not in targets}
        numbers = {slot: f"#{number}" for number, slot in enumerate(dict.fromkeys(used))}
        signature = [
            *((s.operation.name, s.operation.settings, *map(numbers.get, s.inputs)) for s in steps),
            *map(self._traits.values, constants.values()),
        ]
        program = Program(
            size=size,
            steps=steps,
            sources={slot: self._sources[slot] for slot in given if slot in self._sources},
            targets=targets,
            constants=constants,
            results=ends,
            signature=signature,
        )
        return program, [self._tensors[slot] for slot in targets]

    def _picks_targets(self, step: _Step, size: int, full_size: int) -> bool:
        """A shorter table than a batch is no data set, but one of class weights, say."""
        rows = step.operation.source_rows
        picked = (self._traits.is_per_sample(self._tensors[slot], size) for slot in step.outputs)
        is_data = rows == size or rows >= full_size
        return is_data and self._live.isdisjoint(step.inputs) and all(picked)

    def _slot(self, tensor: Any) -> int:
        return self._slots[id(tensor)] if self.knows(tensor) else self._new(tensor)

    def _new(self, tensor: Any) -> int:
        """An operation in place gives the same tensor a new number."""
        self._slots[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return len(self._tensors) - 1


class Losses:
    """A script's loss, as a program for each of the batches of each form of update."""

    def __init__(self) -> None:
        self.by_sizes: dict[tuple[int, ...], list[Program]] = {}
        self.constants: list[Any] = []
        """Those of the first program. One may be as long as a short batch by chance."""
        self._pending: list[Program] = []

    def add(self, program: Program) -> None:
        if not (self.by_sizes or self._pending):
            self.constants = list(program.constants.values())
        self._pending.append(program)

    def end_update(self) -> bool:
        """Returns whether the loss is the one that earlier updates of these sizes had."""
        programs, self._pending = self._pending, []
        if not programs:
            return True
        first = self.by_sizes.setdefault(tuple(each.size for each in programs), programs)
        return [each.signature for each in first] == [each.signature for each in programs]

    @property
    def full(self) -> list[Program]:
        return self.by_sizes[max(self.by_sizes, key=sum)]

    def for_batch(self, size: int, *, is_update: bool) -> list[tuple[Program, int, int]] | None:
        """The programs whose sum is the loss of `size` samples, if there are any.

        Each comes with the number of samples that it takes, and its factor. Unless the batch
        `is_update`, it stands for one of those that an update accumulates.
        """
        for sizes, programs in self.by_sizes.items():
            if is_update and sum(sizes) == size:
                return [(each, each.size, 1) for each in programs]
        full = self.full
        every = (each for programs in self.by_sizes.values() for each in programs)
        fitting = [each for each in (*full, *every) if each.size == size]
        fitting += [full[0]] * full[0].fits_any_size
        return [(fitting[0], size, len(full))] if fitting else None
