"""The user's files and the shadow folder, seen as one tree.

A *name* is an absolute path without symlinks, as the script knows it. What it holds is in the
shadow if the script wrote it, and otherwise in the original. The file system is reached through
`posix`, which has the functions of `os` and is never patched.
"""

# pathlib calls the patched functions, and is slow for every file of a dataset.
# ruff: noqa: PTH103, PTH118, PTH119, PTH120

import errno
import io
import os
import posix
import shutil
import stat
import threading
from collections.abc import Sequence
from contextlib import suppress
from os.path import basename, dirname, join
from pathlib import Path
from typing import Any

OUTSIDE = "_outside_"
"""The shadow's subfolder for what is not under the working directory."""
_ALWAYS_PASSED = Path("/dev"), Path("/proc"), Path("/sys")
_MAX_LINKS = 40


def error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


def kind(path: str) -> int:
    """The type bits of what is really at `path`, or 0 if nothing is."""
    return stat.S_IFMT(posix.lstat(path).st_mode) if _exists(path) else 0


def _exists(path: str) -> bool:
    return posix.access(path, os.F_OK, follow_symlinks=False)


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class MergedView:
    """Says where a path is to be read or written, and remembers what was deleted."""

    def __init__(self, shadow: Path, passed: Sequence[Path]) -> None:
        self._home = posix.getcwd()
        self._shadow = os.path.realpath(shadow)
        self._outside = join(self._shadow, OUTSIDE)
        folders = [os.path.realpath(folder) for folder in (*passed, *_ALWAYS_PASSED)]
        # A passed folder around the working directory does not give the project away.
        inner = [folder for folder in folders if not _within(self._home, folder)]
        self._passed = tuple(join(folder, "") for folder in (*folders, self._shadow))
        self._passed_at_home = tuple(join(folder, "") for folder in (*inner, self._shadow))
        self._hidden: set[str] = set()
        self._folders: dict[str, tuple[str, bool]] = {}  # Spares each read a walk from the root.

    @property
    def changed(self) -> bool:
        """Whether anything was written or deleted. Asks the disk, which forked workers share."""
        return _exists(self._shadow)

    def has_files(self) -> bool:
        """Whether the shadow holds more than empty folders."""
        return any(files for _, _, files in os.walk(self._shadow))

    def passes(self, name: str) -> bool:
        at_home = _within(name, self._home)
        return (name + "/").startswith(self._passed_at_home if at_home else self._passed)

    def shadow_of(self, name: str) -> str:
        if _within(name, self._home):
            return (self._shadow + name.removeprefix(self._home.rstrip("/"))).rstrip("/")
        return (self._outside + name).rstrip("/")

    def cwd(self) -> str:
        """The working directory's name, even after a `chdir` into a folder that the script made."""
        real = posix.getcwd()
        if _within(real, self._outside):
            return real.removeprefix(self._outside) or "/"
        if _within(real, self._shadow):
            return (self._home.rstrip("/") + real.removeprefix(self._shadow)) or "/"
        return real

    def locate(self, name: str) -> str:
        """Where `name` really is. For a folder that is in both trees, the original."""
        if self.passes(name):
            return name
        shadow = self.shadow_of(name)
        if self._is_hidden(name):
            return shadow
        if not (found := kind(shadow)):
            return name
        return name if found == stat.S_IFDIR == kind(name) else shadow

    def resolve(self, path: Any, *, follow: bool = True, merged: bool = True) -> str:
        """The name of `path`. With `merged=False`, as the operating system would find it."""
        start = self.cwd if merged else posix.getcwd
        text = os.fsdecode(path)
        return self._walk("/" if text.startswith("/") else start(), text, follow, merged)[0]

    def reading(self, path: Any, *, follow: bool = True) -> Any:
        """The path to read in place of `path`, which is `path` itself if the script left it be."""
        if not self.changed or not (text := os.fsdecode(path)):
            return path
        start = "/" if text.startswith("/") else self.cwd()
        folder, last = os.path.split(join(start, text))
        if not (known := self._folders.get(folder)):
            known = self._folders[folder] = self._walk("/", folder, True, True)
        name, diverted = self._walk(known[0], last, follow, True)
        return self.locate(name) if diverted or known[1] else path

    def writing(
        self, path: Any, *, keep: bool = False, follow: bool = True, parents: bool = False
    ) -> str:
        """The path to write in place of `path`. `keep` copies the original's content there."""
        if not os.fspath(path):
            raise error(errno.ENOENT, path)
        name = self.resolve(path, follow=follow)
        if self.passes(name):
            if not self.passes(dirname(name)):  # A cache that is only now made needs real parents.
                self._make_folder(dirname(name))
            return name
        if parents:
            os.makedirs(dirname(name), exist_ok=True)
        if (parent := kind(self.locate(dirname(name)))) != stat.S_IFDIR:
            raise error(errno.ENOTDIR if parent else errno.ENOENT, path)
        shadow = self.shadow_of(name)
        self._make_folder(dirname(shadow))
        if self.locate(name) == name and (found := kind(name)):
            if found == stat.S_IFDIR:
                self._make_folder(shadow)
            elif found == stat.S_IFLNK:
                posix.symlink(posix.readlink(name), shadow)
            elif found == stat.S_IFREG:
                _copy(name, shadow, keep)
            else:
                return name  # A pipe or a device has no content to lose.
        return shadow

    def updating(self, path: Any) -> str:
        """Like `writing`, for a writer that builds on what the file holds."""
        return self.writing(path, keep=True)

    def entries(self, name: str) -> list[os.DirEntry[str]]:
        """What a folder holds, each entry from the tree that it is read from."""
        shadow = self.shadow_of(name)
        with posix.scandir(where := self.locate(name)) as listing:
            found = {entry.name: entry for entry in listing}
        if where == name and not self.passes(name) and _exists(shadow):
            found = {key: found[key] for key in found if join(name, key) not in self._hidden}
            with posix.scandir(shadow) as listing:
                found |= {entry.name: entry for entry in listing}
        return [entry for entry in found.values() if entry.path != self._outside]

    def hide(self, name: str) -> None:
        """Takes the original at `name`, and all below it, out of the view."""
        if not self.passes(name) and _exists(name) and not self._is_hidden(name):
            self._make_folder(dirname(self.shadow_of(name)))
            self._hidden.add(name)
        self.forget_links()

    def forget_links(self) -> None:
        self._folders.clear()

    def holds_passed(self, name: str) -> bool:
        return any(_within(folder, name) for folder in self._passed)

    def _is_hidden(self, name: str) -> bool:
        while self._hidden and name:
            if name in self._hidden:
                return True
            name = name.rpartition("/")[0]
        return False

    def _walk(self, name: str, path: str, follow: bool, merged: bool) -> tuple[str, bool]:
        """Follows `path` from the folder `name`. Also says whether the way led by the shadow."""
        parts = path.split("/")[::-1]
        diverted = False
        links = 0
        while parts:
            if (part := parts.pop()) in ("", "."):
                diverted = diverted or (merged and self.locate(name) != name)
                continue
            name = dirname(name) if part == ".." else join(name, part)
            where = self.locate(name) if merged else name
            diverted = diverted or where != name
            # /dev/stdout leads through /proc to a file that is open already, or to no path at all.
            if (follow or parts) and not name.startswith("/proc/") and kind(where) == stat.S_IFLNK:
                if (links := links + 1) > _MAX_LINKS:
                    raise error(errno.ELOOP, path)
                target = posix.readlink(where)
                name = "/" if target.startswith("/") else dirname(name)
                parts += target.split("/")[::-1]
        return name, diverted

    def _make_folder(self, folder: str) -> None:
        if not _exists(folder):
            self._make_folder(dirname(folder))
            with suppress(FileExistsError):  # Another worker was faster.
                posix.mkdir(folder)


def _copy(original: str, shadow: str, keep: bool) -> None:
    """Makes the shadow appear whole, since another worker may be reading the file."""
    status = posix.stat(original)
    partial = join(dirname(shadow), f".{threading.get_native_id()}-{basename(shadow)[:32]}")
    with io.BufferedWriter(io.FileIO(partial, "w")) as target:
        if keep:
            with io.FileIO(original) as source:
                shutil.copyfileobj(source, target)
    posix.chmod(partial, stat.S_IMODE(status.st_mode))
    posix.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
    posix.rename(partial, shadow)
