"""Refuses a change to the user's files that Python is about to make past the overlay's patches."""

# pathlib calls the patched functions.
# ruff: noqa: PTH118

import errno
import functools
import os
import posix
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from twinrun.shared.script.overlay.view import MergedView, kind

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# For each audit event, the places of a path that it changes and of that path's `dir_fd`.
_EVENTS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "sqlite3.connect": [(0, None)],
    "os.truncate": [(0, None)],
    "os.setxattr": [(0, None)],
    "os.removexattr": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
    "os.rename": [(0, 2), (1, 3)],
}
_OF_THE_LINK_ITSELF = {"os.mkdir", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.rename"}
_guarded: list[MergedView] = []


@contextmanager
def guarding(view: MergedView) -> Iterator[None]:
    _add_hook()
    _guarded.append(view)
    try:
        yield
    finally:
        _guarded.remove(view)


def beside_descriptor(path: Any, dir_fd: int) -> str:
    return os.path.join(posix.readlink(f"/proc/self/fd/{dir_fd}"), os.fsdecode(path))


@functools.cache  # A hook cannot be removed, so the process gets one.
def _add_hook() -> None:
    sys.addaudithook(_hook)


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if not _guarded or event not in _EVENTS or _is_harmless(event, args):
        return
    view = _guarded[-1]
    for place, descriptor in _EVENTS[event]:
        path = args[place]
        if isinstance(path, int):
            path = posix.readlink(f"/proc/self/fd/{path}")
        elif descriptor is not None and args[descriptor] not in (None, -1):
            path = beside_descriptor(path, args[descriptor])
        name = view.resolve(path, follow=event not in _OF_THE_LINK_ITSELF, merged=False)
        found = kind(name)
        if view.passes(name) or (event == "open" and found not in (0, stat.S_IFREG)):
            continue
        if event == "os.mkdir" and (found or view.holds_passed(name)):
            continue
        raise PermissionError(
            errno.EACCES,
            f"twinrun keeps a script from changing your files, and cannot redirect this `{event}` "
            "call. Pass a path to `open`, `os`, `pathlib` or `shutil` instead",
            name,
        )


def _is_harmless(event: str, args: tuple[Any, ...]) -> bool:
    if event == "sqlite3.connect":  # The event does not say whether `file:` starts a URI.
        return os.fsdecode(args[0]) in ("", ":memory:") or os.fsdecode(args[0]).startswith("file:")
    if event in ("open", "os.truncate") and isinstance(args[0], int):
        return True  # The descriptor was judged when it was opened.
    return event == "open" and not args[2] & WRITE_FLAGS
