"""Tunes glibc's malloc for training, alike for both frameworks."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def with_huge_pages(env: dict[str, str]) -> dict[str, str]:
    """A new process's environment, in which its large tensors fault in 2 MB at a time."""
    # Of two values for one tunable the last holds, and that is the user's.
    tunables = filter(None, ["glibc.malloc.hugetlb=1", env.get("GLIBC_TUNABLES")])
    return env | {"GLIBC_TUNABLES": ":".join(tunables)}


def retain_freed_memory(*, release_large: bool) -> None:
    """Stops malloc from returning each step's activations to the kernel, to fault in again.

    With `release_large`, large tensors do go back, since their gaps would seldom fit the next.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that glibc takes.
    mallopt(_M_MMAP_MAX, 2**16 if release_large else 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_TOP_PAD, 2**26)
    # TensorFlow allocates in its pool's threads, whose own arenas would still give pages back.
    mallopt(_M_ARENA_MAX, 1)
