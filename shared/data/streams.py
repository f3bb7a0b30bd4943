"""Opening a file that may be gzipped, and reading an array whose size a header claims."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np

from twinrun.shared.data.limits import checked_size
from twinrun.shared.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 2**24


@contextmanager
def decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Goes by content, because browsers unpack a download and leave `.gz` in its name."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(_GZIP_MAGIC)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is a damaged or truncated gzip file ({error}). Copy or download it again."
        ) from error


def read_values(
    stream: IO[bytes], source: object, shape: tuple[int, ...], dtype: np.dtype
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
