"""What the readers share: listing folders, and reading files that may be gzipped or damaged."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO

import numpy as np

from twinrun.shared.data.samples import quoted
from twinrun.shared.errors import InputError

MAX_BYTES = 32 * 2**30
MAX_SAMPLES = 500_000_000
_CHUNK_BYTES = 2**24
Stream = IO[bytes] | gzip.GzipFile
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def visible(folder: Path) -> list[Path]:
    """A folder's entries, sorted, without hidden files and those that operating systems add."""
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    return sorted(entry for entry in entries if entry.name.lower() not in _CLUTTER)


def by_split(entries: list[Path]) -> list[Path]:
    """The entry named for training, then the one named for evaluation; as many as there are."""
    train = _named(entries, ("train", "training"))
    evaluation = _named(entries, ("test", "testing", "val", "valid", "validation", "eval"))
    if not train or train == evaluation:
        return []
    for candidates in (train, evaluation):
        if len(candidates) > 1:
            raise InputError(
                f"{candidates[0].parent} has several candidates for one split: "
                f"{quoted(entry.name for entry in candidates)}. Move all but one away."
            )
    return train + evaluation


def _named(entries: list[Path], words: tuple[str, ...]) -> list[Path]:
    for word in words:
        if found := [e for e in entries if word in re.split(r"[^a-z]+", e.name.lower())]:
            return found
    return []


def checked_size(source: object, shape: Sequence[int], bytes_per_value: int) -> int:
    """The bytes in an array of that shape. Call it before allocating: it enforces the limits."""
    size = math.prod(shape) * bytes_per_value
    if size > MAX_BYTES or not all(0 <= length <= MAX_SAMPLES for length in shape):
        raise InputError(
            f"{source} claims an array of shape {tuple(shape)}, beyond the limit of "
            f"{MAX_BYTES // 2**30} GiB and {MAX_SAMPLES:,} rows. "
            "If the file is not damaged, use a part of it."
        )
    return size


@contextmanager
def decompressed(path: Path) -> Iterator[BufferedReader | gzip.GzipFile]:
    """Opens a file, gzipped or not. Its name cannot tell: browsers unpack and keep the `.gz`."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")  # gzip's magic number.
            yield gzip.GzipFile(fileobj=file) if zipped else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is a damaged or truncated gzip file ({error}). Copy or download it again."
        ) from error


def read_values(stream: Stream, source: str, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """The rest of `stream` as a flat array, which must have just the values that `shape` claims."""
    size = checked_size(source, shape, dtype.itemsize)
    # Memory grows with what the file delivers, and not with what it claims.
    content = bytearray()
    while chunk := stream.read(min(_CHUNK_BYTES, size - len(content))):
        content += chunk
    rows = shape[0] if shape else 1
    if len(content) < size:
        raise InputError(
            f"{source} is truncated: it ends in row {len(content) * rows // size + 1} of "
            f"{rows:,}. Copy or download it again."
        )
    if stream.read(1):
        raise InputError(
            f"{source} goes on after the {rows:,} rows that its header counts. Save it again."
        )
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("="), copy=False)
