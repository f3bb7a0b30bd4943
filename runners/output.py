"""Choosing and locking a command's output folder, without losing anything that is in it."""

import fcntl
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import get_args

from twinrun.shared.config.loading import HEADER, to_yaml
from twinrun.shared.config.schema import Config, Framework
from twinrun.shared.errors import InputError, TwinrunError
from twinrun.shared.files import NAME_BYTES, replacing, write_text
from twinrun.shared.processes import cleanup_on_exit
from twinrun.shared.train import run_folder

REFERENCE = ".reference"
START = "initial.safetensors"
TABLE = "bench.csv"
_LOGS = ("logs/rank-*.log", "logs/horovodrun.log")
_CLEANUP_AFTER_KILL = (
    f'sleep 0.1; cd "$1" && rm -rf -- {REFERENCE} .overwritten .*.partial '
    f"{run_folder.CHECKPOINTS}/.*.partial"
)
_TWINRUN_FILES = (
    *(run_folder.CONFIG, run_folder.METRICS, run_folder.RESULT, run_folder.REPORT, START, TABLE),
    *(run_folder.WEIGHTS, run_folder.MODEL, run_folder.TIMELINE, f"{run_folder.EVENTS}/events.*"),
    *(f"{run_folder.CHECKPOINTS}/{name}" for name in ("step-*.safetensors", "*.damaged")),
    *_LOGS,
)
_SET_ASIDE = ".overwritten"


def folder_for(config: Config, kind: str) -> Path:
    """`out`, or else a new folder under runs/."""
    if config.out:
        return Path(config.out)
    stem = re.sub(r"[^\w.-]+", "_", f"{config.name}-{kind}")
    for number in itertools.count(1):
        folder = Path("runs", f"{stem}-{number}").absolute()
        if len(os.fsencode(folder.name)) > NAME_BYTES:
            raise InputError(
                f"name is too long for a folder under runs/, which may have {NAME_BYTES} bytes. "
                "Shorten it, or set out."
            )
        with writing(folder):
            folder.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
    raise AssertionError


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Reports an output folder that cannot be made or opened as bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}. Choose another out.") from None


def is_twinrun_folder(folder: Path) -> bool:
    file = folder / run_folder.CONFIG
    return file.is_file() and file.read_bytes().startswith(HEADER.encode())


@contextmanager
def claim(
    folder: Path,
    config: Config,
    *,
    resuming: bool = False,
    also: Sequence[str] = (),
    sources: Sequence[str] = (),
) -> Iterator[None]:
    """Locks the folder and writes its config. An `InputError` leaves it as it was found.

    `also` names files that only this command writes. For any other, they are the user's.
    `sources` are such files too, but the user may edit them, so any failure puts them back.
    With `overwrite` they are replaced even in a folder that twinrun did not write.
    """
    also = [*also, *sources]
    existed = folder.exists() and bool(config.out)
    with _locked(folder) as handle:
        present = [] if resuming else _twinrun_files(folder, also)
        foreign = [file for file in present if str(file) not in sources]
        if foreign and not is_twinrun_folder(folder):
            raise InputError(
                f"{folder / foreign[0]} is in the way, and twinrun did not write it. "
                "Choose another out."
            )
        if present and not config.overwrite:
            held = (
                "a run"
                if foreign and not sources
                else next((x for x in present if x not in foreign), "a run")
            )
            raise InputError(f"{folder} holds {held}. Choose another out, or add overwrite=true.")
        _move(present, folder, folder / _SET_ASIDE)
        file = folder / run_folder.CONFIG
        earlier = file.read_bytes() if resuming and file.is_file() else None
        result = _written_at(folder / run_folder.RESULT)
        try:
            write_text(file, to_yaml(config))
            with _detecting_removal(folder, handle, config):
                yield
        except BaseException as error:
            refused = isinstance(error, InputError)
            result_kept = result and result == _written_at(folder / run_folder.RESULT)
            if earlier and (refused or result_kept):
                with replacing(file) as scratch:
                    scratch.write_bytes(earlier)
            if (refused or (sources and present)) and not resuming:
                _move(_twinrun_files(folder, also), folder, folder / _SET_ASIDE / "failed")
                _move(present, folder / _SET_ASIDE, folder)
            raise
        finally:
            shutil.rmtree(folder / _SET_ASIDE, ignore_errors=True)
            if not existed:
                with suppress(OSError):  # Only an empty one goes.
                    folder.rmdir()


@contextmanager
def _detecting_removal(folder: Path, handle: int, config: Config) -> Iterator[None]:
    """Fails if the folder, open as `handle`, was deleted, emptied or moved during the block.

    Writers recreate missing folders, so it could go unnoticed. Any other error is its symptom.
    """
    file = folder / run_folder.CONFIG
    try:
        yield
    finally:
        if not (file.exists() and os.path.samestat(folder.stat(), os.fstat(handle))):
            if not file.exists() and _twinrun_files(folder):
                # What was written since stays, as an unfinished run.
                write_text(file, to_yaml(config))
                for name in (run_folder.RESULT, run_folder.REPORT):
                    (folder / name).unlink(missing_ok=True)
            # Not a RunError, after which a command would offer a resume or start its next run.
            raise TwinrunError(
                f"{folder} was deleted, emptied or moved while twinrun wrote to it, so its "
                "results are not whole. Run it again, with overwrite=true or another out."
            )


def _written_at(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "Permission denied")
        handle = os.open(folder, os.O_RDONLY)
    try:
        for _ in range(40):  # The clean-up after a killed run holds the lock for a moment.
            with suppress(BlockingIOError):
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            raise InputError(f"Another run is writing {folder}. Choose another out.")
        with cleanup_on_exit(_CLEANUP_AFTER_KILL, folder, holding=handle):
            yield handle
    finally:
        os.close(handle)


def _twinrun_files(folder: Path, also: Sequence[str] = ()) -> list[Path]:
    """The files that twinrun wrote, relative to `folder`. A user may keep others among them."""
    files = [file for pattern in (*_TWINRUN_FILES, *also) for file in folder.glob(pattern)]
    for framework in get_args(Framework):
        for inner in (folder / framework, *folder.glob(f"seed-*/{framework}")):
            patterns = _TWINRUN_FILES if is_twinrun_folder(inner) else (*_LOGS, START)
            files += [file for pattern in patterns for file in inner.glob(pattern)]
    return [file.relative_to(folder) for file in files]


def _move(files: list[Path], source: Path, target: Path) -> None:
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        (source / file).rename(target / file)
        for emptied in file.parents[:-1]:
            with suppress(OSError):
                (source / emptied).rmdir()
