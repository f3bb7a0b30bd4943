"""Running a `data.load` function in a subprocess, since it may import either framework."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data import cache
from twinrun.shared.data.loaded import streams
from twinrun.shared.errors import InputError
from twinrun.shared.files import cache_folder, tail_of
from twinrun.shared.model import factories
from twinrun.shared.processes import child_process, scratch_folder
from twinrun.shared.records import load_record, save_record

REQUEST = "request.json"
"""The `DataConfig`. The subprocess removes it, to show that it has started."""
REPLY = "reply.json"
SEED = 0
"""Not the run's seed: every seed of a comparison must get the same samples."""
_KEYS_OF_FILES = ("shape", "label", "normalize", "inputs")
_OUTPUT_TAIL_BYTES = 1000


@dataclass(frozen=True)
class Reply:
    """The folder in the cache, or why there is none."""

    folder: Path | None = None
    error: str = ""
    lacks_module: bool = False
    """Another interpreter may do better."""


def run_loader(config: DataConfig, pythons: Sequence[str], working_folder: Path | None) -> Path:
    """Returns the cache folder. The first of `pythons` that has the modules runs the function."""
    _validate(config)
    errors = {}
    for python in dict.fromkeys(pythons):
        reply = _run_in(python, config, working_folder)
        if reply.folder:
            return reply.folder
        if not reply.lacks_module:
            raise InputError(reply.error)
        errors[python] = reply.error
    lines = [
        f"In {python}: {error}" if len(errors) > 1 else error for python, error in errors.items()
    ]
    fix = "Install what is missing, or set python.tf or python.torch to an interpreter that has it."
    raise InputError("\n".join([*lines, fix]))


def folder_prefix(config: DataConfig, sha256: str) -> str:
    """How the names begin of the cache's folders that hold the samples with that hash."""
    return f"{cache.key_for(config, sha256)}-"


def already_loaded(config: DataConfig, sha256: str) -> Path | None:
    folders = sorted(cache_folder("data").glob(f"{folder_prefix(config, sha256)}*"))
    return next(filter(cache.is_complete, folders), None)


def _validate(config: DataConfig) -> None:
    assert config.load is not None
    if config.path is not None:
        raise InputError(
            "data.load and data.path both name the data. Remove one, or set it to null."
        )
    for key in _KEYS_OF_FILES:
        if getattr(config, key) != (default := getattr(DataConfig(), key)):
            raise InputError(
                f"data.{key} does not apply to data.load, whose arrays are used as they are. "
                f"Do that in the function, and set data.{key}={default or 'null'}."
            )
    factories.validate("data.load", config.load)


def _run_in(python: str, config: DataConfig, working_folder: Path | None) -> Reply:
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": str(SEED)}
    variables |= {"KERAS_BACKEND": "tensorflow", "TWINRUN_CACHE": str(cache_folder())}
    with scratch_folder() as folder:
        save_record(folder / REQUEST, config)
        command = [python, "-P", "-u", "-m", "twinrun.shared.data.loaded", str(folder)]
        log, pid = folder / "output.log", folder / "pid-loader"
        try:
            with child_process(command, os.environ | variables, log, pid, working_folder) as child:
                status = child.wait()
        except OSError as error:
            return Reply(error=f"It could not be started ({error.strerror}).", lacks_module=True)
        if (folder / REPLY).exists():
            return load_record(Reply, folder / REPLY)
        tail = tail_of(log, _OUTPUT_TAIL_BYTES)
        why = f"data.load={config.load} {_why_no_reply(status)}"
        why += f"\nIts output ends:\n{tail}" if tail else ""
        return Reply(error=why, lacks_module=(folder / REQUEST).exists())


def _why_no_reply(status: int) -> str:
    if status == -signal.SIGALRM:
        return f"gave a data set that had not ended after {streams.MAX_SECONDS} s. {streams.FIX}"
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL), as happens when memory runs out. Return a part of the data."
    how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
    return f"{how} before it gave the data. Run the function by itself to see why."
