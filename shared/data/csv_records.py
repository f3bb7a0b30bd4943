"""Cutting a text file into rows of cells, whatever its encoding and its separator."""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

from twinrun.shared.data.limits import MAX_LINE_CHARACTERS, checked_size
from twinrun.shared.data.streams import decompressed
from twinrun.shared.errors import InputError

HEAD_ROWS = 200
"""How many rows are looked at to learn a file's layout."""
# Commas come late, since they may be decimal marks in a file that has one of the others.
_SEPARATORS = "\t;|, "
_BYTES_SAMPLED = 2**16


class Record(NamedTuple):
    line: int
    cells: list[str]
    separator: str


def records(path: Path) -> Generator[Record, None, None]:
    """Every row that is not blank."""
    with decompressed(path) as stream:
        encoding = _encoding(path, stream.read(_BYTES_SAMPLED))
        stream.seek(0)
        # A stray byte stays visible as an escape, so it cannot merge two labels.
        with io.TextIOWrapper(stream, encoding, errors="backslashreplace") as text:
            lines = _lines(path, text)
            head = list(islice(lines, 2 * HEAD_ROWS))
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
    total = number = 0
    while line := text.readline(MAX_LINE_CHARACTERS):
        total, number = total + len(line), number + 1
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, row {number} is beyond the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "Put each sample on a line of its own."
            )
        checked_size(path, (number,), total // number)
        # DOS tools end a file with Ctrl-Z.
        yield line.removesuffix("\x1a")


def _splits_most(lines: list[str], separator: str) -> bool:
    """The later lines decide, because the first may be a title."""
    lines = [line for line in lines if line.strip(_SEPARATORS + '"\n')]
    votes = Counter(len(filled(line.split(separator))) > 1 for line in lines[len(lines) // 2 :])
    return votes[True] > votes[False]
