"""Converting, splitting and scaling a data set once, into the cache, for every worker to map."""

import hashlib
import sys
import time
from pathlib import Path

import numpy as np
from filelock import FileLock

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.catalog import named_source
from twinrun.shared.data.dataset import Dataset, InputKind, Scaling, Split, TargetKind
from twinrun.shared.data.formats import Source, source_at
from twinrun.shared.data.inputs import convert_inputs
from twinrun.shared.data.targets import convert_targets
from twinrun.shared.data.values import blocks
from twinrun.shared.errors import InputError
from twinrun.shared.files import cache_folder

_CLOCK_TICK_SECONDS = 0.02
_SPLIT_SEED = 0
"""Not the run's seed: every seed of a comparison must be evaluated on the same samples."""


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
                assemble(source, config).save(folder)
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


def assemble(source: Source, config: DataConfig) -> Dataset:
    samples = source.read(source.files, config)
    parts = samples.parts[:1] if config.holdout else samples.parts
    notes = [*source.notes, *samples.notes]
    targets, classes = convert_targets([part.targets for part in parts], config, notes)
    raw_inputs = [part.inputs for part in parts]
    inputs, kind, divisor = convert_inputs(raw_inputs, samples.stored_as, config, notes)
    splits = [Split(*pair) for pair in zip(inputs, targets, strict=True)]
    if len(splits) == 1:
        splits = _split(splits[0], parts[0].inputs.source, config, notes)
    train, evaluation = splits
    if classes and len(unseen := np.setdiff1d(evaluation.targets, train.targets)):
        notes.append(f"Class {unseen[0]} occurs in evaluation but not in training.")

    standardize = config.normalize == "standardize"
    offset, scale = _mean_and_std(train.inputs, kind) if standardize else (0.0, divisor)
    digest = hashlib.sha256()
    for array in (train.inputs, train.targets, evaluation.inputs, evaluation.targets):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        for block in blocks(array):
            digest.update(block.tobytes())
    kinds: list[TargetKind] = ["labels" if classes else "values"]
    return Dataset(
        train, evaluation, kind, classes, offset, scale, digest.hexdigest(), notes, kinds
    )


def _split(whole: Split, source: str, config: DataConfig, notes: list[str]) -> list[Split]:
    count = config.holdout or max(1, round(len(whole) * config.eval_fraction))
    if count >= len(whole):
        key = "data.holdout" if config.holdout else "data.eval_fraction"
        raise InputError(
            f"{source} has {len(whole):,} samples, so evaluating on {count:,} leaves none to "
            f"train on. Lower {key}, or add samples."
        )
    held_out = np.arange(len(whole)) < count
    if not config.holdout:
        # RandomState, because NumPy promises that its stream never changes.
        np.random.RandomState(_SPLIT_SEED).shuffle(held_out)
        notes.append(
            f"The data has no evaluation split, so {count:,} of its {len(whole):,} samples were "
            "drawn for one with a fixed seed; data.eval_fraction sets the share."
        )
    elif count > 1 and (whole.targets[:count] == whole.targets[0]).all():
        notes.append(
            "Every held-out sample has the same label; without data.holdout they are mixed."
        )
    return [Split(whole.inputs[rows], whole.targets[rows]) for rows in (~held_out, held_out)]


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
