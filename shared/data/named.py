"""Finding a named data set in the cache, and having it downloaded if it is not there."""

import hashlib
import subprocess
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from twinrun.shared.data import cifar, idx, npz
from twinrun.shared.data.catalog import (
    ENTRIES,
    EXPORT_FILE,
    LINE,
    MIRROR_VARIABLE,
    SAMPLE,
    Entry,
    canonical,
)
from twinrun.shared.data.line import noisy_line
from twinrun.shared.data.samples import Samples
from twinrun.shared.data.sources import Source
from twinrun.shared.data.streams import decompressed
from twinrun.shared.errors import InputError
from twinrun.shared.files import cache_folder

_SAMPLE_FILE = Path(__file__).parent / "sample" / "mnist_sample.npz"
_SAMPLE_NOTE = "This is a sample of MNIST: 6,000 training digits and 1,000 test digits."


def named_source(name: str, torch_python: str) -> Source:
    name = canonical(name)
    if name == SAMPLE:
        return Source([_SAMPLE_FILE], npz.read).noting(_SAMPLE_NOTE)
    if name == LINE:
        return Source([], lambda _: noisy_line())
    entry, folder = ENTRIES[name], cache_folder("downloads", name)
    with FileLock(folder.with_suffix(".lock")):
        if (source := _in_cache(entry, folder)) is None:
            failure = _download(name, folder, torch_python)
            if failure or (source := _in_cache(entry, folder)) is None:
                raise _not_downloaded(name, folder, failure or "its files are still missing")
    return source


def has_right_content(entry: Entry, name: str, file: Path) -> bool:
    """True also for a set whose content we have no hash of."""
    if name not in entry.content_sha256:
        return True
    digest = hashlib.sha256()
    with decompressed(file) as stream:
        while chunk := stream.read(2**20):
            digest.update(chunk)
    return digest.hexdigest() == entry.content_sha256[name]


def _in_cache(entry: Entry, folder: Path) -> Source | None:
    if entry.format == "idx":
        is_complete = len(idx.present(folder)) == len(idx.FILE_NAMES)
        return Source(idx.find(folder), partial(_read_verified, entry)) if is_complete else None
    if entry.format == "cifar":
        files = next((files for inner in folder.glob("*/") if (files := cifar.find(inner))), [])
        return Source(files, cifar.read) if files and all(map(Path.is_file, files)) else None
    export = folder / EXPORT_FILE
    return Source([export], npz.read) if _is_whole(entry, export) else None


def _is_whole(entry: Entry, export: Path) -> bool:
    """One that is not is made again from the downloads, which are kept."""
    if not zipfile.is_zipfile(export):
        return False
    with np.load(export) as arrays:
        return entry.samples is None or len(arrays["y_train"]) == entry.samples


def _read_verified(entry: Entry, files: list[Path]) -> Samples:
    for name, file in zip(idx.FILE_NAMES, files, strict=True):
        if not has_right_content(entry, name, file):
            raise InputError(
                f"{file} does not have the content of {entry.torchvision_class}'s {name}. "
                "Delete it to have it downloaded, or use data.path for data of your own."
            )
    return idx.read(files)


def _download(name: str, folder: Path, torch_python: str) -> str | None:
    """Why it failed, if it did. A process of its own keeps PyTorch out of this one."""
    command = [torch_python, "-P", "-m", "torch_impl.download", name, str(folder)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise InputError(
            f"{torch_python} could not be started to download {name} ({error.strerror}). "
            "Set python.torch to an interpreter that has torchvision."
        ) from error
    if done.returncode == 0:
        return None
    return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]


def _not_downloaded(name: str, folder: Path, reason: str) -> InputError:
    entry = ENTRIES[name]
    wanted = ", ".join(entry.downloads)
    if entry.format == "idx":
        present = idx.present(folder)
        wanted = ", ".join(n for n in idx.FILE_NAMES if n not in present) + " (gzipped or not)"
    return InputError(
        f"{name} could not be downloaded: {reason}.\n"
        f"Put {wanted} in {folder}, or set data.path or {MIRROR_VARIABLE}."
    )
