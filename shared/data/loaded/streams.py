"""Reading a tf.data, Keras or PyTorch data set to its end, into arrays."""

import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain
from typing import Any

import numpy as np
import psutil

from twinrun.shared.data.arrays import mapped, members, packed_like
from twinrun.shared.data.dataset import Split
from twinrun.shared.data.loaded.conversion import PAD, as_arrays, is_a, labelled
from twinrun.shared.data.reading import MAX_BYTES, MAX_SAMPLES
from twinrun.shared.data.samples import Rows, require_one_length
from twinrun.shared.errors import InputError

MAX_SECONDS = 120
MAX_UNDECLARED_SAMPLES = 2_000_000
"""With `MAX_SECONDS`, how far a data set is read beyond the length that it declares, if any."""
FIX = (
    "Make it end after one pass: remove .repeat(), or add .take(n). "
    "If it does end, declare its length with __len__ or assert_cardinality."
)
PARTS = ("x", "y", "sample_weight")
_MEMORY_SHARE = 0.4
"""Of the memory that is free. Drawing an evaluation split takes as much again."""
_TF_INFINITE = -1


def is_stream(value: object) -> bool:
    # PyTorch takes any class with a length and items for a Dataset.
    is_indexed = isinstance(value, Sized) and hasattr(value, "__getitem__")
    is_array = any(hasattr(value, name) for name in ("shape", "__array__"))
    is_plain = is_indexed and not (is_array or isinstance(value, Sequence | Mapping))
    return is_plain or _is_framework_stream(value)


def _is_framework_stream(value: object) -> bool:
    return (
        isinstance(value, Iterator)  # `fit` takes a generator of batches.
        or is_a(value, "tensorflow", "DatasetV2")
        or is_a(value, "keras", "PyDataset")
        or is_a(value, "torch", "Dataset", "DataLoader")
    )


def read_stream(stream: Any, source: str, notes: list[str]) -> Split:
    """All the samples. If the stream stalls or goes on for too long, SIGALRM ends the process."""
    elements, length = _elements(stream, source)
    is_tf = is_a(stream, "tensorflow", "DatasetV2")
    are_samples = is_a(stream, "torch", "Dataset") or not _is_framework_stream(stream)
    max_bytes = min(MAX_BYTES, psutil.virtual_memory().available * _MEMORY_SHARE)
    table = None
    undeclared = 0
    signal.alarm(0 if length else MAX_SECONDS)
    try:
        for count, element in enumerate(elements, 1):
            if count == 1 and is_tf:
                are_samples = _tf_gives_samples(stream, element, source)
            batch = _as_batch(element, source, are_samples)
            table = table or _Table(batch)
            table.append(batch, source, count)
            # A declared length lets the first element show that the whole is too large.
            whole = max(1, length / count)
            undeclared += len(batch) if count > length else 0
            if undeclared > MAX_UNDECLARED_SAMPLES:
                raise InputError(f"{source} has not ended after {table.samples:,} samples. {FIX}")
            if table.bytes * whole > max_bytes or table.samples * whole > MAX_SAMPLES:
                raise InputError(
                    f"{source} is endless, or too large to hold in memory (over "
                    f"{max_bytes / 2**30:.1f} GiB or {MAX_SAMPLES:,} samples). "
                    "Return a part of it, as with .take(n) or torch.utils.data.Subset."
                )
            if count == length:
                signal.alarm(MAX_SECONDS)
    finally:
        signal.alarm(0)
    if table is None:
        raise InputError(f"{source} holds no samples. Check its files and filters.")
    if are_samples and is_tf:
        notes.append(f"{source} is not batched, so each of its elements is read as one sample.")
    return table.as_split()


def _elements(stream: Any, source: str) -> tuple[Iterable[Any], int]:
    """The elements, and how many the stream declares: 0 if it does not."""
    endless = InputError(f"{source} repeats for ever. {FIX}")
    if is_a(stream, "tensorflow", "DatasetV2"):
        if (length := int(stream.cardinality())) == _TF_INFINITE:
            raise endless
        return stream, max(0, length)
    if is_a(stream, "keras", "PyDataset"):
        if (length := stream.num_batches) is None:
            raise endless
        stream.on_epoch_begin()
    elif isinstance(stream, Iterator) or is_a(stream, "torch", "IterableDataset", "DataLoader"):
        try:
            return stream, len(stream)
        except (TypeError, NotImplementedError):
            return stream, 0
    else:
        length = len(stream)
    # By index, since `__getitem__` need not raise at the end.
    return (stream[index] for index in range(length)), length


