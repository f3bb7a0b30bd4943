"""IDX files, the format of MNIST and its relatives."""

import re
import struct
from pathlib import Path

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.reading import decompressed, read_values
from twinrun.shared.data.samples import Part, Rows, Samples, quoted
from twinrun.shared.errors import InputError

FILE_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_NAME = re.compile(
    r"(?P<set>\w[\w-]*[-_])?(?P<split>train|t10k|test)[-_.](?P<role>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(?P<gz>\.gz)?",
    re.IGNORECASE,
)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_named_as_idx(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def present(folder: Path) -> dict[str, Path]:
    """The IDX files in `folder`, keyed by their standard name in `FILE_NAMES`."""
    # Some archives unpack each file into a folder of the same name.
    folders = [folder, *sorted(filter(is_named_as_idx, folder.glob("*/")))]
    files = [file for each in folders for file in sorted(each.iterdir())]
    matches = [(f, match) for f in files if (match := _NAME.fullmatch(f.name)) and f.is_file()]
    if len(sets := {match["set"] or "" for _, match in matches}) > 1:
        raise InputError(
            f"{folder} holds IDX files of several sets, with names that begin "
            f"{quoted(sorted(sets))}. Put one set in a folder of its own."
        )
    found: dict[str, Path] = {}
    # Like torchvision, take the unpacked file where its archive lies beside it.
    for file, match in sorted(matches, key=lambda pair: bool(pair[1]["gz"])):
        is_eval = match["split"].lower() != "train"
        is_labels = match["role"].lower() == "labels"
        found.setdefault(FILE_NAMES[2 * is_eval + is_labels], file)
    return found


def find(folder: Path) -> list[Path]:
    """The training pair and then any evaluation pair; nothing if `folder` has no IDX files."""
    if not (found := present(folder)):
        return []
    needed = FILE_NAMES if found.keys() & FILE_NAMES[2:] else FILE_NAMES[:2]
    if missing := [name for name in needed if name not in found]:
        raise InputError(f"{folder} lacks {' and '.join(missing)}. Add that, gzipped or not.")
    return [found[name] for name in needed]


def read(files: list[Path], config: DataConfig) -> Samples:
    arrays = [Rows(read_array(file), str(file)) for file in files]
    pairs = list(zip(arrays[::2], arrays[1::2], strict=True))
    parts = [Part(*pair) for pair in pairs]
    for images, labels in pairs:
        if labels.values.ndim > 2 or images.values.ndim < 2:
            raise InputError(
                f"{images.source} has shape {images.values.shape} and "
                f"{labels.source} has {labels.values.shape}, which are not images "
                "and their labels. Check that each file has its right name."
            )
    return Samples(parts)


def read_array(path: Path) -> np.ndarray:
    with decompressed(path) as stream:
        try:
            zeros, type_code, axes = struct.unpack(">HBB", stream.read(4))
            if zeros or type_code not in _DTYPES or not 1 <= axes <= 8:
                raise InputError(f"{path} does not begin as an IDX file does. Download it again.")
            shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
        except struct.error as error:
            raise InputError(
                f"{path} is truncated inside its header. Copy or download it again."
            ) from error
        if 0 in shape:
            raise InputError(f"{path} holds no samples (its shape is {shape}). Save it again.")
        return read_values(stream, str(path), shape, np.dtype(_DTYPES[type_code])).reshape(shape)
