"""Splitting a CSV file into cells, and parsing the numbers in them."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from twinrun.shared.data.reading import checked_size, decompressed
from twinrun.shared.data.samples import quoted
from twinrun.shared.errors import InputError

MAX_LINE_CHARACTERS = 2**24
_LINES_SAMPLED = 400
# Commas come late, since they may be decimal marks in a file that has one of the others.
_SEPARATORS = "\t;|, "
_BYTES_SAMPLED = 2**16
_MISSING = frozenset({"", "?", "-", "na", "n/a", "#n/a", "nan", "null"})
_BOOLEANS = {"false": 0.0, "true": 1.0}
_COULD_BE_THOUSANDS = re.compile(r"\s*[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}\s*")


class Record(NamedTuple):
    """One row of a CSV file. `line` is the line where it starts, from 1."""

    line: int
    cells: list[str]
    separator: str


def records(path: Path) -> Iterator[Record]:
    """Every row that is not blank."""
    with decompressed(path) as stream:
        encoding = _encoding(path, stream.read(_BYTES_SAMPLED))
        stream.seek(0)
        # A stray byte stays visible as an escape, so it cannot merge two labels.
        with io.TextIOWrapper(stream, encoding, errors="backslashreplace") as text:
            lines = _lines(path, text)
            head = list(islice(lines, _LINES_SAMPLED))
            separator = next((s for s in _SEPARATORS if _splits_most(head, s)), ",")
            reader = csv.reader(chain(head, lines), delimiter=separator, skipinitialspace=True)
            line = 1
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield Record(line, cells, separator)
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{path}, row {line}: {error}. Look there for a quote that is never closed."
                ) from error


def filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _encoding(path: Path, start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _lines(path: Path, text: IO[str]) -> Iterator[str]:
    total = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
        total += len(line)
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, row {number} is beyond the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "Put each sample on a line of its own."
            )
        checked_size(path, (number,), total // number)
        # DOS tools end a file with Ctrl-Z.
        yield line.removesuffix("\x1a")


def _splits_most(lines: list[str], separator: str) -> bool:
    """Whether most lines have the separator. Only the later half counts, to skip a title."""
    lines = [line for line in lines if line.strip(_SEPARATORS + '"\n')]
    splits = [len(filled(line.split(separator))) > 1 for line in lines[len(lines) // 2 :]]
    return 2 * sum(splits) > len(splits)


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def number_in(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _BOOLEANS.get(cell.strip().lower())


class NumberReader:
    """Parses one file's numbers. `finish` raises if the file leaves open what `1,234` means."""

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
            cell = cells[column]
            place = f"{self._path}, row {line}, column {columns[column]}: {quoted([cell])}"
            if number_in(cell) is None and not is_missing(cell):
                raise InputError(
                    f"{place} is not a plain number. Mend the cell, or name the column in "
                    "data.label if it is the label. For columns of text, set "
                    "data.load=file.py:function to a function that reads and encodes the table."
                )
            raise InputError(f"{place} is missing, NaN or infinite. Fill it in or drop the row.")
        for mark in ".,":
            if mark in joined and mark not in self._proved_decimal:
                marked = [cell for cell in cells if mark in cell]
                self._examples.setdefault(mark, f"{quoted(marked[:1])} in row {line}")
                if not all(map(_COULD_BE_THOUSANDS.fullmatch, marked)):
                    self._proved_decimal.add(mark)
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
