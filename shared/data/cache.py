"""The folders in which a host keeps its prepared data sets."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from twinrun.shared.data.dataset import Dataset
from twinrun.shared.files import cache_folder


def key_for(*facts: object) -> str:
    """A hash of the facts and of this package's code."""
    code = [module.read_bytes() for module in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(repr((facts, code)).encode()).hexdigest()[:24]


def stored(name: str, make: Callable[[], Dataset]) -> Path:
    """The folder of that name. If it is incomplete, one of its callers fills it from `make`."""
    folder = cache_folder("data") / name
    if not is_complete(folder):
        with FileLock(folder.with_suffix(".lock")):
            if not is_complete(folder):
                make().save(folder)
    return folder


def is_complete(folder: Path) -> bool:
    """Whether every file is there in full. This is cheap, since the arrays are only mapped."""
    try:
        Dataset.open(folder)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, EOFError):
        return False
    return True
