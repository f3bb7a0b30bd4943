"""CIFAR's batch files. They are pickles, so they are scanned for their data and never loaded."""

import pickletools
from pathlib import Path

import numpy as np

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.reading import checked_size
from twinrun.shared.data.samples import Part, Rows, Samples
from twinrun.shared.errors import InputError

_FILES_BY_FOLDER = {
    "cifar-10-batches-py": (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"),
    "cifar-100-python": ("train", "test"),
}
_LABEL_KEYS = ("labels", "fine_labels")


def find(folder: Path) -> list[Path]:
    """The training batches, then the test batch; nothing if `folder` is not CIFAR's."""
    files = [folder / name for name in _FILES_BY_FOLDER.get(folder.resolve().name, ())]
    return files if any(file.is_file() for file in files) else []


def read(files: list[Path], config: DataConfig) -> Samples:
    parts = []
    for split in (files[:-1], files[-1:]):
        source = str(split[0] if len(split) == 1 else split[0].parent)
        images, labels = map(np.concatenate, zip(*map(_read_batch, split), strict=True))
        parts.append(Part(Rows(images, source), Rows(labels, source)))
    return Samples(parts, "images")


def _read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The pixels are a batch's longest string, and the labels the integers after their key."""
    checked_size(path, (1,), path.stat().st_size)
    pixels = b""
    key = ""
    labels = []
    try:
        for opcode, value, _ in pickletools.genops(path.read_bytes()):
            # Python 3 writes bytes as text followed by the name of this codec.
            if isinstance(value, str | bytes) and value != "latin1":
                string = value.encode("latin-1") if isinstance(value, str) else value
                pixels = max(pixels, string, key=len)
                key = string[:20].decode("latin-1")
            elif key in _LABEL_KEYS and opcode.name.startswith("BININT"):
                labels.append(value)
        images = np.frombuffer(pixels, np.uint8).reshape(len(labels), 3, 32, 32)
    except ValueError as error:
        raise InputError(
            f"{path} is truncated, damaged or not a CIFAR batch. Delete it and unpack it again."
        ) from error
    return images.transpose(0, 2, 3, 1), np.array(labels)
