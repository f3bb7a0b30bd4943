"""NumPy archives, such as Keras's `mnist.npz`."""

import re
import tokenize
import zipfile
import zlib
from pathlib import Path

from numpy.lib import format as npy

from twinrun.shared.config.schema import DataConfig
from twinrun.shared.data.reading import decompressed, read_values
from twinrun.shared.data.samples import Part, Rows, Samples, quoted
from twinrun.shared.errors import InputError

_TRAIN_KEYS = (("x_train", "y_train"), ("train_images", "train_labels"), ("x", "y"))
_EVAL_KEYS = (
    ("x_test", "y_test"),
    ("test_images", "test_labels"),
    ("x_val", "y_val"),
    ("x_valid", "y_valid"),
    ("val_images", "val_labels"),
)
_WEIGHT_KEY = re.compile(r"(w|sample_weights?)(_(train|test|val|valid))?")
# What zipfile and NumPy's header parser raise on bytes that they cannot make sense of.
_PARSE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError),
)


def read(files: list[Path], config: DataConfig) -> Samples:
    (path,) = files
    with decompressed(path) as file:
        try:
            return _read_archive(path, zipfile.ZipFile(file))
        except _PARSE_ERRORS as error:
            raise InputError(
                f"{path} is truncated, damaged or not an .npz file ({quoted([error])}). "
                "Copy it again, or save it with numpy.savez."
            ) from error


def _read_archive(path: Path, archive: zipfile.ZipFile) -> Samples:
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    if len(members) < len(archive.namelist()):
        raise InputError(f"{path} has keys that differ only in case. Keep one of each.")
    pairs: list[tuple[str, ...]]
    pairs = [next((pair for pair in _TRAIN_KEYS if members.keys() & pair), _TRAIN_KEYS[0])]
    pairs += [pair for pair in _EVAL_KEYS if members.keys() & pair][:1]
    has_targets = any(target in members for _, target in (*_TRAIN_KEYS, *_EVAL_KEYS))
    if pairs[0][0] in members and not has_targets:
        pairs = [pair[:1] for pair in pairs]
    keys = [key for pair in pairs for key in pair]
    if missing := [key for key in keys if key not in members]:
        raise InputError(
            f"{path} lacks {' and '.join(missing)}; it has {quoted(members) or 'no arrays'}. "
            "Save it with numpy.savez(file, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    parts = [Part(*[_read_member(path, archive, members[key]) for key in pair]) for pair in pairs]
    unused = [key for key in members if key not in keys]
    note = f"Not used in {path.name}: {quoted(unused)}."
    if any(map(_WEIGHT_KEY.fullmatch, unused)):
        note += " To train with sample weights, return them from a data.load function."
    return Samples(parts, notes=[note] if unused else [])


def _read_member(path: Path, archive: zipfile.ZipFile, name: str) -> Rows:
    """Reads one array. `numpy.load` would allocate whatever size a damaged header claims."""
    source = f"{name.removesuffix('.npy')} in {path}"
    with archive.open(name) as stream:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{source} is a pickled array of objects, and unpickling can run code. "
                "Save it as numbers or strings, with sequences padded to one length."
            )
        values = read_values(stream, source, shape, dtype)
    return Rows(values.reshape(shape, order="F" if fortran_order else "C"), source)
