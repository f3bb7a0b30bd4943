"""Finding a table in a CSV file: where it starts, its header, and what each column is for."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path

from twinrun.shared.data.formats.csv.cells import Record, filled, is_missing, number_in, records
from twinrun.shared.data.samples import quoted
from twinrun.shared.errors import InputError

_ROWS_SAMPLED = 200
_LABEL_NAMES = ("label", "labels", "target", "class", "digit")
_ROW_NUMBER_NAMES = ("", "unnamed: 0", "id", "index")
_PIXEL_NAME = re.compile(r"pixel[ _]?(\d{1,9})", re.IGNORECASE)
_MIN_NUMBERED_HEADER = 5
"""A first row of 0,1,2,3,4 is the header that pandas writes; 0,1,2 may well be a sample."""


@dataclass(frozen=True)
class TableLayout:
    """Where the samples are in a CSV file."""

    first_line: int
    """The line of the first sample."""
    separator: str
    columns: list[int]
    """The positions in a row of the label and the features."""
    names: list[str] | None
    """The header's name for each of `columns`."""
    label: int | None
    """An index into `columns`, if the config or the header names the label."""
    index_column: int | None
    """The position of an index column, which is not a feature."""
    notes: list[str]

    @property
    def folded_names(self) -> list[str]:
        return [name.casefold() for name in self.names or []]


def find_layout(path: Path, label: str | None, *, may_lack_label: bool = False) -> TableLayout:
    head = list(islice(records(path), _ROWS_SAMPLED))
    start, has_header = _find_start(path, head, label)
    body = head[start + has_header :]
    if not body:
        raise InputError(f"{path} has a header but no samples. Save it again with its rows.")
    notes = [f"{path.name} is read from row {head[start].line}, below its title."] if start else []
    # The first two rows set the columns; a later row with more cells is then reported as wrong.
    first_rows = head[start : start + 2]
    columns = sorted({i for row in first_rows for i, cell in enumerate(row.cells) if cell.strip()})
    names = _names(path, head[start], columns) if has_header else None
    if names and _counts_up(names):
        notes.append(
            f"Row {head[start].line} of {path.name} counts from 0, and is read as a header."
        )
        names = None
    if names:
        columns, names = _in_pixel_order(columns, names)

    chosen = None if may_lack_label else _find_label(path, names, len(columns), label)
    index_column = None
    if names and chosen != 0 and _is_index_column(names[0], columns[0], body):
        notes.append(f"The first column of {path.name} only tells rows apart, and is left out.")
        index_column = columns.pop(0)
        names.pop(0)
        chosen = None if chosen is None else chosen - 1
    if len(columns) < 2 and not may_lack_label:
        raise InputError(f"{path} needs a label column and at least one more. Add the features.")
    return TableLayout(body[0].line, body[0].separator, columns, names, chosen, index_column, notes)


def sample_rows(path: Path, layout: TableLayout) -> Iterator[Record]:
    """The rows below the header. Raises at one that is short, or has cells outside the table."""
    expected = {*layout.columns, *([] if layout.index_column is None else [layout.index_column])}
    width = max(expected) + 1
    gaps = [position for position in range(width) if position not in expected]
    for record in dropwhile(lambda row: row.line < layout.first_line, records(path)):
        cells = record.cells
        if len(cells) < width or filled([*cells[width:], *(cells[gap] for gap in gaps)]):
            raise InputError(
                f"{path}, row {record.line} does not fit the table's {len(expected)} columns: "
                f"it fills {len(filled(cells))}. Mend or remove the row; if it is the last, the "
                "file may be truncated."
            )
        yield record


