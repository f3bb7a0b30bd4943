"""Numbers as a table spells them: with a decimal point or a decimal comma, but never a guess."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinrun.shared.data.samples import quoted
from twinrun.shared.errors import InputError

_MISSING = frozenset({"", "?", "-", "na", "n/a", "#n/a", "nan", "null"})
_TRUTH = {"false": 0.0, "true": 1.0}
_COULD_BE_THOUSANDS = re.compile(r"\s*[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}\s*")
_UNICODE_MINUS = "\u2212"


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def number_in(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace(_UNICODE_MINUS, "-"))
    except ValueError:
        return _TRUTH.get(cell.strip().lower())


class NumberReader:
    """Reads one file's cells. Only the whole file can show what `1,234` means, hence `finish`."""

    def __init__(self, path: Path, separator: str) -> None:
        self._path = path
        self._separator = separator
        self._examples: dict[str, str] = {}
        self._proved_decimal: set[str] = set()

    def read(self, line: int, cells: list[str], columns: Sequence[str]) -> np.ndarray:
        joined = "".join(cells)
        try:
            numbers = np.array(cells, dtype=np.float64)
        except ValueError:
            # None becomes NaN, and is reported below.
            numbers = np.array([number_in(cell) for cell in cells], dtype=np.float64)
        if not (finite := np.isfinite(numbers)).all():
            column = int(finite.argmin())
            raise self._not_a_number(line, cells[column], columns[column])
        for mark in ".,":
            if mark in joined and mark not in self._proved_decimal:
                self._weigh(mark, line, [cell for cell in cells if mark in cell])
        return numbers

    def finish(self) -> None:
        fix = "Save the file with commas between cells, decimal points and no thousands separators."
        if len(self._examples) > 1:
            raise InputError(
                f"{self._path} mixes points and commas in numbers: "
                f"{' and '.join(self._examples.values())}. {fix}"
            )
        for mark, example in self._examples.items():
            # Semicolons come from the countries where a point marks thousands.
            if mark not in self._proved_decimal and (mark == "," or self._separator == ";"):
                raise InputError(
                    f"{self._path}: in {example}, '{mark}' may mark decimals or thousands. {fix}"
                )

    def _weigh(self, mark: str, line: int, cells: list[str]) -> None:
        self._examples.setdefault(mark, f"{quoted(cells[:1])} in row {line}")
        if not all(map(_COULD_BE_THOUSANDS.fullmatch, cells)):
            self._proved_decimal.add(mark)

    def _not_a_number(self, line: int, cell: str, column: str) -> InputError:
        place = f"{self._path}, row {line}, column {column}: {quoted([cell])}"
        if is_missing(cell) or number_in(cell) is not None:
            return InputError(f"{place} is missing, NaN or infinite. Fill it in or drop the row.")
        return InputError(
            f"{place} is not a plain number. Mend the cell, encode or remove the column, "
            "or name it in data.label if it is the label."
        )
