"""Slices, look-ups, and tensors that are made from nothing."""

from typing import Any

from twinrun.shared.port.code import Expression, Slot, Source, call, code, method
from twinrun.shared.port.emitters.core import SPARSE
from twinrun.shared.port.emitters.registry import layer, operation, require
from twinrun.shared.port.program import Read
from twinrun.shared.port.writer import Tensor, Writer, without

_ALL = Source(":")


def _range(start: Any, stop: Any, step: Any = 1) -> Any:
    """A slice inside brackets."""
    if (start or None, stop, step) == (None, None, 1):
        return _ALL
    parts = [
        part
        for each in (start or None, stop, None if step == 1 else step)
        for part in (":", *(() if each is None else code("{}", each).parts))
    ]
    return _Index(tuple(parts[1 : -1 if step == 1 else None]))


class _Index(Expression):
    """Stands between brackets as it is, since a slice takes no parentheses."""


def _indexed(x: Any, index: list[Any]) -> Expression:
    while index and index[-1] is _ALL:
        index = index[:-1]
    inner = (each.parts if isinstance(each, _Index) else code("{}", each).parts for each in index)
    parts = [part for each in inner for part in (*each, ", ")][:-1]
    return Expression((*code("{}[", x).parts, *parts, "]")) if index else code("{}", x)