def _tf_gives_samples(dataset: Any, first: Any, source: str) -> bool:
    """Whether a tf.data.Dataset is unbatched. It raises where only a guess could tell."""
    lengths = {each.shape[:1] for each in _as_split(first, source, one_sample=True).arrays}
    if len(lengths) > 1 or () in lengths:
        return True
    if len(gives := set(_tf_pipeline_gives(dataset))) == 1 and "unknown" not in gives:
        return "samples" in gives
    parts = (
        dataset.element_spec if isinstance(dataset.element_spec, tuple) else [dataset.element_spec]
    )
    shapes = [spec.shape for part in parts for spec in members(part)]
    if all(shape.rank is None or shape[0] is None for shape in shapes):
        return False
    raise InputError(
        f"{source} has elements of shape {shapes[0]}, which may be samples or batches. End it "
        "with .batch(32) if they are samples, or with .unbatch().batch(32) if they are batches."
    )


def _tf_pipeline_gives(dataset: Any) -> Iterator[str]:
    """What the last step that decides it gives, on each branch of the pipeline."""
    step = type(dataset).__name__
    # No public name leads to the earlier steps. Without this one, the answer is only "unknown".
    earlier: list[Any] = getattr(dataset, "_inputs", list)()
    if "Unbatch" in step or "TensorSlice" in step:
        yield "samples"
    elif "batch" in step.lower():
        yield "batches"
    elif not earlier or any(word in step for word in ("FlatMap", "Interleave", "Window")):
        yield "unknown"
    else:
        yield from chain.from_iterable(map(_tf_pipeline_gives, earlier))


def _as_split(element: Any, source: str, *, one_sample: bool) -> Split:
    is_row = isinstance(element, list) and one_sample and all(map(np.isscalar, element))
    parts = list(element) if isinstance(element, tuple | list) and not is_row else [element]
    if not 1 <= len(parts) <= len(PARTS) or parts[0] is None:
        raise InputError(
            f"{source} has an element that is not x, (x, y) or (x, y, sample_weight). "
            "Group several inputs in a tuple or a dict: ((a, b), y)."
        )
    pairs = zip([*parts, None, None], PARTS, strict=False)
    return Split(*(as_arrays(p, f"{name} in {source}", one_sample=one_sample) for p, name in pairs))


def _as_batch(element: Any, source: str, one_sample: bool) -> Split:
    split = _as_split(element, source, one_sample=one_sample)
    if one_sample:
        split = Split(*(mapped(lambda array: array[None], part) for part in vars(split).values()))
    if not members(split.inputs):
        raise InputError(f"{source} has an element with no inputs. Check what it yields.")
    fix = "Each element must be a batch, as fit takes it."
    if any(array.ndim == 0 for array in split.arrays):
        raise InputError(
            f"{source} has an element with a single number in place of an array. {fix}"
        )
    require_one_length(_labelled(split, source), fix)
    return split


def _labelled(split: Split, source: str) -> list[Rows]:
    parts = zip(vars(split).values(), PARTS, strict=True)
    return [rows for part, name in parts for rows in labelled(part, f"{source}'s {name}")]


class _Table:
    """Batches joined as they come. A bytearray grows in place, so there is only ever one copy."""

    def __init__(self, first: Split) -> None:
        self._first = first
        self._buffers: dict[str, bytearray] = {}
        self._forms: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.samples = 0

    @property
    def bytes(self) -> int:
        return sum(map(len, self._buffers.values()))

    def append(self, batch: Split, source: str, count: int) -> None:
        arrays = {rows.source: rows.values for rows in _labelled(batch, source)}
        if self._forms and arrays.keys() != self._forms.keys():
            raise InputError(
                f"Element {count:,} of {source} is nested otherwise than the first. Nest all alike."
            )
        for name, array in arrays.items():
            dtype, shape = self._forms.setdefault(name, (array.dtype, array.shape[1:]))
            buffer = self._buffers.setdefault(name, bytearray())
            if array.shape[1:] != shape:
                raise InputError(
                    f"{name} is ragged: a sample has shape {shape} in the first element, and "
                    f"{array.shape[1:]} in element {count:,}. {PAD}"
                )
            # Python's numbers may be 1 in one sample and 0.5 in the next.
            if (wider := np.promote_types(dtype, array.dtype)) != dtype:
                buffer[:] = np.frombuffer(buffer, dtype).astype(wider).tobytes()
                self._forms[name] = wider, shape
            buffer += array.astype(wider, copy=False).tobytes()
        self.samples += len(batch)

    def as_split(self) -> Split:
        arrays = (
            np.frombuffer(self._buffers[name], dtype).reshape(-1, *shape)
            for name, (dtype, shape) in self._forms.items()
        )
        parts = vars(self._first).values()
        return Split(*(packed_like(p, [next(arrays) for _ in members(p)]) for p in parts))
