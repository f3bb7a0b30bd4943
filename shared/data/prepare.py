"""Preparing a data set once, in the cache, for every worker to map."""

import hashlib
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from filelock import FileLock

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.assemble import assemble
from twinrun.shared.data.catalog import named_source
from twinrun.shared.data.dataset import Dataset
from twinrun.shared.data.formats import Source, source_at
from twinrun.shared.errors import InputError
from twinrun.shared.files import cache_folder, replacing, write_json

_CLOCK_TICK_SECONDS = 0.02


def prepare(config: DataConfig, *, torch_python: str = sys.executable) -> Path:
    """Returns the cache folder for `Dataset.open`. `torch_python` runs any download."""
    try:
        if config.path is not None:
            return _prepared(source_at(config.path), config)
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
                # File times are coarse. After this wait, any further edit changes the key.
                time.sleep(_CLOCK_TICK_SECONDS)
                _write(assemble(source, config), folder)
    return folder


def _key(source: Source, config: DataConfig) -> str:
    """The cache key: a hash of the config, the data files' metadata and this package's code."""
    code = [module.read_bytes() for module in sorted(Path(__file__).parent.rglob("*.py"))]
    stats = {file.absolute(): file.stat() for file in source.files}
    # ctime catches an edit that kept the size and restored mtime.
    files = [(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items()]
    return hashlib.sha256(repr((config, code, files)).encode()).hexdigest()[:24]


def _is_complete(folder: Path) -> bool:
    """Whether every file is there in full. This is cheap, since the arrays are only mapped."""
    try:
        Dataset.open(folder)
    except (FileNotFoundError, ValueError, TypeError, EOFError):
        return False
    return True


def _write(dataset: Dataset, folder: Path) -> None:
    """`dataset.json` comes last, so a folder that a crash left unfinished never opens."""
    if folder.exists():
        shutil.rmtree(folder)
    description = dict(vars(dataset))
    for name in ("train", "eval"):
        for part, array in vars(description.pop(name)).items():
            with replacing(folder / f"{name}_{part}.npy") as scratch, scratch.open("wb") as file:
                np.save(file, np.ascontiguousarray(array), allow_pickle=False)
    write_json(folder / "dataset.json", description)
