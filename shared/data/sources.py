"""Recognizing what `data.path` holds, without reading it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data import cifar, csv_table, idx, npz, pictures
from twinrun.shared.data.folders import by_split, visible
from twinrun.shared.data.samples import Samples, quoted
from twinrun.shared.errors import InputError
from twinrun.shared.files import expanded

_TABLE_SUFFIXES = (".csv", ".tsv")
_FORMATS = "a folder of IDX files, an .npz, a .csv, or a folder with a folder of images per class"


@dataclass(frozen=True)
class Source:
    files: list[Path]
    read: Callable[[list[Path]], Samples]

    def noting(self, note: str) -> "Source":
        def read(files: list[Path]) -> Samples:
            samples = self.read(files)
            return replace(samples, notes=[note, *samples.notes])

        return Source(self.files, read)


def source_at(location: str, config: DataConfig) -> Source:
    path = expanded(location)
    if not location or not path.exists():
        raise InputError(f"data.path={location} does not exist. Point it at {_FORMATS}.")
    source = _in_folder(path, config) if path.is_dir() else _in_file(path, config)
    if source is None:
        raise InputError(f"data.path={location} is not in a known format. Point it at {_FORMATS}.")
    return source


def _in_file(path: Path, config: DataConfig) -> Source | None:
    if not path.is_file():
        return None
    if _suffix(path) == ".npz":
        return Source([path], npz.read)
    if _suffix(path) in (*_TABLE_SUFFIXES, ".txt", ".data"):
        return Source([path], partial(csv_table.read, config=config))
    if idx.is_named_as_idx(path):
        raise InputError(
            f"{path} is only one of a set of IDX files. Set data.path={path.parent} to read all."
        )
    return None


def _in_folder(folder: Path, config: DataConfig) -> Source | None:
    files = [entry for entry in visible(folder) if entry.is_file()]
    tables = [file for file in files if _suffix(file) in _TABLE_SUFFIXES]
    loose = tables + [file for file in files if _suffix(file) == ".npz"]
    if source := _in_torchvision_folders(folder):
        return _noting_unused(source, loose)
    if images := pictures.find(folder):
        source = Source(images, partial(pictures.read, root=folder, config=config))
        return _noting_unused(source, loose)
    if loose == tables and (splits := by_split(tables)):
        return _noting_unused(Source(splits, partial(csv_table.read, config=config)), tables)
    if len(loose) > 1:
        raise InputError(
            f"{folder} holds several data files: {quoted(file.name for file in loose)}. "
            "Point data.path at one."
        )
    return _in_file(loose[0], config) if loose else None


def _in_torchvision_folders(root: Path) -> Source | None:
    """`root`, `root/raw`, `root/MNIST/raw` and the like."""
    inner = [entry for entry in visible(root) if entry.is_dir() and not idx.is_named_as_idx(entry)]
    raw = [folder if folder.name == "raw" else folder / "raw" for folder in inner]
    for folders in ([root], inner + [folder for folder in raw if folder not in inner]):
        sources = [
            Source(files, reader.read)
            for folder in filter(Path.is_dir, folders)
            for reader in (idx, cifar)
            if (files := reader.find(folder))
        ]
        if len(sources) > 1:
            names = (source.files[0].parent.relative_to(root) for source in sources)
            raise InputError(
                f"{root} holds several data sets: {quoted(names)}. Point data.path at one."
            )
        if sources:
            return sources[0]
    return None


def _noting_unused(source: Source, files: list[Path]) -> Source:
    unused = [file.name for file in files if file not in source.files[:2]]
    return source.noting(f"These files are not used: {quoted(unused)}.") if unused else source


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
