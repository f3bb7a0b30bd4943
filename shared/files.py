"""Atomic file writes, JSON files, and the cache folder."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

NAME_BYTES = 255
"""The longest name that Linux allows a file or folder."""


def expanded(path: str) -> Path:
    """Expands `~` as a shell does. `Path.expanduser` would raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder(*parts: str) -> Path:
    """A folder under `TWINRUN_CACHE`, else under the user's cache; made if need be."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TWINRUN_CACHE") or user_cache / "twinrun", *parts).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` only once it is written in full."""
    # A folder, since a library may insist on the suffix, or keep scratch files of its own.
    folder = path.with_name(f".{path.name}.{os.getpid()}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / path.name
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON, in which NaN and infinities become null."""
    strict = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_text(path, json.dumps(strict, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tail_of(log: Path, size: int = 1500) -> str:
    """The last `size` bytes of a log."""
    return log.read_bytes()[-size:].decode(errors="replace").strip()
