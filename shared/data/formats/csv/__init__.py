"""CSV files with a label column."""

import math
import re
import unicodedata
from array import array
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.formats.csv.cells import NumberReader, is_missing, number_in
from twinrun.shared.data.formats.csv.layout import TableLayout, find_layout, sample_rows
from twinrun.shared.data.inputs import MNIST_PIXELS
from twinrun.shared.data.reading import checked_size
from twinrun.shared.data.samples import Part, Rows, Samples, quoted
from twinrun.shared.errors import InputError

_SUMMARY_LABELS = ("total", "totals", "grand total", "sum", "mean", "average")
_MAX_GUESSED_CLASSES = 100


def read(files: list[Path], config: DataConfig) -> Samples:
    """`files` is the training table, then any evaluation table."""
    layout = find_layout(files[0], config.label)
    notes = list(layout.notes)
    train, label = _read_part(files[0], layout, config)
    if config.label is None and (layout.label is None or layout.folded_names[label] == "y"):
        notes.append(f"Column {label + 1} is taken as the label; data.label chooses another.")
    parts = [train]
    for file in files[1:]:
        if evaluation := _matching_layout(file, replace(layout, label=label)):
            parts.append(_read_part(file, evaluation, config)[0])
        else:
            notes.append(f"{file.name} has no label column, and is not used.")
    return Samples(parts, "table", notes)


def _matching_layout(path: Path, train: TableLayout) -> TableLayout | None:
    """The evaluation table's columns in the training table's order; None if it has no labels."""
    assert train.label is not None
    label_name = train.names[train.label] if train.names else None
    layout = find_layout(path, label_name, may_lack_label=True)
    wanted = train.folded_names
    have = layout.folded_names
    by_name = bool(wanted and have)
    has_label = by_name and wanted[train.label] in have
    if len(layout.columns) == len(train.columns) - 1 and not has_label:
        return None
    if len(layout.columns) != len(train.columns) or (by_name and set(wanted) != set(have)):
        odd = quoted(sorted({*wanted} ^ {*have})) if by_name else f"{len(layout.columns)} columns"
        raise InputError(
            f"{path} differs from the training table in its columns ({odd}). Save both alike."
        )
    if by_name and wanted != have:
        positions = dict(zip(have, layout.columns, strict=True))
        if len(positions) < len(have):
            raise InputError(f"{path} repeats a column's name. Give each column its own.")
        layout = replace(layout, columns=[positions[name] for name in wanted], names=train.names)
    return replace(layout, label=train.label)


def _read_part(path: Path, layout: TableLayout, config: DataConfig) -> tuple[Part, int]:
    """The samples, and which column held their labels."""
    label = len(layout.columns) - 1 if layout.label is None else layout.label
    pixels = math.prod(config.shape) if config.shape else MNIST_PIXELS
    is_pixel_table = len(layout.columns) == pixels + 1
    if layout.label is None and layout.names and not is_pixel_table:
        raise _label_unknown(path, layout)
    positions = list(layout.columns)
    titles = [quoted([name]) for name in layout.names or []] or [str(i + 1) for i in positions]
    label_position = positions.pop(label)
    label_title = titles.pop(label)

    reader = NumberReader(path, layout.separator)
    values = array("d")
    lines = array("q")
    label_cells = []
    for record in sample_rows(path, layout):
        cells = [record.cells[position] for position in positions]
        values.frombytes(reader.read(record.line, cells, titles).tobytes())
        label_cells.append(record.cells[label_position])
        lines.append(record.line)
        checked_size(path, (len(lines), len(positions)), values.itemsize)
    features = np.frombuffer(values).reshape(len(lines), -1)

    rows = partial(Rows, source=str(path), locate=lambda row: f"{path}, row {lines[row]}")
    if 2 * sum(number_in(cell) is not None for cell in label_cells) >= len(lines):
        numbered = zip(lines, label_cells, strict=True)
        labels = np.array([reader.read(line, [cell], [label_title])[0] for line, cell in numbered])
    else:
        labels = _class_names(rows(np.array(label_cells, dtype=object)), config)
    reader.finish()
    if layout.label is None and labels.dtype.kind != "U":
        # An unnamed label is the last column, or the first of a table of pixels.
        is_first = _looks_like_classes(features[:, 0])
        if is_first == _looks_like_classes(labels) or (is_first and not is_pixel_table):
            raise _label_unknown(path, layout)
        if is_first:
            return Part(rows(np.column_stack([features[:, 1:], labels])), rows(features[:, 0])), 0
    return Part(rows(features), rows(labels)), label


def _class_names(cells: Rows, config: DataConfig) -> np.ndarray:
    """The text labels. Rejects those that are likely mistakes and would become one more class."""
    names = [cell.strip() for cell in cells.values]
    cells.reject(["\n" in raw for raw in cells.values], "runs over several lines. Close its quote.")
    cells.reject([*map(is_missing, names)], "is a missing label. Fill it in or drop the row.")
    if names[-1].casefold().rstrip(":") in _SUMMARY_LABELS and names.count(names[-1]) == 1:
        raise InputError(f"{cells.place(len(names) - 1)} looks like a row of totals. Remove it.")
    if config.task == "auto" and config.classes is None:
        cells.reject(
            [_is_formatted_number(name) for name in names],
            "looks like a quantity. Save it as a plain number, or set data.task=classification.",
        )
        spellings: dict[str, str] = {}
        cells.reject(
            [spellings.setdefault(_normalized(name), name) != name for name in names],
            "is another label spelled a little differently. Spell them alike, "
            "or set data.task=classification to keep both.",
        )
    return np.array(names)


def _normalized(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())


def _is_formatted_number(name: str) -> bool:
    """Whether it is a number with a unit or separators, such as $1,200.50 or 12%."""
    bare = re.sub("[,.' \u00a0\u202f]", "", name.strip("$\u20ac\u00a3\u00a5%() -"))
    return bare.isdecimal() and not name.isdecimal()


def _looks_like_classes(column: np.ndarray) -> bool:
    values, counts = np.unique(column, return_counts=True)
    is_dense = values[-1] < max(10, len(values) + 1)
    in_range = np.isin(values, np.arange(_MAX_GUESSED_CLASSES)).all()
    # A column that is nearly constant is more likely a corner pixel.
    return bool(in_range and is_dense and counts.max() < 0.9 * len(column))


def _label_unknown(path: Path, layout: TableLayout) -> InputError:
    header = f"Its columns are {quoted(layout.names)}" if layout.names else "It has no header"
    return InputError(
        f"{path} does not show which column is the label. {header}. "
        "Set data.label to that column's name, or to its number from 1."
    )
