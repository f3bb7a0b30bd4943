"""Importing and calling the model, optimizer and loss factories that a config names."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.arrays import named
from twinrun.shared.errors import Float64UnavailableError, InputError, TwinrunError
from twinrun.shared.files import sha256_of
from twinrun.shared.model.advice import advice_for

_PACKAGES = ("twinrun", "runners", "tf_impl", "torch_impl")
_PACKAGE_FOLDERS = tuple(Path(__file__).parents[3] / package for package in _PACKAGES)
_COLOR_CODE = re.compile(r"\x1b\[\d*m")  # Keras puts these in its errors.


def is_saved_model(reference: str) -> bool:
    """Whether it names a model's file or a SavedModel folder, and no function."""
    return reference.lower().endswith((".keras", ".h5", ".hdf5")) or os.path.isdir(reference)  # noqa: PTH112


def hash_of(path: Path) -> str:
    """The SHA-256 of a file, or of the parts of a SavedModel folder that twinrun reads."""
    if not path.is_dir():
        return sha256_of(path)
    files = sorted([*path.glob("keras_metadata.pb"), *path.glob("variables/variables.*")])
    return hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()


def file_of(reference: str) -> Path | None:
    """The file that a reference names, or None for `module:function`."""
    if is_saved_model(reference):
        return Path(reference)
    place = reference.rpartition(":")[0]
    return Path(place) if place.endswith(".py") else None


def validate(key: str, reference: str) -> None:
    """Checks a reference's form, and that its file exists, without importing it."""
    place, _, function = reference.rpartition(":")
    saved = key == "model.tf" and is_saved_model(reference)
    if not saved and not (place and function.isidentifier()):
        raise InputError(f"{key}={reference} must be file.py:function or module:function.")
    if file := file_of(reference):
        require_file(key, file)


def require_file(key: str, file: Path) -> None:
    if file.is_dir() and not (file / "saved_model.pb").is_file():
        raise InputError(f"{key}: {file} is a folder with no saved_model.pb. Check the path.")
    if not file.exists():
        raise InputError(f"{key}: there is no file {file}. Check the path.")


class Factories:
    """Calls factories, and remembers the source files that they came from."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}
        self._modules: dict[str, ModuleType] = {}
        self._shadowing: dict[str, ModuleType] = {}  # The user's modules with twinrun's names.

    def call(self, key: str, reference: str, *arguments: Any, **keywords: Any) -> Any:
        place, _, name = reference.rpartition(":")
        file = file_of(reference)
        folder = file.parent if file else Path.cwd()
        built_in = not file and place.partition(".")[0] in ("tf_impl", "torch_impl")
        try:
            with nullcontext() if built_in else self.importing_from(folder):
                return self._function(key, place, name)(*arguments, **keywords)
        except TwinrunError:
            raise
        except (Exception, SystemExit) as error:
            report = users_traceback(error)
            raise InputError(f"{key}={reference} raised:\n{report}{advice_for(report)}") from error

    def remember(self, file: Path) -> None:
        """Hashes a source file now, since it may be edited while the run goes on."""
        if str(file) not in self._hashes:
            self._hashes[str(file)] = hash_of(file)

    def hashes(self) -> dict[str, str]:
        return dict(sorted(self._hashes.items()))

    def _function(self, key: str, place: str, name: str) -> Callable[..., Any]:
        if place not in self._modules:
            self._modules[place] = _import(key, place)
        module = self._modules[place]
        if module.__file__:
            self.remember(Path(module.__file__))
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            callables = ((each, value) for each, value in vars(module).items() if callable(value))
            defined = [n for n, v in callables if getattr(v, "__module__", None) == module.__name__]
            raise InputError(
                f"{key}: {place} has no function {name}. "
                f"It defines: {', '.join(defined) or 'none'}."
            )
        return function

    @contextmanager
    def importing_from(self, folder: Path) -> Iterator[None]:
        """Makes `folder` importable. Its modules hide twinrun's of the same name, until exit."""
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        paths = [folder / name for name in _PACKAGES if folder / name not in _PACKAGE_FOLDERS]
        clashes = [p.name for p in paths if any(p.glob("*.py")) or p.with_suffix(".py").is_file()]
        hidden = _take_modules(clashes)
        sys.modules.update(self._shadowing)
        # Python prefers a regular package anywhere on the path to a folder without __init__.py.
        # Our `shared` is such a package if PYTHONPATH has a checkout of twinrun.
        for name in {*clashes, "shared"} - set(sys.modules):
            if any((folder / name).glob("*.py")) and not (folder / name / "__init__.py").exists():
                sys.modules[name] = ModuleType(name)
                sys.modules[name].__path__ = [str(folder / name)]
        before = set(sys.modules)
        try:
            yield
        finally:
            for name in set(sys.modules) - before:
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if file and Path(file).is_file() and _is_users(Path(file)):
                    self.remember(Path(file))
            self._shadowing = _take_modules(clashes)
            sys.modules.update(hidden)


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame of the user's own code on, libraries' frames left out."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if _is_users(Path(frame.filename))]
    return _COLOR_CODE.sub("", "".join(report.format(chain=False))).rstrip()


def raised_in_users_code(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(_is_users(Path(frame.filename)) for frame in frames)


def users_line(frames: Iterable[tuple[str, int | None]] | None = None) -> str:
    """` (net.py:12)` for the first user's file among `frames`: by default, the callers'."""
    if frames is None:
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    paths = ((Path(file), line) for file, line in frames)
    return next((f" ({path.name}:{line})" for path, line in paths if _is_users(path)), "")


@cache
def _is_users(file: Path) -> bool:
    libraries = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    return file.is_absolute() and not any(map(file.is_relative_to, [*libraries, *_PACKAGE_FOLDERS]))


def _take_modules(packages: list[str]) -> dict[str, ModuleType]:
    """Removes the packages and their submodules from `sys.modules`, and returns them."""
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _import(key: str, place: str) -> ModuleType:
    if not place.endswith(".py"):
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
            raise InputError(f"{key}: no module {place}. For a file, write {place}.py.") from None
    name = Path(place).stem
    if (loaded := sys.modules.get(name)) and getattr(loaded, "__file__", None) == place:
        return loaded
    while name in sys.modules:
        name += "_"
    specification = importlib.util.spec_from_file_location(name, place)
    assert specification and specification.loader
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@contextmanager
def first_use(what: str, precision: str, hint: str) -> Iterator[None]:
    """Reports a model or loss that fails on its first batch as bad input, not a failed run."""
    try:
        yield
    except TwinrunError:
        raise
    except Exception as error:
        cause = re.search(r"(?im)^.*(double|float64).*$", _COLOR_CODE.sub("", str(error)).rstrip())
        if precision == "float64" and cause:
            raise Float64UnavailableError(f"{what} failed: {cause[0]}") from error
        raise InputError(f"{what} failed:\n{users_traceback(error)}\n{hint}") from error


def inputs_hint(inputs: Any, config: DataConfig) -> str:
    """What a model's first call was given, and how to change that."""
    given = (
        f"{f'{name}: ' if name else ''}{each.dtype} of shape {tuple(each.shape)}"
        for name, each in named(inputs).items()
    )
    return (
        f"It was given {', '.join(given)}; data.{'load' if config.load else 'shape'} changes that."
    )
