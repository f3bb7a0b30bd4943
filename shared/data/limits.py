"""How much a file may claim to hold. A claim is checked before any memory is set aside for it."""

import math
from collections.abc import Sequence

from twinrun.shared.errors import InputError

MAX_BYTES = 32 * 2**30
MAX_SAMPLES = 500_000_000
MAX_CLASSES = 1_000_000
MAX_LINE_CHARACTERS = 2**24


def checked_size(source: object, shape: Sequence[int], bytes_per_value: int) -> int:
    """The bytes in an array of that shape, provided that it is within the limits."""
    size = math.prod(shape) * bytes_per_value
    if size > MAX_BYTES or not all(0 <= length <= MAX_SAMPLES for length in shape):
        raise InputError(
            f"{source} claims an array of shape {tuple(shape)}, beyond the limit of "
            f"{MAX_BYTES // 2**30} GiB and {MAX_SAMPLES:,} rows. "
            "If the file is not damaged, use a part of it."
        )
    return size
