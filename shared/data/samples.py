"""What every reader returns: arrays as the files hold them, and how to point at a row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from twinrun.shared.errors import InputError


@dataclass(frozen=True)
class Rows:
    """An array with one sample, or one label, in each row."""

    values: np.ndarray
    source: str
    """The file, in the words of a message."""
    locate: Callable[[int], str] | None = None
    """For files whose rows are not simply counted, such as a CSV's lines."""

    def place(self, row: int) -> str:
        if self.locate:
            return self.locate(row)
        return f"{self.source}, row {row + 1} (index {row})"

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        """Names the first value where `wrong` holds, if there is one."""
        if wrong.any():
            index = np.unravel_index(wrong.argmax(), wrong.shape)
            value = self.values[index]
            shown = quoted([str(value)]) if isinstance(value, str) else value
            raise InputError(f"{self.place(int(index[0]))}: {shown} {problem}")


@dataclass(frozen=True)
class Part:
    inputs: Rows
    targets: Rows

    def __post_init__(self) -> None:
        for rows in (self.inputs, self.targets):
            if rows.values.ndim == 0 or rows.values.size == 0:
                raise InputError(
                    f"{rows.source} holds no samples (its shape is {rows.values.shape}). "
                    "Save it again with one sample in each row."
                )
        samples, labels = len(self.inputs.values), len(self.targets.values)
        if samples != labels:
            raise InputError(
                f"{self.inputs.source} has {samples:,} rows but {self.targets.source} has "
                f"{labels:,}, so row {min(samples, labels) + 1} has no partner. "
                "Give each sample one label."
            )


@dataclass(frozen=True)
class Samples:
    parts: list[Part]
    """The training part, then the evaluation part if the files have one."""
    origin: Literal["arrays", "table", "pictures"] = "arrays"
    """A table has no integer type to suggest tokens; pictures are N, H, W, C for certain."""
    notes: list[str] = field(default_factory=list)


def quoted(names: Iterable[object], most: int = 6) -> str:
    """Names from a user's files, cut short and escaped so that a message stays on its line."""
    texts = [str(name) for name in names]
    shown = [repr(text if len(text) <= 40 else text[:40] + "...") for text in texts[:most]]
    return ", ".join(shown) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
