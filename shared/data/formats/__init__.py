"""The readers of data files, and which of them reads what `data.path` names.

A new format is a module in this package and a row in `FORMATS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.formats import cifar, csv, idx, images, npz
from twinrun.shared.data.reading import by_split, visible
from twinrun.shared.data.samples import Samples, quoted
from twinrun.shared.errors import InputError
from twinrun.shared.files import expanded

Reader = Callable[[list[Path], DataConfig], Samples]


@dataclass(frozen=True)
class Format:
    """A reader, and the sources that it takes: files by their suffix, or a folder."""

    read: Reader
    suffixes: tuple[str, ...] = ()
    find: Callable[[Path], list[Path]] = lambda folder: []
    """Lists a folder's files in this format, if it has any."""
    nested: bool = False
    """Also search sub-folders such as `MNIST/raw`, where torchvision puts its downloads."""


FORMATS = (
    Format(idx.read, find=idx.find, nested=True),
    Format(cifar.read, find=cifar.find, nested=True),
    Format(images.read, find=images.find),
    Format(csv.read, suffixes=(".csv", ".tsv", ".txt", ".data")),
    Format(npz.read, suffixes=(".npz",)),
)
_BY_SUFFIX = {suffix: each.read for each in FORMATS for suffix in each.suffixes}
_HINT = "a folder of IDX files, an .npz, a .csv, or a folder with a folder of images per class"


@dataclass(frozen=True)
class Source:
    """A data set's files and their reader, found without reading them."""

    files: list[Path]
    read: Reader
    notes: tuple[str, ...] = ()


def source_at(location: str) -> Source:
    path = expanded(location)
    if not location or not path.exists():
        raise InputError(f"data.path={location} does not exist. Point it at {_HINT}.")
    if path.is_file() and _suffix(path) in _BY_SUFFIX:
        return Source([path], _BY_SUFFIX[_suffix(path)])
    if path.is_file() and idx.is_named_as_idx(path):
        raise InputError(
            f"{path} is only one of a set of IDX files. Set data.path={path.parent} to read all."
        )
    if path.is_dir() and (source := _in_folder(path)):
        return source
    raise InputError(f"data.path={location} is not in a known format. Point it at {_HINT}.")


def _in_folder(folder: Path) -> Source | None:
    """A folder format if one fits; else CSV files named for their splits; else its one file."""
    suffixes = _BY_SUFFIX.keys() - {".txt", ".data"}  # In a folder, these are seldom the data.
    top_files = [file for file in visible(folder) if file.is_file() and _suffix(file) in suffixes]
    readers = {_BY_SUFFIX[_suffix(file)] for file in top_files}
    source = _in_torchvision_folders(folder) or next(iter(_find([folder], nested=False)), None)
    if not source and readers == {csv.read} and (splits := by_split(top_files)):
        source = Source(splits, csv.read)
    if source:
        unused = quoted(file.name for file in top_files if file not in source.files)
        return replace(source, notes=(f"These files are not used: {unused}.",) if unused else ())
    if len(top_files) > 1:
        raise InputError(
            f"{folder} holds several data files: {quoted(file.name for file in top_files)}. "
            "Point data.path at one."
        )
    return Source(top_files, readers.pop()) if top_files else None


def _in_torchvision_folders(root: Path) -> Source | None:
    """Searches `root`, and then its sub-folders and their `raw` folders."""
    inner = [entry for entry in visible(root) if entry.is_dir() and not idx.is_named_as_idx(entry)]
    raw = [folder / "raw" for folder in inner if folder.name != "raw"]
    sources = _find([root], nested=True) or _find(inner + raw, nested=True)
    if len(sources) > 1:
        names = quoted(source.files[0].parent.relative_to(root) for source in sources)
        raise InputError(f"{root} holds several data sets: {names}. Point data.path at one.")
    return sources[0] if sources else None


def _find(folders: list[Path], *, nested: bool) -> list[Source]:
    return [
        Source(files, each.read)
        for folder in filter(Path.is_dir, folders)
        for each in FORMATS
        if each.nested == nested and (files := each.find(folder))
    ]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
