"""The standard library's file functions, on the merged view.

Each method takes the real function, then that function's arguments under their own names.
"""

# These are the functions that pathlib calls.
# ruff: noqa: PTH112, PTH113, PTH116, PTH118

import errno
import os
import posix
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from twinrun.shared.script.overlay.guard import WRITE_FLAGS, beside_descriptor
from twinrun.shared.script.overlay.view import MergedView, error, kind

Real = Callable[..., Any]


def is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


class FileFunctions:
    def __init__(self, view: MergedView) -> None:
        self._view = view

    def open(self, real: Real, /, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if not is_path(file):
            return real(file, mode, *args, **options)
        opener = options.pop("opener", None)
        if not opener and set(mode).isdisjoint("wax+") and self._view.reading(file) is file:
            return real(file, mode, *args, **options)
        path = os.fspath(file)

        def descriptor(_: str, flags: int) -> int:
            return opener(path, flags) if opener else self.os_open(posix.open, path, flags, 0o666)

        # The guard hears the name that `open` is given, whatever the opener then opens.
        stream = real(os.devnull, mode, *args, opener=descriptor, **options)
        binary: Any = getattr(stream, "buffer", stream)
        raw: Any = getattr(binary, "raw", binary)
        raw.name = path
        return stream

    def os_open(
        self, real: Real, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if not flags & WRITE_FLAGS:
            path = self._view.reading(path, follow=follow) if dir_fd is None else path
        elif dir_fd is None:
            path = self._view.writing(path, keep=not flags & os.O_TRUNC, follow=follow)
        else:
            path = beside_descriptor(path, dir_fd)  # The guard is not told of `dir_fd`.
        return real(path, flags, mode, dir_fd=dir_fd)

    def inspect(self, real: Real, /, path: Any, *args: Any, **options: Any) -> Any:
        """`stat` and its like."""
        if _by_name(path, options):
            path = self._view.reading(path, follow=_follows(real, options))
        return real(path, *args, **options)

    def alter(self, real: Real, /, path: Any, *args: Any, **options: Any) -> Any:
        """`chmod` and its like."""
        if _by_name(path, options):
            path = self._view.writing(path, keep=True, follow=_follows(real, options))
        return real(path, *args, **options)

    def create(self, real: Real, /, path: Any, *args: Any, **options: Any) -> None:
        """`mkdir` and its like."""
        real(self._new(path) if _by_name(path, options) else path, *args, **options)

    def symlink(self, real: Real, /, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        real(src, self._new(dst) if _by_name(dst, options) else dst, *args, **options)
        self._view.forget_links()

    def link(self, real: Real, /, src: Any, dst: Any, **options: Any) -> None:
        if _by_name(src, options):
            dst = self._new(dst)
            src = self._view.writing(src, keep=True, follow=False)
        real(src, dst, **options)

    def remove(self, real: Real, /, path: Any, **options: Any) -> None:
        """`unlink` and `rmdir`."""
        if not _by_name(path, options):
            return real(path, **options)
        name = self._existing(path)
        if real.__name__ == "rmdir":
            self._require_empty(name)
        elif self._kind(name) == stat.S_IFDIR:
            raise error(errno.EISDIR, path)
        if self._view.passes(name):
            real(name)
        elif kind(shadow := self._view.shadow_of(name)):
            real(shadow)
        return self._view.hide(name)

    def rmtree(self, real: Real, /, path: Any, *args: Any, **options: Any) -> None:
        """Hides a tree whole. A passed folder inside it, such as the run's own, stays."""
        if not _by_name(path, options) or not os.fspath(path):
            return real(path, *args, **options)
        name = self._view.resolve(path, follow=False)
        if self._view.passes(name) or self._kind(name) != stat.S_IFDIR:
            return real(self._view.reading(path, follow=False), *args, **options)
        if kind(shadow := self._view.shadow_of(name)):
            real(shadow, *args, **options)
        return self._view.hide(name)

    def rename(self, real: Real, /, src: Any, dst: Any, **options: Any) -> None:
        if not _by_name(src, options):
            return real(src, dst, **options)
        source = self._existing(src)
        target = self._view.resolve(dst, follow=False)
        if source == target:
            return None
        if self._kind(source) != stat.S_IFDIR:
            if self._kind(target) == stat.S_IFDIR:
                raise error(errno.EISDIR, dst)
        elif self._view.holds_passed(source):
            raise error(errno.EBUSY, src)
        elif self._kind(target):
            self._require_empty(target)
        moved = self._copy_tree(source)
        if self._kind(target):  # Its content is replaced, so it needs no copy.
            self._view.hide(target)
        place = self._view.writing(dst, follow=False)
        try:
            real(moved, place)
        except OSError as failure:
            if failure.errno != errno.EXDEV or (moved, place) == (source, target):
                raise
            shutil.move(moved, place)  # Only the shadow is on another disk.
        return self._view.hide(source)

    def listdir(self, real: Real, /, path: Any = None) -> list[Any]:
        entries = self._merged(path)
        return real(path) if entries is None else [entry.name for entry in entries]

    def scandir(self, real: Real, /, path: Any = None) -> Any:
        entries = self._merged(path)
        return real(path) if entries is None else _Listing(entries)

    def getcwd(self, real: Real, /) -> str:
        return self._view.cwd()

    def connect(self, real: Real, /, database: Any, *args: Any, **options: Any) -> Any:
        """`sqlite3.connect`."""
        text = os.fsdecode(database)
        if text.startswith("file:") and options.get("uri"):
            uri = urlsplit(text)
            mode = parse_qs(uri.query).get("mode", ["rwc"])[0]
            path = unquote(uri.path)
            if mode != "memory":
                path = self._view.reading(path) if mode == "ro" else self._database(path)
            return real(f"file:{quote(path)}?{uri.query}", *args, **options)
        return real(self._database(text), *args, **options)

    def _database(self, path: str) -> str:
        if path in ("", ":memory:"):
            return path
        if self._view.reading(path) is path:  # The log may hold commits that the file lacks.
            self._view.updating(self._view.resolve(path) + "-wal")
        return self._view.updating(path)

    def _kind(self, name: str) -> int:
        return kind(self._view.locate(name))

    def _existing(self, path: Any) -> str:
        name = self._view.resolve(path, follow=False)
        if not os.fspath(path) or not self._kind(name):
            raise error(errno.ENOENT, path)
        return name

    def _new(self, path: Any) -> str:
        if os.fspath(path) and self._kind(self._view.resolve(path, follow=False)):
            raise error(errno.EEXIST, path)
        return self._view.writing(path, follow=False)

    def _require_empty(self, name: str) -> None:
        if self._kind(name) != stat.S_IFDIR:
            raise error(errno.ENOTDIR, name)
        if self._view.entries(name):
            raise error(errno.ENOTEMPTY, name)

    def _copy_tree(self, name: str) -> str:
        """Brings all of `name` into the shadow, and says where."""
        if self._kind(name) == stat.S_IFDIR and not self._view.passes(name):
            for entry in self._view.entries(name):
                self._copy_tree(os.path.join(name, entry.name))
        return self._view.writing(name, keep=True, follow=False)

    def _merged(self, path: Any) -> "list[_Entry] | None":
        """A folder's entries, or None if the real function lists it rightly."""
        if isinstance(path, int) or not self._view.changed:
            return None
        folder = "." if path is None else os.fspath(path)
        name = self._view.resolve(folder)
        if self._view.reading(folder) is folder and not kind(self._view.shadow_of(name)):
            return None
        return [_Entry(folder, entry) for entry in self._view.entries(name)]


def _by_name(path: Any, options: dict[str, Any]) -> bool:
    """Calls by descriptor are left to the guard."""
    descriptors = [value for key, value in options.items() if key.endswith("dir_fd")]
    return is_path(path) and all(descriptor is None for descriptor in descriptors)


def _follows(real: Real, options: dict[str, Any]) -> bool:
    by_default = real.__name__ not in ("lstat", "readlink", "lchown")
    return bool(options.get("follow_symlinks", by_default))


class _Entry:
    """An `os.DirEntry` under the path that the script knows. That class cannot be instantiated."""

    def __init__(self, folder: Any, entry: os.DirEntry[str]) -> None:
        self.name: Any = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = os.path.join(folder, self.name)
        self._entry = entry

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_entry"), name)

    def __fspath__(self) -> Any:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return os.path.isdir(self.path)
        return self._entry.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self.is_symlink():
            return os.path.isfile(self.path)
        return self._entry.is_file(follow_symlinks=False)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


class _Listing(Iterator[_Entry]):
    """What `os.scandir` gives."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
