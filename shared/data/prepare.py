"""Converting, splitting and scaling a data set once, into the cache, for every worker to map."""

import sys
import time
from pathlib import Path

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data import cache
from twinrun.shared.data.catalog import named_source
from twinrun.shared.data.dataset import Dataset, InputKind, Scaling, Split
from twinrun.shared.data.formats import Source, source_at
from twinrun.shared.data.inputs import convert_inputs
from twinrun.shared.data.loaded.running import run_loader
from twinrun.shared.data.splits import samples_hash, split_in_two, unseen_class_notes
from twinrun.shared.data.targets import convert_targets, no_targets
from twinrun.shared.data.values import blocks
from twinrun.shared.errors import InputError

_CLOCK_TICK_SECONDS = 0.02


def prepare(
    config: DataConfig,
    *,
    torch_python: str = sys.executable,
    tf_python: str | None = None,
    working_folder: Path | None = None,
) -> Path:
    """Returns the cache folder for `Dataset.open`. `torch_python` runs any download.

    Every call runs a `data.load` function: in `working_folder`, and in either interpreter.
    """
    try:
        if config.load is not None:
            pythons = [tf_python or sys.executable, torch_python, sys.executable]
            return run_loader(config, pythons, working_folder)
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
    raise InputError(
        "No data is named. Set data.path to a file or folder, data.load=file.py:function, "
        "or data.name=mnist."
    )


def _prepared(source: Source, config: DataConfig) -> Path:
    def make() -> Dataset:
        # File times are coarse. After this wait, any further edit changes the key.
        time.sleep(_CLOCK_TICK_SECONDS)
        return assemble(source, config)

    stats = {file.absolute(): file.stat() for file in source.files}
    # ctime catches an edit that kept the size and restored mtime.
    files = [(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items()]
    return cache.stored(cache.key_for(config, files), make)


def assemble(source: Source, config: DataConfig) -> Dataset:
    samples = source.read(source.files, config)
    parts = samples.parts[:1] if config.holdout else samples.parts
    notes = [*source.notes, *samples.notes]
    if raw_targets := [part.targets for part in parts if part.targets]:
        targets = convert_targets(raw_targets, config, notes)
    else:
        targets = no_targets([part.inputs for part in parts], config, notes)
    raw_inputs = [part.inputs for part in parts]
    inputs, kind, divisor = convert_inputs(raw_inputs, samples.stored_as, config, notes)
    splits = [Split(*pair) for pair in zip(inputs, targets.arrays, strict=True)]
    if len(splits) == 1:
        splits = split_in_two(splits[0], parts[0].inputs.source, config, notes)
    train, evaluation = splits
    if targets.classes:
        notes += unseen_class_notes(train, evaluation)

    standardize = config.normalize == "standardize"
    offset, scale = _mean_and_std(train.inputs, kind) if standardize else (0.0, divisor)
    sha256 = samples_hash(train, evaluation)
    kinds = [targets.kind] if targets.kind else []
    return Dataset(train, evaluation, kind, targets.classes, offset, scale, sha256, notes, kinds)


def _mean_and_std(inputs: np.ndarray, kind: InputKind) -> tuple[Scaling, Scaling]:
    features = 1 if kind == "image" else inputs.shape[-1]
    table = inputs.reshape(-1, features)
    mean = table.mean(axis=0, dtype=np.float64)
    squares = sum(np.square(block - mean).sum(axis=0) for block in blocks(table))
    # A constant feature's deviation is only rounding error, so it is not divided by.
    varies = table.min(axis=0) < table.max(axis=0)
    deviation = np.where(varies, np.sqrt(squares / len(table)), 1.0)
    if kind == "image":
        return mean.item(), deviation.item()
    return mean.tolist(), deviation.tolist()
