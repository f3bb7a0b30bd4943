"""The data sets that `data.name` selects: built in, or downloaded through torchvision."""

import difflib
import hashlib
import re
import subprocess
import zipfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import FileLock

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.formats import Source, cifar, idx, npz
from twinrun.shared.data.reading import decompressed
from twinrun.shared.data.samples import Part, Rows, Samples
from twinrun.shared.errors import InputError
from twinrun.shared.files import cache_folder

MIRROR_VARIABLE = "TWINRUN_DATA_MIRROR"
EXPORT_FILE = "samples.npz"


@dataclass(frozen=True)
class Entry:
    """How torchvision downloads one data set, and how its files are verified and read."""

    torchvision_class: str
    downloads: tuple[str, ...]
    """The files that torchvision fetches, relative to the set's folder."""
    format: Literal["idx", "cifar", "export"] = "export"
    """`export`: only torchvision reads the format, so twinrun saves its samples as an .npz."""
    splits: tuple[dict[str, Any], ...] = ({"train": True}, {"train": False})
    """The class's arguments for the training and the evaluation split."""
    content_sha256: dict[str, str] = field(default_factory=dict)
    """Hashes of the decompressed files, since mirrors compress the same content differently."""
    samples: int | None = None
    """The expected count, for a set with a file per sample, where missing files go unnoticed."""


def _idx_entry(torchvision_class: str, *hashes: str) -> Entry:
    downloads = tuple(f"{name}.gz" for name in idx.FILE_NAMES)
    content = dict(zip(idx.FILE_NAMES, hashes, strict=False))
    return Entry(torchvision_class, downloads, "idx", content_sha256=content)


_BY_SPLIT = ({"split": "train"}, {"split": "test"})
_QMNIST_CONTENTS = ("images-idx3-ubyte", "labels-idx2-int")
_QMNIST_FILES = [f"{split}-{each}" for split in ("train", "test") for each in _QMNIST_CONTENTS]
ENTRIES = {
    "mnist": _idx_entry(
        "MNIST",
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    "fashion_mnist": _idx_entry(
        "FashionMNIST",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    "kmnist": _idx_entry("KMNIST"),
    "cifar10": Entry("CIFAR10", ("cifar-10-python.tar.gz",), "cifar"),
    "cifar100": Entry("CIFAR100", ("cifar-100-python.tar.gz",), "cifar"),
    "svhn": Entry("SVHN", ("train_32x32.mat", "test_32x32.mat"), splits=_BY_SPLIT),
    "stl10": Entry("STL10", ("stl10_binary.tar.gz",), splits=_BY_SPLIT),
    "usps": Entry("USPS", ("usps.bz2", "usps.t.bz2")),
    "semeion": Entry("SEMEION", ("semeion.data",), splits=({},)),
    "eurosat": Entry("EuroSAT", ("eurosat/EuroSAT.zip",), splits=({},), samples=27_000),
    "qmnist": Entry("QMNIST", tuple(f"QMNIST/raw/qmnist-{name}.gz" for name in _QMNIST_FILES)),
    **{
        f"emnist_{split}": Entry(
            "EMNIST",
            ("EMNIST/raw/gzip.zip",),
            splits=({"split": split, "train": True}, {"split": split, "train": False}),
        )
        for split in ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")
    },
}


def _noisy_line(files: list[Path], config: DataConfig) -> Samples:
    """The data of `linear_fit`: y = 2x + 10, with noise."""
    rng = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes.
    parts = []
    for count in (1_000_000, 10_000):
        x, noise = rng.standard_normal((2, count, 1))
        parts.append(Part(Rows(x, "linear_fit"), Rows(2 * x + 10 + 0.33 * noise, "linear_fit")))
    return Samples(parts)


_BUILT_IN = {
    "mnist_sample": Source(
        [Path(__file__).parent / "sample" / "mnist_sample.npz"],
        npz.read,
        ("This is a sample of MNIST: 6,000 training digits and 1,000 test digits.",),
    ),
    "linear_fit": Source([], _noisy_line),
}


def canonical(name: str) -> str:
    """The catalog's spelling of a name: `fashion_mnist` for `FashionMNIST` or `fashion-mnist`."""
    known = {_letters_and_digits(key): key for key in (*_BUILT_IN, *ENTRIES)}
    if (typed := _letters_and_digits(name)) in known:
        return known[typed]
    longer = [key for key in known if key.startswith(typed)]
    near = longer or difflib.get_close_matches(typed, known, n=1)
    hint = f"Did you mean {known[near[0]]}?" if near else f"Known: {', '.join(known.values())}."
    raise InputError(f"data.name={name} is not a known set. {hint} For other data, set data.path.")


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def named_source(name: str, torch_python: str) -> Source:
    """A named data set's files, downloaded first if they are not in the cache."""
    name = canonical(name)
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    entry = ENTRIES[name]
    folder = cache_folder("downloads", name)
    with FileLock(folder.with_suffix(".lock")):
        failure = None if _in_cache(entry, folder) else _download(name, folder, torch_python)
        if not failure and (source := _in_cache(entry, folder)):
            return source
    wanted = ", ".join(entry.downloads)
    if entry.format == "idx":
        present = idx.present(folder)
        wanted = ", ".join(n for n in idx.FILE_NAMES if n not in present) + " (gzipped or not)"
    raise InputError(
        f"{name} could not be downloaded: {failure or 'its files are still missing'}.\n"
        f"Put {wanted} in {folder}, or set data.path or {MIRROR_VARIABLE}."
    )


def has_right_content(entry: Entry, name: str, file: Path) -> bool:
    """Whether the file matches its recorded hash. True if none is recorded."""
    if name not in entry.content_sha256:
        return True
    with decompressed(file) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == entry.content_sha256[name]


def _in_cache(entry: Entry, folder: Path) -> Source | None:
    if entry.format == "idx":
        is_complete = len(idx.present(folder)) == len(idx.FILE_NAMES)
        return Source(idx.find(folder), partial(_read_verified, entry)) if is_complete else None
    if entry.format == "cifar":
        files = next((files for inner in folder.glob("*/") if (files := cifar.find(inner))), [])
        return Source(files, cifar.read) if files and all(map(Path.is_file, files)) else None
    export = folder / EXPORT_FILE
    if not zipfile.is_zipfile(export):
        return None
    with np.load(export) as arrays:
        is_complete = entry.samples is None or len(arrays["y_train"]) == entry.samples
    return Source([export], npz.read) if is_complete else None


def _read_verified(entry: Entry, files: list[Path], config: DataConfig) -> Samples:
    for name, file in zip(idx.FILE_NAMES, files, strict=True):
        if not has_right_content(entry, name, file):
            raise InputError(
                f"{file} does not have the content of {entry.torchvision_class}'s {name}. "
                "Delete it to have it downloaded, or use data.path for data of your own."
            )
    return idx.read(files, config)


def _download(name: str, folder: Path, torch_python: str) -> str | None:
    """Returns the reason if it fails. It runs in a subprocess, to keep PyTorch out of this one."""
    command = [torch_python, "-P", "-m", "torch_impl.download", name, str(folder)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise InputError(
            f"{torch_python} could not be started to download {name} ({error.strerror}). "
            "Set python.torch to an interpreter that has torchvision."
        ) from error
    lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    return lines[-1] if done.returncode else None