@operation("StridedSlice")
def _strided_slice(
    w: Writer,
    x: Any,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    require(all(isinstance(each, list) for each in (begin, end, strides)), "a slice at a tensor")
    x = w.arranged(w.tensor(x)) if new_axis_mask or not isinstance(x, Tensor) else x
    spelled = len(begin) - new_axis_mask.bit_count() - ellipsis_mask.bit_count()
    index: list[Any] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        start = None if begin_mask >> at & 1 else start
        stop = None if end_mask >> at & 1 else stop
        if ellipsis_mask >> at & 1:
            index += [_ALL] * (x.rank - spelled)
        elif new_axis_mask >> at & 1:
            index.append(None)
        elif shrink_axis_mask >> at & 1:
            index.append(begin[at])
        else:
            if isinstance(step, int) and step < 0:  # PyTorch has no such step.
                axis = sum(each is not None for each in index)
                x = w.step(method(x, "flip", x.dim(axis)), x)
                start, stop = (None if each is None else -1 - each for each in (start, stop))
                step = -step
            index.append(_range(start, stop, step))
    if new_axis_mask:
        return w.step(_indexed(x, index))
    index += [_ALL] * (x.rank - len(index))
    gone = [at for at, each in enumerate(index) if not isinstance(each, _Index | Source)]
    return w.step(_indexed(x, [index[axis] for axis in x.order]), order=without(x.order, gone))


@operation("Slice")
def _slice(w: Writer, x: Tensor, begin: Any, size: Any) -> Tensor:
    require(isinstance(begin, list) and isinstance(size, list), "a slice at a tensor")

    def of_axis(start: Any, length: Any, whole: int | None) -> Any:
        if length in (-1, whole):
            return _range(start, None)
        is_known = isinstance(start, int) and isinstance(length, int)
        return _range(start, start + length if is_known else code("{} + {}", start, length))

    index = list(map(of_axis, begin, size, x.shape))
    return w.step(_indexed(x, [index[axis] for axis in x.order]), x)


@operation("take", "GatherV2", "ResourceGather")
def _take(
    w: Writer,
    x: Any,
    indices: Any,
    axis: int | None = 0,
    batch_dims: int = 0,
    validate_indices: bool = True,
) -> Tensor:
    x = w.arranged(w.tensor(x))
    table = x.parts[0]
    if isinstance(table, Read) and w.graph.squares_each_row and w.graph.is_gathered(table.key):
        rows = method(w.arranged(w.tensor(indices)), "long")
        return w.step(call("F.embedding", rows, x, sparse=True), comment=SPARSE)
    if not isinstance(indices, int | list):
        indices = w.arranged(w.tensor(indices))
        indices = indices if indices.kind == "int" else method(indices, "long")
    if axis is None:
        return w.step(_indexed(method(x, "flatten"), [indices]))
    before: list[Any] = [_ALL] * (axis % x.rank)
    if batch_dims:
        require(batch_dims == 1 and indices.rank > 0, f"the setting batch_dims={batch_dims}")
        rows = call("torch.arange", call("len", x), **w.placement("int"))
        require(axis == 1, f"the setting batch_dims=1 with axis={axis}")
        before = [_indexed(rows, [_Index((":",)), *[None] * (indices.rank - 1)])]
    return w.step(_indexed(x, [*before, indices]))


@operation("take_along_axis")
def _take_along_axis(w: Writer, x: Tensor, indices: Any, axis: int | None) -> Tensor:
    return w.step(
        method(w.arranged(x), "take_along_dim", method(w.arranged(w.tensor(indices)), "long"), axis)
    )


@operation("TopKV2")
def _top_k(w: Writer, x: Tensor, k: Any, sorted: bool) -> list[Tensor]:
    """Sorted results also serve where any order would."""
    return w.unpack(method(x, "topk", k, x.dim(-1)), w.outputs_like(x.order))


@operation(tril="tril", triu="triu")
def _triangle(name: str, w: Writer, x: Any, k: int) -> Tensor:
    return w.step(method(w.arranged(w.tensor(x)), name, *[k] * bool(k)))


@operation("MatrixBandPart")
def _band(w: Writer, x: Any, below: int, above: int) -> Tensor:
    value: Any = w.arranged(w.tensor(x))
    value = value if below == -1 else method(value, "triu", -below)
    return w.step(
        code("{}", value) if above == -1 else method(value, "tril", *[above] * bool(above))
    )


@operation("one_hot")
def _one_hot(w: Writer, x: Any, num_classes: int, axis: int, dtype: Any) -> Tensor:
    """An index outside the range gives zeros, where `F.one_hot` would raise."""
    x = w.arranged(w.tensor(x))
    classes = call("torch.arange", num_classes, **w.placement("int"))
    axis %= x.rank + 1
    order = (*(each for each in range(x.rank + 1) if each != axis), axis)
    return w.step(
        code("({}[..., None] == {}).to({})", x, classes, w.dtype(w.output.kind)), order=order
    )


@layer("CategoryEncoding")
def _category_encoding(w: Writer, x: Tensor, num_tokens: int, output_mode: str) -> Tensor:
    x = w.arranged(x)
    if output_mode == "one_hot" and x.rank == len(w.output.shape):
        x = w.step(method(x, "squeeze", -1), x)
    value = method(call("F.one_hot", method(x, "long"), num_tokens), "to", w.dtype("float"))
    if output_mode != "one_hot":
        require(x.rank == 2, "an encoding of anything but a row of tokens for each sample")
        value = method(value, "amax" if output_mode == "multi_hot" else "sum", 1)
    return w.step(value)


@operation("OneHot")
def _tf_one_hot(w: Writer, x: Any, depth: int, on: Any, off: Any, axis: int) -> Tensor:
    result = _one_hot(w, x, depth, axis, None)
    return (
        result
        if (on, off) == (1, 0)
        else w.step(code("{} * {} + {}", result, on - off, off), result)
    )


@operation("Range")
def _arange(w: Writer, start: Any, stop: Any, step: Any) -> Tensor:
    bounds = [start, stop, step] if step != 1 else [start, stop] if start != 0 else [stop]
    slots = [Slot("length", each) if isinstance(each, int) else each for each in bounds]
    return w.step(call("torch.arange", *slots, **w.placement(w.output.kind)))


@operation("Fill")
def _fill(w: Writer, shape: Any, value: Any) -> Tensor:
    require(isinstance(shape, list), "a tensor whose shape is a tensor")
    if isinstance(value, Tensor):
        return w.step(method(value, "expand", tuple(shape)))
    options = w.placement(w.output.kind) | {"dtype": w.dtype(w.output.kind)}
    if value in (0, 1):
        return w.step(call("torch.ones" if value else "torch.zeros", tuple(shape), **options))
    return w.step(call("torch.full", tuple(shape), value, **options))


@operation("eye")
def _eye(w: Writer, rows: Any, num_columns: Any, batch_shape: Any, dtype: Any) -> Tensor:
    require(batch_shape is None, "the setting batch_shape")
    sizes = [rows] if num_columns in (None, rows) else [rows, num_columns]
    kind = w.output.kind
    return w.step(call("torch.eye", *sizes, **w.placement(kind) | {"dtype": w.dtype(kind)}))


@operation("linspace")
def _linspace(w: Writer, start: Any, stop: Any, num: int, axis: int) -> Tensor:
    require(len(w.output.shape) == 1, "linspace between vectors")
    return w.step(call("torch.linspace", start, stop, num, **w.placement("float")))


@operation("MatrixDiagPartV3")
def _diagonal(w: Writer, x: Tensor, offset: Any, padding: Any, align: str) -> Tensor:
    """`padding` and `align` are for several diagonals."""
    require(isinstance(offset, int), "several diagonals")
    return w.step(method(w.arranged(x), "diagonal", offset, -2, -1))


@operation("UnsortedSegmentSum")
def _segment_sum(w: Writer, x: Tensor, ids: Tensor, count: Any) -> Tensor:
    require(ids.rank == 1, "segments along several axes")
    x = w.arranged(x)
    count = call("int", count) if isinstance(count, Tensor) else count
    zeros = method(x, "new_zeros", (count, *(w.length(x, axis) for axis in range(1, x.rank))))
    return w.step(method(zeros, "index_add", 0, ids, x))