def _find_start(path: Path, head: list[Record], label: str | None) -> tuple[int, bool]:
    """The table's first row, and whether that is a header."""
    widths = Counter(len(filled(row.cells)) for row in head[len(head) // 2 :])
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    if width < 2:
        raise InputError(
            f"{path} holds no table of two or more columns. Save one sample in each row, with "
            "commas, semicolons or tabs between the cells."
        )
    # A header may leave the first column, of row numbers, without a name.
    full = (i for i, row in enumerate(head) if len(filled(row.cells)) >= max(2, width - 1))
    start = next(full)
    for later in full:
        if not _is_header(head[later:], label):
            break
        if _names_label(head[later], label) and not _names_label(head[start], label):
            start = later
    if _is_header(head[start:], label):
        return start, True
    # Without a header, a short row of numbers is a damaged sample and not a title.
    return next(i for i, row in enumerate(head) if _is_numeric(row)), False


def _is_numeric(row: Record) -> bool:
    cells = filled(row.cells)
    return 2 * sum(number_in(cell) is not None or is_missing(cell) for cell in cells) >= len(cells)


def _names_label(row: Record, label: str | None) -> bool:
    given = [label.casefold()] if label and not label.isdecimal() else []
    return any(cell.casefold() in (*_LABEL_NAMES, "y", *given) for cell in filled(row.cells))


def _in_pixel_order(columns: list[int], names: list[str]) -> tuple[list[int], list[str]]:
    """Orders pixel columns by number: pixel1, pixel10, pixel100 would scramble the image."""
    numbers = {i: int(m[1]) for i, name in enumerate(names) if (m := _PIXEL_NAME.fullmatch(name))}
    moved = dict(zip(numbers, sorted(numbers, key=numbers.__getitem__), strict=True))
    order = [moved.get(i, i) for i in range(len(names))]
    return [columns[i] for i in order], [names[i] for i in order]


def _is_header(rows: list[Record], label: str | None) -> bool:
    cells = filled(rows[0].cells)
    if not _is_numeric(rows[0]):
        return True
    following = filled(rows[1].cells) if len(rows) > 1 else cells
    if _counts_up(cells):
        return len(cells) >= _MIN_NUMBERED_HEADER or not all(map(str.isdecimal, following))
    if not _names_label(rows[0], label):
        return False
    # Numbers may name columns, as wavelengths do. But `y` or `target` may also be a class.
    text = {cell for cell in cells if number_in(cell) is None}
    is_class = text <= {"y", "Y"} or any(text & set(filled(row.cells)) for row in rows[1:])
    return not is_class or all(number_in(cell) is not None for cell in following)


def _counts_up(cells: list[str]) -> bool:
    return cells == [str(number) for number in range(len(cells))]


def _names(path: Path, header: Record, columns: list[int]) -> list[str]:
    if len(header.cells) <= columns[-1]:
        raise InputError(
            f"{path}, row {header.line}: the header has {len(header.cells)} cells, but the row "
            f"below has {columns[-1] + 1}. Name every column."
        )
    # numpy.savetxt writes its header as a comment.
    return [" ".join(header.cells[column].lstrip("#").split()) for column in columns]


def _find_label(path: Path, names: list[str] | None, width: int, label: str | None) -> int | None:
    if label is not None and label.isdecimal() and 1 <= int(label) <= width:
        return int(label) - 1
    folded = [name.casefold() for name in names or []]
    if label is not None:
        matches = [i for i, name in enumerate(names or []) if name == label]
        matches = matches or [i for i, name in enumerate(folded) if name == label.casefold()]
        if not matches:
            have = f"its columns are {quoted(names)}" if names else "it has no header"
            raise InputError(
                f"data.label={label} is not a column of {path}; {have}. "
                f"Give a column's name, or its number in 1..{width}."
            )
    else:
        matches = [i for i, name in enumerate(folded) if name in _LABEL_NAMES]
        # Amid other columns, y is a coordinate.
        matches = matches or [i for i in (0, width - 1) if folded and folded[i] == "y"]
    if len(matches) > 1:
        candidates = quoted(folded[i] for i in matches)
        raise InputError(
            f"{path} has several columns that may be the label: {candidates}. "
            f"Set data.label to the number of one: {' or '.join(str(i + 1) for i in matches)}."
        )
    return matches[0] if matches else None


def _is_index_column(name: str, column: int, body: list[Record]) -> bool:
    cells = [row.cells[column] for row in body if len(row.cells) > column]
    has_fractions = any((number_in(cell) or 0) % 1 for cell in cells)
    is_unique = len(set(cells)) == len(cells)
    return name.casefold() in _ROW_NUMBER_NAMES and is_unique and not has_fractions
