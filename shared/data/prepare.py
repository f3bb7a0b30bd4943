"""Preparing a data set once, in the cache, for every worker to map."""

import hashlib
import shutil
import sys
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
from filelock import FileLock

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.assemble import assemble
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.named import named_source
from twinrun.shared.data.sources import Source, source_at
from twinrun.shared.errors import InputError
from twinrun.shared.files import cache_folder, replacing, write_json

_CLOCK_TICK_SECONDS = 0.02


def prepare(config: DataConfig, *, torch_python: str = sys.executable) -> Path:
    """The folder that `Dataset.open` takes. `torch_python` runs torchvision for a download."""
    try:
        if config.path is not None:
            return _prepared(source_at(config.path, config), config)
        if config.name is not None:
            return _prepared(named_source(config.name, torch_python), config)
    except OSError as error:
        raise InputError(
            f"The data could not be prepared: {error}. Check data.path, and that the cache "
            "(TWINRUN_CACHE) is writable and has room."
        ) from error
    except MemoryError as error:
        raise InputError(
            f"{config.path or config.name} does not fit in memory. Use a part of it."
        ) from error
    raise InputError("No data is named. Set data.path to a file or folder, or data.name=mnist.")


def _prepared(source: Source, config: DataConfig) -> Path:
    folder = cache_folder("data") / _key(source, config)
    if not _is_complete(folder):
        with FileLock(folder.with_suffix(".lock")):
            if not _is_complete(folder):
                # File times move in ticks. After one, a further change is sure to change the key.
                time.sleep(_CLOCK_TICK_SECONDS)
                _write(assemble(source.read(source.files), config), folder)
    return folder


def _key(source: Source, config: DataConfig) -> str:
    """Changes with the config, with any source file, and with the code that reads them."""
    digest = hashlib.sha256(repr(config).encode())
    for module in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(module.read_bytes())
    for file in source.files:
        # The change time gives away an edit that kept the size and put the old date back.
        stat = file.stat()
        identity = (str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(repr(identity).encode())
    return digest.hexdigest()[:24]


def _is_complete(folder: Path) -> bool:
    """Opening only maps the arrays, and so finds at no cost a file that was lost or cut short."""
    try:
        Dataset.open(folder)
    except (FileNotFoundError, ValueError, TypeError, EOFError):
        return False
    return True


def _write(dataset: Dataset, folder: Path) -> None:
    """`dataset.json` comes last, so a folder that a crash left unfinished never opens."""
    if folder.exists():
        shutil.rmtree(folder)
    description = {field.name: getattr(dataset, field.name) for field in fields(dataset)}
    for name in ("train", "eval"):
        for part, array in vars(description.pop(name)).items():
            with replacing(folder / f"{name}_{part}.npy") as scratch, scratch.open("wb") as file:
                np.save(file, np.ascontiguousarray(array), allow_pickle=False)
    write_json(folder / "dataset.json", description)
