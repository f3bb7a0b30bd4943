"""`python -m torch_impl.download NAME FOLDER`: fetches a named data set through torchvision.

`shared.data.catalog` starts this under a lock, and shows the last line of a failure to the user.
"""

import os
import shutil
import socket
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torchvision import datasets

from twinrun.shared.data import catalog
from twinrun.shared.data.formats import idx
from twinrun.shared.errors import InputError
from twinrun.shared.files import replacing

_SILENCE_SECONDS = 30
_UNPACKING = ".unpacking-"


class _MirrorHandler(urllib.request.BaseHandler):
    """Sends every request to the mirror, wherever a torchvision class keeps its addresses."""

    handler_order = 100  # Before the handler that writes the Host header.

    def __init__(self, mirror: str) -> None:
        self._mirror = mirror.rstrip("/")

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        is_redirect = request.unverifiable
        if not is_redirect and not request.full_url.startswith(self._mirror):
            request.full_url = f"{self._mirror}/{request.full_url.rsplit('/', 1)[-1]}"
        return request

    https_request = http_request


def download(name: str, folder: Path) -> None:
    socket.setdefaulttimeout(_SILENCE_SECONDS)
    if mirror := os.environ.get(catalog.MIRROR_VARIABLE):
        if not mirror.startswith(("http://", "https://")):
            raise InputError(f"{catalog.MIRROR_VARIABLE}={mirror} is not an http or https address")
        handler = _MirrorHandler(mirror.replace("{name}", name))
        urllib.request.install_opener(urllib.request.build_opener(handler))
    entry = catalog.ENTRIES[name]
    {"idx": _fetch_idx, "cifar": _fetch_cifar, "export": _export}[entry.format](entry, folder)


def _fetch_idx(entry: catalog.Entry, folder: Path) -> None:
    dataset_class = getattr(datasets, entry.torchvision_class)
    present = idx.present(folder)
    for archive, archive_md5 in dataset_class.resources:
        if archive.removesuffix(".gz") in present:
            continue
        for mirror in dataset_class.mirrors:
            try:
                _fetch_verified(entry, mirror + archive, archive_md5, folder / archive)
                break
            except (OSError, RuntimeError, InputError):
                if mirror == dataset_class.mirrors[-1]:
                    raise


def _fetch_verified(entry: catalog.Entry, url: str, archive_md5: str, target: Path) -> None:
    # torchvision knows only the archive's checksum, which fails a right file that was re-wrapped.
    md5 = None if entry.content_sha256 else archive_md5
    with replacing(target) as scratch:
        datasets.utils.download_url(url, scratch.parent, scratch.name, md5)
        try:
            is_right = catalog.has_right_content(entry, target.stem, scratch)
        except InputError:
            is_right = False
        if not is_right:
            raise InputError(f"the server's {target.name} is damaged or has other content")


@contextmanager
def _unpacking_folder(folder: Path) -> Iterator[Path]:
    """Makes an empty folder, since torchvision takes whatever it finds for the whole set."""
    for leftover in folder.glob(f"{_UNPACKING}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=_UNPACKING) as scratch:
        yield Path(scratch)


def _fetch_cifar(entry: catalog.Entry, folder: Path) -> None:
    """Fetches CIFAR without the class's constructor, which would unpickle the batches."""
    cifar = getattr(datasets, entry.torchvision_class)
    with _unpacking_folder(folder) as scratch:
        datasets.utils.download_and_extract_archive(
            cifar.url, folder, scratch, filename=cifar.filename, md5=cifar.tgz_md5
        )
        (folder / cifar.base_folder).mkdir(exist_ok=True)
        for file in (scratch / cifar.base_folder).iterdir():
            file.replace(folder / cifar.base_folder / file.name)


def _export(entry: catalog.Entry, folder: Path) -> None:
    dataset_class = getattr(datasets, entry.torchvision_class)
    arrays: dict[str, np.ndarray] = {}
    with _unpacking_folder(folder) as root:
        for name in entry.downloads:
            if (folder / name).is_file():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).symlink_to((folder / name).absolute())
        for split, arguments in zip(("train", "test"), entry.splits, strict=False):
            samples = dataset_class(str(root), download=True, transform=np.asarray, **arguments)
            _keep_downloads(entry, root, folder)
            images, labels = zip(*(samples[row] for row in range(len(samples))), strict=True)
            arrays |= {f"x_{split}": np.stack(images), f"y_{split}": np.array(labels)}
    with replacing(folder / catalog.EXPORT_FILE) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _keep_downloads(entry: catalog.Entry, root: Path, folder: Path) -> None:
    """Keeps the downloads that were read well. USPS never verifies a file that is there."""
    for name in entry.downloads:
        if (root / name).is_file() and not (root / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).replace(folder / name)


if __name__ == "__main__":
    try:
        download(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:  # torchvision has no error type of its own.
        sys.exit("\n" + (" ".join(str(error).split()).rstrip(".") or type(error).__name__))
