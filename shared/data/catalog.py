"""The torchvision sets that `data.name` knows, and the files that each one needs."""

import difflib
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from twinrun.shared.data.idx import FILE_NAMES
from twinrun.shared.errors import InputError

SAMPLE, LINE = "mnist_sample", "linear_fit"
MIRROR_VARIABLE = "TWINRUN_DATA_MIRROR"
EXPORT_FILE = "samples.npz"


@dataclass(frozen=True)
class Entry:
    torchvision_class: str
    downloads: tuple[str, ...]
    """The files that torchvision fetches, relative to the set's folder."""
    format: Literal["idx", "cifar", "export"] = "export"
    """An export is an .npz that torchvision writes, for a format that only it reads."""
    splits: tuple[dict[str, Any], ...] = ({"train": True}, {"train": False})
    """The class's arguments for the training and the evaluation split."""
    content_sha256: dict[str, str] = field(default_factory=dict)
    """Of each file once decompressed, because mirrors wrap the same content differently."""
    samples: int | None = None
    """Their number, for a set with a file for each, of which a part looks like the whole."""


def _idx_entry(torchvision_class: str, *hashes: str) -> Entry:
    downloads = tuple(f"{name}.gz" for name in FILE_NAMES)
    content = dict(zip(FILE_NAMES, hashes, strict=False))
    return Entry(torchvision_class, downloads, "idx", content_sha256=content)


_BY_SPLIT = ({"split": "train"}, {"split": "test"})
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
    "qmnist": Entry(
        "QMNIST",
        tuple(
            f"QMNIST/raw/qmnist-{split}-{content}.gz"
            for split in ("train", "test")
            for content in ("images-idx3-ubyte", "labels-idx2-int")
        ),
    ),
    **{
        f"emnist_{split}": Entry(
            "EMNIST",
            ("EMNIST/raw/gzip.zip",),
            splits=({"split": split, "train": True}, {"split": split, "train": False}),
        )
        for split in ("balanced", "byclass", "bymerge", "digits", "letters", "mnist")
    },
}


def canonical(name: str) -> str:
    """`FashionMNIST` and `fashion-mnist` are `fashion_mnist`."""
    known = {_bare(key): key for key in (SAMPLE, LINE, *ENTRIES)}
    if _bare(name) in known:
        return known[_bare(name)]
    longer = [key for key in known if key.startswith(_bare(name))]
    nearest = longer or difflib.get_close_matches(_bare(name), known, n=1)
    hint = (
        f"Did you mean {known[nearest[0]]}?" if nearest else f"Known: {', '.join(known.values())}."
    )
    raise InputError(f"data.name={name} is not a known set. {hint} For other data, set data.path.")


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
