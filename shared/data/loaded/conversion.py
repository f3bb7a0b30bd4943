"""Making NumPy arrays of tensors, tables and lists, without importing their libraries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twinrun.shared.data.arrays import Arrays, named, packed_like
from twinrun.shared.data.reading import checked_size
from twinrun.shared.data.samples import Rows, quoted
from twinrun.shared.errors import InputError

PAD = "Pad or resize the samples to one shape."
_ENCODE = "Encode it as numbers in the function, or leave it out."


def is_a(value: object, library: str, *names: str) -> bool:
    """`isinstance`, for the classes of a library that may not be imported."""
    return any(
        each.__name__ in names and each.__module__.partition(".")[0] == library
        for each in type(value).__mro__
    )


def labelled(nested: Any, source: str) -> list[Rows]:
    """Each member with its name in messages: `x`, `x[0]` or `x['age']`."""
    if isinstance(nested, Mapping):
        return [Rows(member, f"{source}[{key!r}]") for key, member in nested.items()]
    return [
        Rows(each, f"{source}[{key}]" if key else source) for key, each in named(nested).items()
    ]


def as_arrays(value: Any, source: str, *, one_sample: bool = False) -> Arrays:
    """One array, or a list or dict of them. `one_sample`: they have no axis of samples."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise InputError(
                f"{source} has keys that are not text. Name the arrays, or use a list."
            )
    elif not _is_list_of_arrays(value, one_sample):
        return _as_array(value, source)
    arrays = (_as_array(each.values, each.source) for each in labelled(value, source))
    packed: Arrays = packed_like(value, arrays)
    return packed


def _is_list_of_arrays(value: Any, one_sample: bool) -> bool:
    """Nested lists of plain numbers are one array."""
    if not isinstance(value, list | tuple):
        return False
    if one_sample and isinstance(value, tuple):  # As PyTorch's DataLoader takes it.
        return True
    arrays = (each for each in value if hasattr(each, "shape") and not np.isscalar(each))
    return any(one_sample or len(each.shape) > 0 for each in arrays)


def _as_array(value: Any, source: str) -> np.ndarray:
    if is_a(value, "pandas", "DataFrame", "Series"):
        value = _from_pandas(value, source)
    elif is_a(value, "torch", "Tensor"):
        value = value.detach().cpu().to_dense()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    elif is_a(value, "tensorflow", "RaggedTensor"):
        value = value.numpy()
    elif is_a(value, "tensorflow", "SparseTensor"):
        checked_size(source, tuple(value.shape), value.dtype.size)
        values = value.values.numpy()
        indices = tuple(value.indices.numpy().T)
        value = np.zeros(tuple(value.shape), values.dtype)
        value[indices] = values
    elif hasattr(value, "toarray"):  # SciPy's sparse arrays.
        checked_size(source, value.shape, value.dtype.itemsize)
        value = value.toarray()
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{source} has masked values. Fill them in, or drop their rows.")
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:
            array = np.array(array.tolist())  # The objects may be numbers, or rows of them.
    except ValueError:
        raise InputError(f"{source} is ragged: its rows differ in length. {PAD}") from None
    return _in_common_dtype(array, source)


def _from_pandas(table: Any, source: str) -> np.ndarray:
    """Two axes, as `fit` reads it: a Series is one column."""
    table = table.to_frame() if table.ndim == 1 else table
    columns = []
    for name, column in table.items():
        place = f"column {quoted([name])} of {source}"
        if column.isna().any():
            row = int(column.isna().to_numpy().argmax())
            raise InputError(
                f"{place}, row {row + 1} (index {row}) is NaN or missing. "
                "Fill it in or drop the row."
            )
        columns.append(_as_array(column.to_numpy(), place))
        if columns[-1].ndim > 1:
            raise InputError(f"{place} has an array in each cell. Pass numpy.stack of the column.")
    return np.stack(columns, axis=1) if columns else np.empty((len(table), 0))


def _in_common_dtype(array: np.ndarray, source: str) -> np.ndarray:
    """The array in a dtype that both frameworks compute with. Integers stay so, and floats too."""
    dtype = array.dtype
    if dtype.name == "bfloat16":
        return array.astype(np.float32)
    if dtype.kind not in "buif":
        others = (each for each in array.flat if not isinstance(each, int | float))
        odd = next(others, array.flat[0] if array.size else None)
        if isinstance(odd, Mapping):
            raise InputError(f"{source} holds a dict. Pass one flat list or dict of arrays.")
        what = "text" if isinstance(odd, str | bytes) else f"values of type {type(odd).__name__}"
        raise InputError(f"{source} holds {what}, such as {quoted([odd])}. {_ENCODE}")
    if dtype.kind == "u" and dtype.itemsize > 1:
        if array.size and int(array.max()) > np.iinfo(np.int64).max:
            raise InputError(f"{source} holds integers beyond int64. Renumber them.")
        return array.astype(np.int32 if dtype.itemsize == 2 else np.int64)
    return array.astype(f"{dtype.kind}{min(dtype.itemsize, 8)}", copy=False)
