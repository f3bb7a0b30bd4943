"""The arrays that every reader returns, and the checks on them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from twinrun.shared.errors import InputError


@dataclass(frozen=True)
class Rows:
    """An array with one sample, or one label, in each row."""

    values: np.ndarray
    source: str
    """The file, as error messages name it."""
    locate: Callable[[int], str] | None = None
    """Names a row in messages, where its index would not help: a CSV's line, an image's file."""

    def place(self, row: int) -> str:
        return self.locate(row) if self.locate else f"{self.source}, row {row + 1} (index {row})"

    def reject(self, mask: ArrayLike, problem: str) -> None:
        """Raises an error that names the first value where `mask` is true, if there is one."""
        if np.any(mask):
            index = np.unravel_index(np.argmax(mask), np.shape(mask))
            value = self.values[index]
            shown = quoted([str(value)]) if isinstance(value, str) else value
            raise InputError(f"{self.place(int(index[0]))}: {shown} {problem}")

    def require_numbers(self) -> None:
        if self.values.dtype.kind not in "buif":
            raise InputError(
                f"{self.source} holds values of type {self.values.dtype}. Save it as real numbers."
            )
        if self.values.dtype.kind == "f":
            finite = np.isfinite(self.values)
            self.reject(~finite, "is NaN or infinite. Fill it in or drop the row.")


@dataclass(frozen=True)
class Part:
    """The inputs and targets of one split, before they are validated and converted."""

    inputs: Rows
    targets: Rows | None = None

    def __post_init__(self) -> None:
        require_one_length([rows for rows in (self.inputs, self.targets) if rows])


@dataclass(frozen=True)
class Samples:
    """All that a reader found in a data set's files."""

    parts: list[Part]
    """The training split, then the evaluation split if the files have one."""
    stored_as: Literal["arrays", "table", "images"] = "arrays"
    """A table has no integer type to suggest tokens; images are always N, H, W, C."""
    notes: list[str] = field(default_factory=list)


def require_one_length(arrays: list[Rows], fix: str = "Give each sample one label.") -> None:
    """Raises unless the arrays have samples, and as many each."""
    for rows in arrays:
        if rows.values.ndim == 0 or rows.values.size == 0:
            raise InputError(
                f"{rows.source} holds no samples (its shape is {rows.values.shape}). "
                "Give it one sample in each row."
            )
        first, this = len(arrays[0].values), len(rows.values)
        if first != this:
            raise InputError(
                f"{arrays[0].source} has {first:,} rows but {rows.source} has {this:,}, "
                f"so row {min(first, this) + 1} has no partner. {fix}"
            )


def require_one_shape(parts: list[Rows]) -> None:
    first, last = parts[0], parts[-1]
    if first.values.shape[1:] != last.values.shape[1:]:
        raise InputError(
            f"A row of {first.source} has shape {first.values.shape[1:]}, but a row of "
            f"{last.source} has {last.values.shape[1:]}. Make both in the same way."
        )


def quoted(names: Iterable[object], limit: int = 6) -> str:
    """Names from a user's files, cut short and escaped so that a message stays on its line."""
    texts = [str(name) for name in names]
    shown = [repr(text if len(text) <= 40 else text[:40] + "...") for text in texts[:limit]]
    return ", ".join(shown) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")
