"""Keeps a script from changing the user's files: its writes go to a shadow folder instead.

The script reads its own writes back, and does not see what it has deleted. This guards against
accidents and is no sandbox: child programs and C code that is not redirected write where they like.
"""

import builtins
import functools
import importlib.util
import inspect
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from twinrun.shared.script.overlay.guard import guarding
from twinrun.shared.script.overlay.stdlib import FileFunctions, is_path
from twinrun.shared.script.overlay.view import MergedView

Mapper = Callable[[Any], Any]
"""Gives the argument to pass in place of the script's."""


class Overlay(MergedView):
    """Copy-on-write for the whole process, while `active`.

    A path under the working directory is written to `shadow/<relative path>`, and any other to
    `shadow/_outside_/<absolute path>`. Writes under `passed` go through, except that the working
    directory is shadowed even if it lies in a passed folder.
    """

    def __init__(self, shadow: Path, passed: Sequence[Path]) -> None:
        super().__init__(shadow, passed)
        self._undo: ExitStack | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as self._undo:
            self._undo.callback(setattr, self, "_undo", None)
            self._patch_standard_library()
            self._keep(guarding(self))
            yield

    def replace(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Until `active` ends, `owner.name(...)` calls `replacement(the real one, ...)`."""
        real = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if self._undo is None:  # A module imported meanwhile may have kept this function.
                return real(*args, **kwargs)
            return replacement(real, *args, **kwargs)

        # Like a built-in function, a `partial` does not turn into a method in a class's body.
        wrapper = functools.partial(call) if inspect.isbuiltin(real) else call
        self._keep(patch.object(owner, name, functools.update_wrapper(wrapper, real, updated=())))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in list(able):  # `shutil` looks a function up here before it calls it.
                able.add(wrapper)
                self._stack.callback(able.discard, wrapper)

    def redirect(self, owner: Any, name: str, /, **mappers: Mapper) -> None:
        """Maps the paths given to a function that reads or writes from C, until `active` ends.

        For example, `redirect(torch, "save", f=overlay.writing)`. Streams and URLs are left alone.
        """
        self.map_arguments(owner, name, **{key: local(mappers[key]) for key in mappers})

    def map_arguments(self, owner: Any, name: str, /, **mappers: Mapper) -> None:
        """Like `redirect`, for any argument. Without a signature, `mappers` name the first ones."""
        try:
            parameters = list(inspect.signature(getattr(owner, name)).parameters)
        except ValueError:
            parameters = []
        if not set(mappers) <= set(parameters):
            parameters = ["self"] * isinstance(owner, type) + list(mappers)

        def call(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            positional = list(args)
            for key, mapper in mappers.items():
                if key in kwargs:
                    kwargs[key] = mapper(kwargs[key])
                elif (place := parameters.index(key)) < len(args):
                    positional[place] = mapper(args[place])
            return real(*positional, **kwargs)

        self.replace(owner, name, call)

    def on_import(self, module: str, then: Callable[[Any], object]) -> None:
        """Calls `then(module)` now if it is loaded, or else if the script comes to import it."""
        if module in sys.modules:
            then(sys.modules[module])
        else:
            sys.meta_path.insert(0, finder := _AfterImport(module, then))
            self._stack.callback(sys.meta_path.remove, finder)

    @property
    def _stack(self) -> ExitStack:
        if self._undo is None:
            raise RuntimeError("The overlay is not active.")
        return self._undo

    def _keep(self, context: Any) -> None:
        self._stack.enter_context(context)

    def _patch_standard_library(self) -> None:
        files = FileFunctions(self)
        table: list[tuple[Any, str, Callable[..., Any]]] = [
            (builtins, "open", files.open),
            (io, "open", files.open),
            (shutil, "rmtree", files.rmtree),
            (os, "open", files.os_open),
            (os, "stat lstat access readlink chdir statvfs listxattr getxattr", files.inspect),
            (os, "chmod chown lchown utime truncate setxattr removexattr", files.alter),
            (os, "mkdir mkfifo mknod", files.create),
            (os, "remove unlink rmdir", files.remove),
            (os, "rename replace", files.rename),
            (os, "symlink", files.symlink),
            (os, "link", files.link),
            (os, "listdir", files.listdir),
            (os, "scandir", files.scandir),
            (os, "getcwd", files.getcwd),
        ]
        for owner, names, replacement in table:
            for name in names.split():
                self.replace(owner, name, replacement)
        for module in ("sqlite3", "sqlite3.dbapi2"):
            self.on_import(module, lambda found: self.replace(found, "connect", files.connect))
        self._keep(patch.object(sys, "dont_write_bytecode", True))  # Imports bypass `os`.
        self._rebind_early_names()

    def _rebind_early_names(self) -> None:
        """These modules took `open` or `unlink` for themselves when they were imported."""
        for module, name in (("tarfile", "bltn_open"), ("bz2", "_builtin_open")):
            self._keep(patch(f"{module}.{name}", open, create=True))
        closer = vars(tempfile)["_TemporaryFileCloser"]
        method = getattr(closer, "cleanup", closer.close)  # Python 3.12 moved the default.
        self._stack.callback(setattr, method, "__defaults__", method.__defaults__)
        method.__defaults__ = (*method.__defaults__[:-1], os.unlink)

        def rebind_savetxt(datasource: Any) -> None:
            self._keep(patch.dict(datasource._file_openers._file_openers, {None: open}))

        self.on_import("numpy.lib._datasource", rebind_savetxt)


def local(mapper: Mapper) -> Mapper:
    """Applies `mapper` to a path on this machine, and leaves any other value as it is."""

    def mapped(value: Any) -> Any:
        if (path := local_path(value)) is None or (result := mapper(path)) is path:
            return value
        if isinstance(value, bytes):
            return os.fsencode(result)
        return Path(result) if isinstance(value, Path) else result

    return mapped


def local_path(value: Any) -> str | None:
    """None for a stream, a URL or an empty name."""
    path = os.fsdecode(value).removeprefix("file://") if is_path(value) else ""
    return path if path and "://" not in path else None


class _AfterImport:
    """An import finder that lets the others find a module, and calls back once it has run."""

    def __init__(self, module: str, then: Callable[[Any], object]) -> None:
        self._module = module
        self._then = then
        self._busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._module or self._busy:
            return None
        with patch.object(self, "_busy", True):
            spec = importlib.util.find_spec(name)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with patch.object(self, "_busy", True):  # OpenCV imports itself a second time.
                    execute(module)
                if module.__name__ == name:  # A loader may serve several modules.
                    self._then(sys.modules[name])

            vars(loader)["exec_module"] = exec_module
        return spec
