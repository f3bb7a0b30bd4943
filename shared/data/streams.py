"""Reading files that may be gzipped or damaged, within size limits."""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO

import numpy as np

from twinrun.shared.errors import InputError

MAX_BYTES = 32 * 2**30
MAX_SAMPLES = 500_000_000
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 2**24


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
            zipped = file.peek(2).startswith(_GZIP_MAGIC)
            yield gzip.GzipFile(fileobj=file) if zipped else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is a damaged or truncated gzip file ({error}). Copy or download it again."
        ) from error


def read_values(
    stream: IO[bytes] | gzip.GzipFile, source: object, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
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
